import csv
import io
import json
import shutil
import sys

import pytest
import torch

import constrained_gen as cg
from constrained_gen.cli import loading
from constrained_gen.cli.main import main
from constrained_gen.engine.engine import Engine
from tests import toys
from tests.batch.jobs import read, write_rows
from tests.chat.templates import chatml, templated
from tests.test_text_files import SENTENCES

WORD = "[a-z]{8}"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
CLASSES = """
from __future__ import annotations
from typing import Literal
from pydantic import BaseModel, field_validator

class Outer(BaseModel):
    inner: Inner

class Inner(BaseModel):
    ok: Literal["yes"]

class Never(Inner):
    @field_validator("ok")
    @classmethod
    def refuse(cls, value):
        raise ValueError("not today")
"""
QUOTED = """
import pydantic, constrained_gen as cg

class Word(pydantic.BaseModel):
    word: cg.Quote = pydantic.Field(min_length=2, max_length=3)
"""


@pytest.fixture(scope="module")
def chat():
    tokenizer = templated(
        chatml(prompt="{{ '<think>' if enable_thinking else '<think></think>' }}")
    )
    return toys.tiny_model(tokenizer), tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, chat):
    path = tmp_path_factory.mktemp("model")
    for part in chat:
        part.save_pretrained(path)
    return path


