"""An `LLM` that was loaded by name pickles as that name."""

import copy
import gc
import json
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import constrained_gen as cg
from constrained_gen.api import loaded
from constrained_gen.models import threads
from tests import toys
from tests.api.test_pickling import FOLDER, names_in
from tests.conftest import SMOL

COMMITS = "a" * 40, "b" * 40


def save(folder, tokenizer, seed=0):
    toys.tiny_model(tokenizer, seed=seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(loaded, "_alive", weakref.WeakSet())
    monkeypatch.setattr(loaded, "_last_restored", [])


@pytest.fixture
def folder(tmp_path, tokenizer):
    return save(tmp_path / "model", tokenizer)


@pytest.fixture
def loads(monkeypatch):
    """Gains the name of each model that is loaded."""
    seen, load = [], loaded.load_model
    monkeypatch.setattr(loaded, "load_model", lambda *args: seen.append(args[0]) or load(*args))
    return seen


def elsewhere(data):
    loaded._alive.clear()
    return pickle.loads(data)


def text(llm):
    return llm.generate("Go", max_new_tokens=12).text


def test_the_pickle_is_small_and_stays_the_same(folder, tokenizer):
    llm = cg.LLM(folder)
    data, answer = pickle.dumps(llm), text(llm)
    llm.generate(["Go", "Go on"], bool, num_beams=2, max_new_tokens=9)
    llm.rank("Go", ["a", "b"])
    (folder / "results.json").write_text("{}")
    os.utime(folder / "model.safetensors", (0, 0))
    assert len(data) < 1000 and pickle.dumps(llm) == pickle.dumps(cg.LLM(str(folder))) == data
    assert names_in(pickle.dumps(llm, protocol=3)) == {("constrained_gen.api.llm", "LLM")}
    other = elsewhere(data)
    assert pickle.dumps(other) == data
    assert text(other) == answer and other.model is not llm.model
    assert pickle.dumps(other) == data


def test_another_model_dtype_or_one_other_weight_gives_another_pickle(folder, tokenizer):
    found = [pickle.dumps(cg.LLM(folder, dtype=one)) for one in ("float32", "bfloat16")]
    assert pickle.dumps(cg.LLM(folder, dtype=torch.float32)) == found[0]
    assert elsewhere(found[1]).model.dtype == torch.bfloat16
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][7, 7] += 1
    save_file({k: v.clone() for k, v in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    found.append(pickle.dumps(cg.LLM(folder, dtype="float32")))
    found.append(pickle.dumps(cg.LLM(save(folder, tokenizer, seed=1), dtype="float32")))
    assert len(set(found)) == 4


def test_a_relative_path_opens_from_another_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    llm = cg.LLM("model")
    monkeypatch.chdir(folder)
    assert pickle.dumps(llm) == pickle.dumps(cg.LLM(folder))
    assert text(elsewhere(pickle.dumps(llm))) == text(llm)


def test_a_folder_that_has_changed_or_gone_fails_at_first_use(folder, tokenizer):
    data = pickle.dumps(cg.LLM(folder))
    save(folder, tokenizer, seed=1)
    llm = elsewhere(data)
    with pytest.raises(OSError, match="has changed since"):
        text(llm)
    shutil.rmtree(folder)
    with pytest.raises(OSError, match="is not there"):
        text(llm)
    save(folder, tokenizer)
    assert text(llm) == text(cg.LLM(folder))


@pytest.fixture
def hub(tmp_path, tokenizer, monkeypatch):
    """Moves the main branch of a/model, in an offline cache that has two commits of it."""
    repo = tmp_path / "hub" / "models--a--model"
    for seed, commit in enumerate(COMMITS):
        save(repo / "snapshots" / commit, tokenizer, seed)
    (repo / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", repo.parent, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return (repo / "refs" / "main").write_text


@pytest.mark.parametrize("is_adapter", [False, True])
@pytest.mark.slow
def test_a_hub_model_stays_at_its_commit(hub, tmp_path, is_adapter):
    hub(COMMITS[0])
    name = "a/model"
    if is_adapter:
        peft, name = pytest.importorskip("peft"), tmp_path / "adapter"
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        peft.get_peft_model(cg.LLM("a/model").model, config).save_pretrained(name)
    first = cg.LLM(name)
    hub(COMMITS[1])
    second = cg.LLM(name)
    assert pickle.dumps(first) != pickle.dumps(second)
    assert text(elsewhere(pickle.dumps(first))) == text(first) != text(second)


def test_changed_settings_and_tokenizers_go_along(folder, tokenizer):
    llm = cg.LLM(folder, max_memory="1MB")
    found = [pickle.dumps(llm)]
    llm.model.generation_config.max_new_tokens = 3
    found.append(pickle.dumps(llm))
    llm.tokenizer.chat_template = "Say {{ messages[0].content }}"
    found += [pickle.dumps(llm), pickle.dumps(cg.LLM(folder, llm.tokenizer, max_memory="1MB"))]
    assert len(set(found)) == 4
    for opened in (pickle.loads, elsewhere):
        others = [opened(data) for data in found]
        assert [one.model.generation_config.max_new_tokens for one in others] == [None, 3, 3, None]
        assert [bool(one.tokenizer.chat_template) for one in others] == [False, False, True, True]
        assert others[2].generate("Go").text == llm.generate("Go").text
        assert pickle.dumps(others[1]) == found[1]
        assert others[0]._engine.limits.max_memory == 10**6


def test_what_a_name_cannot_stand_for_is_refused(folder, model, tokenizer):
    given = cg.LLM(model, tokenizer)
    with pytest.raises(TypeError, match=r"model object.*save_pretrained"):
        pickle.dumps(given)
    assert text(copy.copy(given)) == text(given)

    llm = cg.LLM(folder)
    data, answer = pickle.dumps(llm), text(llm)
    with cg.regex("a", tokenizer).attach(llm.model), pytest.raises(TypeError, match="attached"):
        pickle.dumps(llm)
    llm.model.lm_head.weight.data = llm.model.lm_head.weight.data * -1
    with pytest.raises(TypeError, match=r"weights have changed.*save_pretrained"):
        pickle.dumps(llm)
    assert text(pickle.loads(data)) == answer != text(llm)


def test_a_process_loads_the_model_once_and_close_frees_it(folder, loads):
    data = pickle.dumps(cg.LLM(folder))
    elsewhere(data).close()
    assert len(loads) == 1
    for _ in range(3):
        text(pickle.loads(data))
        gc.collect()
    with pickle.loads(data) as llm:
        alive = weakref.ref(llm.model)
    assert len(loads) == 2
    del llm
    gc.collect()
    assert alive() is None


def test_a_copy_shares_the_weights_and_closes_alone(folder):
    llm = cg.LLM(folder)
    with copy.deepcopy(llm) as other:
        assert other.model is llm.model
        answer = text(other)
    assert text(llm) == answer
    with pytest.raises(RuntimeError, match="closed"):
        text(other)


def test_a_pickle_from_a_newer_release_is_refused(folder):
    state = cg.LLM(folder).__getstate__()
    state["_source"]["version"] += 1
    with pytest.raises(ValueError, match="newer"):
        object.__new__(cg.LLM).__setstate__(state)


def test_the_digest_of_a_folder_is_what_stored_pickles_hold(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 30_000)
    assert (
        loaded.pin(loaded.Checkpoint(str(tmp_path))).files
        == "80a44cb9a200c93a3978b39ac62a6cadb8692555f53efcb88e0fc33877a412bc"
    )


@pytest.mark.slow
def test_a_stored_llm_loads_and_works():
    llm = pickle.loads((FOLDER / "llm1.pickle").read_bytes())
    assert llm.model.name_or_path == SMOL and llm.model.dtype == torch.float32
    assert llm.generate("In which year did the Second World War end?", int).value == 1945
    assert llm.model.generation_config.max_new_tokens == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("work", ["a step", "ending a team"])
def test_a_fork_waits_for_another_thread_that_may_hold_a_lock_of_mkl(work):
    has_begun, done = threading.Event(), []

    def hold():
        with threads.running_on(torch.device("cpu")) if work == "a step" else threads._ending_team:
            has_begun.set()
            time.sleep(0.2)
            done.append(work)

    threads.prepare_for_forks()
    threading.Thread(target=hold).start()
    assert has_begun.wait(120)
    if (child := os.fork()) == 0:
        os._exit(not done or threads.exclusive.locked())
    assert os.waitpid(child, 0)[1] == 0 and not threads.exclusive.locked()


def test_an_inherited_model_on_a_gpu_is_refused():
    with pytest.raises(RuntimeError, match="spawn"):
        threads.check_usable_after_fork(torch.nn.Linear(1, 1, device="meta"))


def test_the_workers_of_a_pool_share_the_cores(monkeypatch):
    parent = SimpleNamespace(children=lambda: range(4))
    monkeypatch.setattr(threads, "_shares", {})
    monkeypatch.setattr(threads, "usable_cores", lambda: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("psutil.Process", lambda pid: parent)
    for found, count in ((None, 16), (parent, 4)):
        monkeypatch.setattr(multiprocessing, "parent_process", lambda found=found: found)
        threads.share_cores_if_worker()
        assert threads.cpu_threads() == count


@pytest.mark.slow
def test_datasets_map_in_several_processes_and_its_cache(folder, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": [f"Row {row}" for row in range(8)]})
    rows.save_to_disk(tmp_path / "rows")

    def run(seed):
        """In a process of its own, with OpenMP's threads, and other hashes of strings."""
        command = [sys.executable, "-m", "tests.api.mapping", folder, tmp_path / "rows"]
        more = {"OMP_NUM_THREADS": "2", "PYTHONHASHSEED": seed, "HF_HUB_OFFLINE": "1"}
        options = {"cwd": FOLDER.parents[2], "capture_output": True, "text": True, "timeout": 300}
        done = subprocess.run(command, env=os.environ | more, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    first, second = run("1"), run("2")
    assert all(re.fullmatch("[a-z]{5}", one) for one in first["expected"])
    assert first["closure"] == first["method"] == first["inherited"] == first["expected"]
    assert first["parent"] not in first["workers"] and set(first["loads"]) == {1}
    assert second["workers"] == first["workers"]  # read from the cache


@pytest.mark.extended
def test_a_spawned_pool(folder):
    llm = cg.LLM(folder)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map_async(text, [llm, llm], chunksize=1).get(300) == [text(llm)] * 2
