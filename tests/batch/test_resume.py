import json
import shutil
import signal

import pytest

from constrained_gen.cli import loading
from tests import toys
from tests.batch.jobs import SCHEMA, prompts, write_rows


@pytest.fixture
def finished(job):
    assert job.run() == 0
    return job.output.read_bytes()


@pytest.mark.slow
def test_kill_9_and_a_second_writer(job, capsys):
    write_rows(job.input, prompts(300))
    process = job.start("--batch-size", 1)
    try:
        job.wait_for(process, job.written)
        process.send_signal(signal.SIGSTOP)
        assert job.run() == 1
        assert "Another job is writing" in capsys.readouterr().err
    finally:
        process.kill()
        process.wait()
    assert 0 < job.written() < 300
    assert job.run() == 0
    resumed = job.lines()
    job.output.unlink()
    assert job.run() == 0
    assert resumed == job.lines()


@pytest.mark.parametrize("tail", [b"", b'{"row": 7, "in', b"\xc3", b"\0" * 99, b"{\n", None])
def test_a_half_written_line(job, finished, before_generate, tail):
    lines = finished.splitlines(keepends=True)
    job.output.write_bytes(b"".join(lines[:7]) + (lines[7][:-1] if tail is None else tail))
    asked = []
    before_generate(asked.extend)
    assert job.run() == 0
    assert job.output.read_bytes() == finished
    assert sorted(asked) == sorted(prompts(20)[7:])


def test_a_full_disk(job, finished, capsys):
    resource = pytest.importorskip("resource")
    job.output.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, job.output.stat().st_size) == (1, 1000)
    assert "the same command resumes" in capsys.readouterr().err
    assert job.run() == 0
    assert job.output.read_bytes() == finished


def test_a_finished_job_loads_no_model_and_keeps_its_status(job, monkeypatch):
    write_rows(job.input, ["a", ""])
    assert job.run() == 3
    monkeypatch.setattr(loading, "load_model", None)
    assert job.run() == 3
    assert job.written() == 2


def test_another_job_is_refused(job, finished, tokenizer, tmp_path, capsys):
    def refused(words, *more):
        before = job.output.read_bytes()
        assert job.run(*more) == 1
        assert words in capsys.readouterr().err
        assert job.output.read_bytes() == before

    job.output.write_bytes(finished[:500])
    refused("another constraint", "--regex", "a")
    refused("another --template", "--template", "Q: {prompt}")
    refused("another --max-new-tokens", "--max-new-tokens", 9)
    refused("another --temperature and another --seed", "--temperature", 1, "--seed", 1)
    refused("another --confidence and another --dtype", "--confidence", "--dtype", "bfloat16")
    job.model = shutil.copytree(job.model, tmp_path / "moved")
    assert job.run() == 0
    toys.tiny_model(tokenizer, seed=1).save_pretrained(job.model)
    refused("another model")
    write_rows(job.input, prompts(20)[::-1])
    refused("another input and another model")

    sidecar = tmp_path / "out.jsonl.job.json"
    sidecar.write_text('{"version": 4}')
    refused("format version 4")
    sidecar.write_text("[")
    refused("is damaged")
    sidecar.unlink()
    refused("which job wrote it")


def test_a_schema_counts_by_its_content(job, tmp_path, capsys):
    path = tmp_path / "schema.json"
    job.constraint = ["--schema", path]
    write_rows(job.input, ["a"])
    for text, status in [(json.dumps(SCHEMA), 0), (json.dumps(SCHEMA, indent=4), 0), ("{}", 1)]:
        path.write_text(text)
        assert job.run() == status
    assert "another constraint" in capsys.readouterr().err


def test_an_edited_output_is_left_alone(job, finished, capsys):
    lines = finished.splitlines(keepends=True)
    edited = b"".join(lines[:3] + lines[4:])
    job.output.write_bytes(edited)
    assert job.run() == 1
    assert "line 4 is not row 3" in capsys.readouterr().err
    assert job.output.read_bytes() == edited


@pytest.mark.parametrize(("name", "words"), [("input", "changed while"), ("output", "changed it")])
def test_a_file_that_changes_under_the_job(job, before_generate, capsys, name, words):
    before_generate(lambda batch: getattr(job, name).write_text("changed"))
    assert job.run("--batch-size", 1) == 1
    assert words in capsys.readouterr().err


def test_sampling_is_seeded_by_row(job):
    write_rows(job.input, ["the same"] * 12)
    assert job.run("--temperature", 2) == 0
    whole = job.output.read_bytes()
    assert len({line["value"] for line in job.lines()}) > 6
    job.output.write_bytes(whole[:300])
    assert job.run("--temperature", 2, "--batch-size", 3) == 0
    assert job.output.read_bytes() == whole
    job.output.unlink()
    assert job.run("--temperature", 2, "--seed", 1) == 0
    assert job.output.read_bytes() != whole


def test_a_slow_model_gets_small_windows(job, before_generate, monkeypatch):
    write_rows(job.input, ["a"] * 70)
    monkeypatch.setattr("constrained_gen.batch.job._WINDOW_SECONDS", 0)
    written = []
    before_generate(lambda batch: written.append(job.written()))
    assert job.run() == 0
    assert written == [0, 32, 64]