@pytest.fixture
def run(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(loading, "own_modules", [])

    def command(name, *arguments, status=0):
        assert main([name, "--model", *map(str, [folder, *arguments])]) == status
        return capsys.readouterr()[status == 1].strip()

    return command


def test_a_system_message_and_sampling(run, chat, tmp_path):
    word, given = cg.regex(WORD, chat[1]), ["--regex", WORD, "--system", "Be brief."]
    greedy = cg.generate(*chat, CHAT, word).text
    assert run("generate", *given, "hi") == greedy != run("generate", "--regex", WORD, "hi")
    assert run("generate", *given, "--temperature", 0, "hi") == greedy
    sampled = cg.generate(*chat, CHAT, word, do_sample=True, temperature=3.0, seed=5).text
    assert run("generate", *given, "--temperature", 3, "--seed", 5, "hi") == sampled != greedy
    run("batch", write_rows(tmp_path / "in.jsonl", ["hi", CHAT[1:]]), *given, "--output", "out")
    assert [line["value"] for line in read(tmp_path / "out")] == [greedy, greedy]


@pytest.mark.parametrize("command", ["generate", "extract", "rank"])
def test_standard_input_is_read_as_a_file_is(run, monkeypatch, command):
    def show(model, tokenizer, text, *more, **settings):
        raise ValueError(ascii(text))

    def piped(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return run(command, "--choice", "a", "b", "-", status=1)

    monkeypatch.setattr(cg, command, show)
    text = SENTENCES["cp1251"] + "\n"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1251"):
        assert piped(text.replace("\n", "\r\n").encode(encoding)).endswith(f"error: {text!a}")
    for nothing in (b"", b" \r\n", "\n".encode("utf-16")):
        assert "Standard input is empty" in piped(nothing)
    assert "Cannot read standard input as text" in piped(b"%PDF-1.4\n\xe2\xe3\xcf\xd3\0")


def test_rank(run, chat):
    lines = run("rank", "--system", "Be brief.", "--choice", "a b", "no", "hi").splitlines()
    assert lines == [f"{share:.4f}\t{one}" for one, share in cg.rank(*chat, CHAT, ["a b", "no"])]


def test_thinking_and_confidence(run, chat):
    line = json.loads(run("generate", "--regex", WORD, "--thinking-tokens=5", "--confidence", "hi"))
    word = cg.regex(WORD, chat[1], thinking=cg.Thinking(max_tokens=5))
    switch = {"enable_thinking": True}
    result = cg.generate(*chat, "hi", word, chat_template_kwargs=switch, logprobs=True)
    assert line["reasoning"] and (line["value"], line["reasoning"]) == (
        result.text,
        result.reasoning,
    )
    assert line["fields"][""]["confidence"] == pytest.approx(result.fields[""].confidence)


def test_extract(run, chat, tmp_path):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    schema["additionalProperties"] = False
    (tmp_path / "shown.csv").write_text('Text;Value\none;"{""n"": 1}"\n')
    given = ["--schema", json.dumps(schema), "--system", "Count.", "--examples", "shown.csv"]
    result = cg.extract(*chat, "two", schema, "Count.", [("one", {"n": 1})])
    assert run("extract", *given, "two") == result.text
    rows = write_rows(tmp_path / "in.jsonl", ["two", CHAT])
    batch = ["batch", rows, "--task", "extract", *given, "--output", "out"]
    run(*batch, status=3)
    first, second = read(tmp_path / "out")
    assert first["value"] == result.value and "takes text" in second["error"]
    confidence = pytest.approx(result.fields["/n"].confidence, rel=1e-3)
    assert first["fields"]["/n"]["confidence"] == confidence
    for content, words in {
        'text,value\ntwo,{"n": 2}': "another --examples",
        "text,value\ntwo,n=2": "example 0, has a value that is not JSON",
        "text,answer\ntwo,2": "the columns 'text' and 'value'",
        "prompt,value\ntwo,2": "the columns 'text' and 'value'",
    }.items():
        (tmp_path / "shown.csv").write_text(content)
        assert words in run(*batch, status=1)
    (tmp_path / "shown.csv").write_text('text,value\ntwo,{"n": 3}')
    assert "does not fit the schema" in run(*batch, "--output", "other", status=1)


@pytest.mark.parametrize(
    "constraint", [["--choice", "1", "no"], ["--schema", '{"enum": ["1", "no"]}']], ids=range(2)
)
def test_extracting_a_label_after_reasoning(run, tmp_path, constraint):
    (tmp_path / "shown.csv").write_text("text,value\none,1\n")
    given = [*constraint, "--examples", "shown.csv"]
    line = json.loads(run("extract", *given, "--confidence", "hi"))
    assert line["value"] in ("1", "no") and 0.5 <= line["fields"][""]["confidence"] <= 1
    rows = write_rows(tmp_path / "in.jsonl", ["hi"])
    run("batch", rows, "--task=extract", *given, "--reason-first=3", "--output=out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines(True))
    assert row["value"] in ("1", "no") and row["reasoning"] and float(row["confidence"]) > 0


def test_key_order_and_dtype_reach_the_model(run, monkeypatch):
    def generate(engine, requests, options):
        raise ValueError(
            (engine.model.dtype, requests[0].constraint.outputs.accepts('{"b":1,"a":1}'))
        )

    monkeypatch.setattr(Engine, "generate", generate)
    schema = json.dumps({"properties": {"a": {}, "b": {}}, "required": ["b"]})
    assert "float32, True" in run("generate", "--schema", schema, "hi", status=1)
    more = ["--key-order", "declared", "--dtype", "bfloat16"]
    assert "bfloat16, False" in run("generate", "--schema", schema, *more, "hi", status=1)


def test_a_class_as_the_schema(run, tmp_path):
    (tmp_path / "types.py").write_text(CLASSES)
    (tmp_path / "broken.py").write_text("import nothing_of_the_kind")
    shutil.copy(tmp_path / "types.py", tmp_path / "my_classes.py")
    for name in ("types.py:Outer", "my_classes:Outer"):
        assert json.loads(run("generate", "--schema", name, "hi")) == {"inner": {"ok": "yes"}}
    for name, words in {
        "types.py:Never": "not today",
        "types.py:Missing": "Its classes are: Outer, Inner, Never",
        "types.py": "Name the class",
        "absent.py:Outer": "absent.py does not exist",
        "broken.py:Outer": "No module named 'nothing_of_the_kind'",
    }.items():
        assert words in run("generate", "--schema", name, "hi", status=1)
    assert main(["check", "types.py:Outer"]) == 0


def test_quotes_come_from_each_row(run, tmp_path):
    (tmp_path / "quoted.py").write_text(QUOTED)
    rows = write_rows(tmp_path / "in.jsonl", ["yes or no", "the year", "a"])
    given = ["--schema", "quoted.py:Word", "--system", "Be brief.", "--max-new-tokens", 40]
    run("batch", rows, *given, "--output", "out", status=3)
    *found, short = read(tmp_path / "out")
    assert all(line["value"]["word"] in line["input"]["prompt"] for line in found)
    assert short["finish"] == "failed"


def test_a_lora_folder(run, chat, folder, tmp_path):
    peft = pytest.importorskip("peft")
    base = shutil.copytree(folder, tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(type(chat[0]).from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "lora")
    expected = cg.generate(model, chat[1], "hi", cg.regex(WORD, chat[1])).text
    given = ["--regex", WORD, "--model", "lora"]
    assert run("generate", *given, "hi") == expected != run("generate", "--regex", WORD, "hi")
    batch = ["batch", write_rows(tmp_path / "in.jsonl", ["hi"]), *given, "--output", "out"]
    run(*batch)
    assert read(tmp_path / "out")[0]["value"] == expected
    toys.tiny_model(chat[1], seed=1).save_pretrained(base)
    assert "another model" in run(*batch, status=1)


def test_what_the_model_lacks_is_named(run, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "plain")
    given = ["generate", "--model", "plain", "--regex", "a", "hi"]
    assert "needs a chat template" in run(*given, "--system", "x", status=1)
    assert "--thinking-tags" in run(*given, "--thinking", status=1)
    assert "only a Hub model" in run(*given, "--revision", "main", status=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("generate --regex a --key-order any hi", "needs --schema"),
        ("generate --regex a --temperature nan hi", "0 or more"),
        ("extract --regex a --thinking --reason-first 9 hi", "only one"),
        ("batch in --output out --regex a --examples e", "--examples does not apply"),
        ("rank --choice a b --temperature 1 hi", "unrecognized"),
        ("batch in --output out --task rank --regex a", "--regex does not apply"),
        ("batch in --output out --task rank --choice a b --seed 0", "--seed does not apply"),
    ],
)
def test_an_option_that_does_not_apply(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert words in capsys.readouterr().err
