"""Limits from cgroups, on folders laid out as the kernel's."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

import constrained_gen as cg
from constrained_gen import container
from tests import toys
from tests.runtime.cases import text

MB, UNLIMITED = 2**20, 2**63 - 4096
HOST = 64_000 * MB
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a host with 64 cores and 64 GB."""

    def lay_out(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("\n\n", "\n"))
        container.usable_cores.cache_clear()

    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(container, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    container.usable_cores.cache_clear()
    yield lay_out
    container.usable_cores.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert container.usable_cores() == cores


def version_2(limit, used, folder="", **stat):
    lines = "\n".join(f"{name} {size * MB}" for name, size in stat.items())
    files = {"memory.max": limit and limit * MB, "memory.current": used * MB, "memory.stat": lines}
    return {folder + name: "max" if one is None else one for name, one in files.items()}


def version_1(limit):
    stat = f"inactive_file 0\nmapped_file 0\ntotal_inactive_file {90 * MB}\ntotal_mapped_file {MB}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 300 * MB, "stat": stat}
    return {f"memory/memory.{name}": one for name, one in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", version_2(1000, 300), 700),
        ("0::/", version_2(None, 300), 64_000),
        ("0::/", version_2(1000, 1001), 0),
        ("0::/", version_2(None, 300) | {"memory.high": 500 * MB}, 200),
        # A download has filled the page cache, and the weights are mapped from it.
        ("0::/", version_2(1000, 1000, active_file=500, inactive_file=300, file_mapped=200), 600),
        ("0::/pod/box", version_2(1000, 900, "pod/") | version_2(500, 100, "pod/box/"), 100),
        (V1, version_1(1000 * MB), 789),
        (V1, version_1(UNLIMITED), 64_000),
    ],
)
def test_memory(cgroups, membership, files, free):
    cgroups(membership, files)
    assert container.available_memory() == free * MB


def test_a_system_without_cgroups(cgroups):
    assert (container.usable_cores(), container.available_memory()) == (64, HOST)


@pytest.mark.parametrize(("max_memory", "share"), [(None, 0.25), ("8GB", 0.8)])
def test_the_cache_fits_the_container(cgroups, max_memory, share):
    cgroups("0::/", version_2(1000, 998))
    tokenizer = toys.byte_level()
    with cg.LLM(toys.tiny_model(tokenizer), tokenizer, max_memory=max_memory) as llm:
        assert llm.generate("a", max_new_tokens=3).path == "fast"
        cache = llm._engine.driver.runtime.cache
    assert 0.9 * share < cache.size.bytes(cache.layout) / (2 * MB) <= share


def test_a_row_that_the_container_cannot_hold_fails_alone(cgroups):
    cgroups("0::/", {"memory.max": 100_000})
    tokenizer = toys.byte_level()
    prompts = [text(0, 500), "a"]
    long, short = cg.generate(
        toys.tiny_model(tokenizer), tokenizer, prompts, None, max_new_tokens=3, max_memory="8GB"
    )
    assert long.error_code == "out_of_memory" and short.error_code == "incomplete"  # by its budget
    assert "free some memory" in long.error


@pytest.mark.parametrize("fast", [True, False])
def test_passes_keep_to_the_quota_and_torchs_setting_stays(cgroups, monkeypatch, fast):
    cgroups("0::/", {"cpu.max": "100000 100000"})
    tokenizer, seen, silu = toys.byte_level(), set(), torch.nn.functional.silu
    model, before = toys.tiny_model(tokenizer), torch.get_num_threads()

    def noting(*args, **kwargs):
        seen.add(torch.get_num_threads())
        return silu(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "silu", noting)
    torch.set_num_threads(4)
    try:
        with cg.LLM(model, tokenizer) as llm:
            llm.generate("a", max_new_tokens=3, fast=fast)
        cg.generate(model, tokenizer, "a", None, max_new_tokens=3, fast=fast)
        after = [torch.get_num_threads()]
        other = threading.Thread(target=lambda: after.append(torch.get_num_threads()))
        other.start()
        other.join()
    finally:
        torch.set_num_threads(before)
    assert (seen, after) == ({1}, [4, 4])
