"""A real Ray on loopback. Every one is started by `connected("local")`, never by `ray.init()`."""

import contextlib
import ipaddress
import json
import re
import shutil
import socket
import tempfile
import time

import jsonschema
import psutil
import pytest

import constrained_gen as cg
from constrained_gen.integrations.ray import connected, stage
from tests.batch.jobs import PATTERN, SCHEMA, prompts, write_rows
from tests.conftest import SMOL

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def private_folders():
    from ray._raylet import AuthenticationTokenLoader

    # Not under tmp_path: the path of a Unix socket has at most 107 bytes.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("HOME", folder)  # Ray keeps a token there
        AuthenticationTokenLoader.instance().reset_cache()  # or none is written in the new home
        patch.setenv("RAY_worker_niceness", "0")  # by default, workers starve on a busy machine
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


def titled(process, words):
    """Among the descendants of a process that the test started."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (words in " ".join(child.cmdline()))
    return found


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def addresses(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    yield ipaddress.ip_address(end.ip.removeprefix("::ffff:"))


def single_process(job):
    assert job.run() == 3
    expected = job.output.read_bytes()
    job.output.unlink()
    return expected


def test_a_worker_is_killed_mid_job(job):
    texts = prompts(400)
    texts[5], texts[50], texts[300] = "", "x" * 3000, [{"role": "user", "content": "hi"}]
    write_rows(job.input, texts)
    expected = single_process(job)

    process = job.start("--ray", "--workers", 2, "--batch-size", 1)
    try:
        job.wait_for(process, lambda: job.written() and len(titled(process, "MapWorker")) == 2)
        busy = job.wait_for(process, lambda: titled(process, "(BatchActor)).submit"))
        busy[0].kill()
        assert job.written() < 400

        family = [psutil.Process(process.pid), *titled(process, "")]
        used = list(addresses(family))
        assert used and all(address.is_loopback for address in used)
        assert not titled(process, "dashboard.py")  # the one that probes metadata services

        assert process.wait(timeout=600) == 3, job.log.read_text()
    finally:
        process.kill()
        process.wait()
    assert job.output.read_bytes() == expected


def test_a_killed_driver_leaves_no_ray_and_resumes(job):
    write_rows(job.input, ["", *prompts(300)])
    expected = single_process(job)
    process = job.start("--ray", "--batch-size", 1)
    try:
        job.wait_for(process, job.written)
        family = titled(process, "")
        agents = titled(process, "Agent")  # these go by themselves, but a minute later
    finally:
        process.kill()
        process.wait()
    assert 0 < job.written() < 301
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()
    deadline = time.monotonic() + 120
    while left := list(filter(alive, family)):
        assert time.monotonic() < deadline, [one.cmdline() for one in left]
        time.sleep(0.2)
    assert job.run() == 3
    assert job.output.read_bytes() == expected


def test_too_few_gpus_are_refused(job, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert job.run("--ray", "--device", "cuda") == 1
    assert "Each worker takes a GPU, and Ray has 0 for 1" in capsys.readouterr().err


def test_an_address_where_nothing_listens(job, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert job.run("--ray", f"127.0.0.1:{closed.getsockname()[1]}") == 1
    assert "Cannot join Ray at" in capsys.readouterr().err


@pytest.fixture(scope="class")
def ray():
    with connected("local", 2):
        import ray

        yield ray


class TestARunningCluster:
    def join(self, job, ray):
        process = job.start("--ray", ray.get_runtime_context().gcs_address, "--workers", 2)
        try:
            return process.wait(timeout=600)
        finally:
            process.kill()

    def test_joining_and_resuming(self, ray, job):
        write_rows(job.input, [*prompts(20), ""])
        expected = single_process(job)
        job.output.write_bytes(expected[:700])
        assert self.join(job, ray) == 3, job.log.read_text()
        assert job.output.read_bytes() == expected

    def test_a_class_sampling_and_a_retry(self, ray, job, tmp_path):
        (tmp_path / "digits.py").write_text(
            "from pydantic import BaseModel, Field\n"
            "class Digit(BaseModel):\n    n: int = Field(ge=0, le=9)\n"
        )
        (tmp_path / "pairs.py").write_text(
            "import digits, pydantic\nclass Pair(pydantic.BaseModel):\n    a: digits.Digit\n"
        )
        job.constraint = ["--schema", f"{tmp_path}/pairs.py:Pair", "--temperature", 2]
        job.constraint += ["--dtype", "float32", "--retry-failed"]
        write_rows(job.input, ["a", "", "a", "a", ""])
        assert job.run() == 3
        write_rows(job.input, ["a"] * 5)
        assert self.join(job, ray) == 0, job.log.read_text()
        retried = job.output.read_bytes()
        job.output.unlink()
        assert job.run() == 0
        assert job.output.read_bytes() == retried

    def test_a_model_that_workers_cannot_load(self, ray, job, tmp_path):
        job.model = shutil.copytree(job.model, tmp_path / "no weights")
        (job.model / "model.safetensors").unlink()
        assert self.join(job, ray) == 1
        assert re.search("A Ray worker failed: .*Cannot load the model", job.log.read_text())

    def test_the_stage(self, ray, saved_model, model, tokenizer):
        texts = prompts(12)
        rows = ray.data.from_items([{"text": text} for text in [*texts, None]])
        keywords = stage(saved_model, SCHEMA, column="text", max_new_tokens=40)
        found = {row["text"]: row for row in rows.map_batches(**keywords).take_all()}
        assert found.pop(None)["finish"] == "failed"
        results = cg.generate(model, tokenizer, texts, SCHEMA, max_new_tokens=40)
        for text, result in zip(texts, results, strict=True):
            row = {"text": text, "output": result.text, "finish": result.finish, "error": None}
            assert found[text] == row
            jsonschema.validate(json.loads(found[text]["output"]), SCHEMA)

    def test_a_profile(self, ray, job, saved_model, model, tokenizer, tmp_path):
        labelled = [(text, {"n": at}) for at, text in enumerate(prompts(20))]
        with cg.LLM(model, tokenizer) as llm:
            llm.fit(labelled, SCHEMA, max_error=0.05).save(path := tmp_path / "profile.json")
            (result,) = llm.extract(["a"], SCHEMA, profile=path)
        rows = ray.data.from_items([{"prompt": "a"}, {"prompt": ""}])
        found = rows.map_batches(**stage(saved_model, SCHEMA, profile=path)).take_all()
        good, bad = sorted(found, key=lambda row: not row["prompt"])
        assert (good["output"], [*good["review"]], [*bad["review"]]) == (result.text, ["/n"], [""])
        job.constraint = ["--schema", json.dumps(SCHEMA), "--task", "extract", "--profile", path]
        write_rows(job.input, ["a"])
        assert self.join(job, ray) == 0, job.log.read_text()
        for fields in (json.loads(good["fields"]), job.lines()[0]["fields"]):
            assert fields["/n"]["review"] is True
            assert fields["/n"]["confidence"] == pytest.approx(result.fields["/n"].confidence, 1e-3)

    def test_the_example_in_the_manual(self, ray, saved_model, pytestconfig, monkeypatch):
        page = (pytestconfig.rootpath / "docs/batch.md").read_text(encoding="utf-8")
        (code,) = re.findall(r"```python no-run\n(.*?)```", page, re.DOTALL)
        monkeypatch.setattr(ray, "init", lambda: None)  # ours is running, on loopback
        printed = []
        exec(code.replace(SMOL, str(saved_model)), {"print": printed.extend})
        assert [type(json.loads(row["output"])) for row in printed] == [int, int]

    def test_one_gpu_each(self, ray, tokenizer, monkeypatch):
        def placed(**options):
            keywords = stage("name", cg.regex(PATTERN, tokenizer), **options)
            return keywords["compute"].min_size, keywords["num_gpus"]

        monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8.0, "GPU": 4.0})
        assert [placed(), placed(workers=2), placed(device="cpu")] == [(4, 1), (2, 1), (1, 0)]
        for options in ({"device": "cuda:1"}, {"workers": 0}, {"batch_size": 0}):
            with pytest.raises(ValueError, match=next(iter(options))):
                placed(**options)
