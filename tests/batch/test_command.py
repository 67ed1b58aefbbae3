import json
import re
import shutil
import sys

import jsonschema
import pytest
import torch
from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

import constrained_gen as cg
from constrained_gen.runtime.model_runner import ModelRunner
from tests.batch.jobs import PATTERN, SCHEMA, prompts, write_rows


def test_lines_and_summary(job, tmp_path, capsys):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    job.constraint = ["--schema", tmp_path / "schema.json"]
    assert job.run() == 0
    assert len(job.lines()) == 20
    for index, (line, prompt) in enumerate(zip(job.lines(), prompts(20), strict=True)):
        jsonschema.validate(line.pop("value"), SCHEMA)
        assert line == {"row": index, "input": {"prompt": prompt}, "finish": "complete"}
    out, err = capsys.readouterr()
    assert out == ""
    assert re.search(r"20/20 \[\d\d:\d\d<00:00, +[\d.]+(row/s|s/row)\]", err)
    assert err.endswith("20 complete, 0 closed by the budget, 0 failed\n")


@pytest.mark.parametrize("size", [2, 16])
def test_answers_do_not_depend_on_the_batch(job, model, tokenizer, tmp_path, size):
    job.model = shutil.copytree(job.model, tmp_path / "sampling")
    settings = GenerationConfig(do_sample=True, repetition_penalty=3.0, eos_token_id=1)
    settings.save_pretrained(job.model)
    assert job.run("--batch-size", size) == 0
    constraint = cg.regex(PATTERN, tokenizer)
    alone = [cg.generate(model, tokenizer, one, constraint).value for one in prompts(20)]
    assert [line["value"] for line in job.lines()] == alone
    assert len(set(alone)) > 5


def test_jobs_take_the_fast_path(job, monkeypatch):
    monkeypatch.setattr("constrained_gen.engine.engine.StockRun", None)
    assert job.run() == 0


def test_the_batch_size_limits_the_rows_and_an_instruction_is_read_once(job, passes):
    write_rows(job.input, ["Q" * 160 + "W" * n for n in range(1, 41)])
    assert job.run("--batch-size", 4) == 0
    assert max(map(len, passes)) == 4
    assert sum(length > 100 for lengths in passes for length in lengths) == 1


def test_bad_rows_fail_alone(job, before_generate, capsys):
    def refuse(batch):
        if "poison" in batch:
            raise IndexError("index out of range")

    before_generate(refuse)
    chat = [{"role": "user", "content": "hi"}]
    write_rows(job.input, ["a\u2028b", "x" * 3000, "", "poison", chat, [1], "\ud83d", "b"])
    assert job.run() == 3
    first, *failed, last = job.lines()
    causes = ["3,000 tokens", "no text", "out of range", "chat template", "is text, or", "valid"]
    for line, cause in zip(failed, causes, strict=True):
        assert (line["value"], line["finish"]) == (None, "failed")
        assert cause in line["error"]
    assert first["input"] == {"prompt": "a\u2028b"}
    assert re.fullmatch(PATTERN, first["value"]) and re.fullmatch(PATTERN, last["value"])
    assert "2 complete, 0 closed by the budget, 6 failed" in capsys.readouterr().err


def test_a_long_row_does_not_take_the_room_of_others(job, tokenizer, tmp_path, capsys):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_positions=32, n_embd=16, n_layer=1, n_head=1, eos_token_id=1
    )
    job.model, job.constraint = tmp_path / "gpt2", ["--regex", "x{1,12}|x{13}y"]
    GPT2LMHeadModel(config).save_pretrained(job.model)
    tokenizer.save_pretrained(job.model)
    write_rows(job.input, ["x", "x" * 29, "x" * 31])
    assert job.run() == 3
    assert [line["finish"] for line in job.lines()] == ["complete", "closed", "failed"]
    assert len(job.lines()[0]["value"]) > 2


def test_closed_rows_have_their_own_status(job, capsys):
    job.constraint = ["--regex", "[a-z]+"]
    assert job.run("--max-new-tokens", 3) == 4
    closed = sum(line["finish"] == "closed" for line in job.lines())
    assert f" {closed} closed by the budget" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error", [torch.cuda.OutOfMemoryError(), RuntimeError("CPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_costs_no_row(job, monkeypatch, error):
    write_rows(job.input, ["x" * 1500] + ["x"] * 19)
    forward = ModelRunner.forward

    def limited(runner, cache, tokens, *more):
        if len(tokens) > 200:
            raise error
        return forward(runner, cache, tokens, *more)

    monkeypatch.setattr(ModelRunner, "forward", limited)
    assert job.run() == 0 and len(job.lines()) == 20


def test_a_lost_device_stops_the_job_and_blames_no_row(job, before_generate, capsys):
    def lose(batch):
        if job.written():
            raise RuntimeError("CUDA error: unspecified launch failure")

    before_generate(lose, with_probes=True)
    assert job.run("--batch-size", 2) == 1
    assert "fails on any prompt: CUDA error" in capsys.readouterr().err
    before_generate(len)
    assert job.run() == 0


def test_choice_before_the_input(job):
    source, job.input = job.input, "--batch-size=20"
    job.constraint = ["--choice", "yes", "no", source]
    assert job.run() == 0
    assert job.written() == 20 and {line["value"] for line in job.lines()} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--max-new-tokens", 1], "tokens"),
        (["--column", "text"], "has no column 'text'"),
        (["--template", "no fields"], "Name a column"),
        (["--encoding", "klingon"], "unknown encoding"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--output", "no/such/out.jsonl"], "does not exist"),
        (["--output", "."], "not a regular file"),
        (["--ray", "ray://localhost:1"], "--ray auto"),
        (["--ray"], "pip install"),
    ],
)
def test_mistakes_write_no_rows(job, capsys, monkeypatch, more, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert job.run(*more) == 1
    err = capsys.readouterr().err
    assert words in err and err.count("\n") == 1
    assert not job.output.exists()


def test_usage_errors(job):
    for more in (["--workers", 2], ["--batch-size", 0], ["--output", job.input]):
        with pytest.raises(SystemExit, match="2"):
            job.run(*more)
