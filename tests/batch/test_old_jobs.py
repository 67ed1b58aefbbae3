import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from constrained_gen.api.constraint import constraint_of
from constrained_gen.batch import fingerprint
from constrained_gen.cli import loading
from constrained_gen.engine.engine import Engine
from constrained_gen.tasks.extraction import forms
from constrained_gen.tasks.extraction.schemas import Target


@pytest.fixture
def stored(job, tmp_path, monkeypatch):
    """These files are what users have on disk. Never write them again."""

    def copy(version, output):
        folder = shutil.copytree(Path(__file__).parent / version, tmp_path / version)
        job.input, job.output = folder / "rows.csv", folder / output
        job.constraint = ["--schema", folder / "schema.json", "--template", "Count: {text}"]
        job.constraint += ["--max-new-tokens", 64]
        return folder

    # A saved model's bytes differ between versions of transformers, so a stand-in is hashed.
    stand_in = fingerprint.of_model(str(Path(__file__).parent / "version1/model"))
    monkeypatch.setattr(fingerprint, "of_model", lambda name, revision: stand_in)
    return copy


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.json"])
def test_format_version_1(job, stored, name, capsys):
    folder = stored("version1", name)
    (folder / "out.jsonl").rename(job.output)
    sidecar = (folder / "out.jsonl.job.json").rename(folder / f"{name}.job.json")
    lines, settings = job.output.read_bytes().rpartition(b"\n")[0], sidecar.read_bytes()
    assert job.run("--temperature", 1) == 1
    assert "another --temperature" in capsys.readouterr().err
    assert job.run() == 3
    assert job.output.read_bytes().startswith(lines) and sidecar.read_bytes() == settings
    assert [line["row"] for line in job.lines()] == [0, 1, 2, 3]
    assert job.lines()[3]["input"] == {"id": "4", "text": "four"}


def test_version_1_finds_the_rows_that_it_began_with(job, stored):
    sidecar = stored("version1", "out.jsonl") / "out.jsonl.job.json"
    before = fingerprint.of_file(job.input)
    job.input.write_text('Text,Is it good?\nModel,tiny\n\nid,text\n1,a\n2, "b"\n')
    sidecar.write_text(sidecar.read_text().replace(before, fingerprint.of_file(job.input)))
    assert job.run() == 3
    assert job.lines()[3]["input"] == {"Text": "2", "Is it good?": ' "b"'}


def test_format_version_2(job, stored):
    folder = stored("version2", "out.csv")
    lines = (folder / "out.csv.rows.jsonl").read_bytes()
    job.input.write_text(job.input.read_text().replace("2,", "2,two"))
    assert job.run("--temperature", 0.5, "--seed", 7, "--confidence", "--retry-failed") in (0, 4)
    assert (folder / "out.csv.rows.jsonl").read_bytes().startswith(lines.splitlines()[0])
    assert '"two"' in job.output.read_text()


@pytest.fixture
def calls(monkeypatch):
    """The constraint and the budget of each call."""
    real, seen = Engine.generate, []

    def generate(engine, requests, options):
        seen.append(
            (constraint_of(requests[0].constraint), options.settings.given("max_new_tokens"))
        )
        return real(engine, requests, options)

    monkeypatch.setattr(Engine, "generate", generate)
    return seen


def test_the_defaults_of_version_2_last_until_the_job_starts_over(job, stored, calls):
    folder = stored("version2_more", "defaults.csv")
    job.constraint = ["--schema", folder / "pair.json", "--column", "text"]
    sidecar = folder / "defaults.csv.job.json"
    job.output.unlink()
    job.input.write_text(job.input.read_text().replace("2,", "2,two"))
    for more in (["--retry-failed"], ["--key-order", "declared"]):
        assert job.run(*more) == 0
    constraint, budget = calls[-1]
    assert constraint.accepts('{"a":1,"b":1}') and not constraint.accepts('{"b":1,"a":1}')
    assert budget == 512 and json.loads(sidecar.read_text())["version"] == 2
    assert job.run("--key-order", "any") == 1
    job.output.unlink()
    assert job.run("--column", "id") == 0
    constraint, budget = calls[-1]
    assert constraint._compiled.spec.key_order == "required"
    assert budget is None and json.loads(sidecar.read_text())["version"] == 3
    assert job.run("--column", "id", "--key-order", "required") == 0
    assert job.run("--column", "id", "--key-order", "declared") == 1


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("cp1251", ["Ïðèâåò, êàê äåëà", "Ñïàñèáî, õîðîøî"]),
        ("damaged", ["one", "caf\ufffd", "été à Noël"]),
        ("quotes", [r'"say \"hi\" now"', "Best ever\n3,meh\n4,screen is 15", "Good"]),
    ],
)
def test_version_2_finds_the_rows_that_it_began_with(job, stored, name, texts):
    job.input = stored("version2_more", f"{name}.jsonl") / f"{name}.csv"
    job.constraint = ["--choice", "a", "b", "--column", "text"]
    first = job.output.read_bytes()
    for more in ([], ["--retry-failed"]):
        assert job.run(*more) == 3 * (name == "damaged")
        assert [line["input"]["text"] for line in job.lines()] == texts
        assert job.output.read_bytes().startswith(first)


def test_version_2_writes_its_table_again_as_it_was(job, stored):
    job.input = stored("version2_more", "typed.out.parquet") / "typed.parquet"
    job.constraint = ["--choice", "a", "b", "--column", "text"]
    before = pyarrow.parquet.read_table(job.output)
    job.output.unlink()
    assert job.run() == 0
    assert pyarrow.parquet.read_table(job.output).equals(before)
    assert before["day"].to_pylist() == ["2024-02-01"]


@pytest.mark.parametrize(
    ("name", "options", "allowed", "barred"),
    [
        ("regex", ["--regex", r"\w{3}"], "Joe", "Zoë"),
        ("class", ["--schema", "person.py:Person"], '{"name":"Joe"}', '{"name":"Zoë"}'),
        (
            "extract",
            ["--schema", "person.py:Person", "--task=extract", "--examples", "examples.csv"],
            '"Joe"',
            '"Zoë"',
        ),
        ("labels", ["--schema", "labels.json"], '"Õîðîøèé òîâàð"', '"Хороший товар"'),
    ],
)
def test_version_2_keeps_its_constraint(
    job, stored, calls, monkeypatch, capsys, name, options, allowed, barred
):
    monkeypatch.chdir(folder := stored("version2_more", f"{name}.jsonl"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(loading, "own_modules", [])
    job.constraint, first = [*options, "--column", "text"], job.output.read_bytes()
    targets = []
    monkeypatch.setattr(
        forms, "Target", lambda *given: targets.append(Target(*given)) or targets[-1]
    )
    assert job.run() == 3  # its second row is empty
    assert job.output.read_bytes().startswith(first) and job.written() == 4
    constraint, budget = calls[0]
    if name == "extract":  # a pattern is checked after decoding
        constraint = targets[0].type_at(("name",))
    assert constraint.accepts(allowed) and not constraint.accepts(barred) and budget == 512
    if "person.py:Person" in options:
        source = folder / "person.py"
        source.write_text(source.read_text().replace("0.01", "0.025"))
        assert job.run() == 1 and "another constraint" in capsys.readouterr().err


def test_a_job_keeps_the_encoding_that_it_was_begun_in(job, tmp_path, monkeypatch):
    job.input = tmp_path / "rows.csv"
    job.input.write_bytes("prompt\nGood\nПривет, как дела\n".encode("cp1251"))
    assert job.run() == 0
    whole = job.output.read_bytes()
    job.output.write_bytes(whole.splitlines(keepends=True)[0])
    monkeypatch.setattr("chardet.detect", lambda *given, **more: {"encoding": "cp1252"})
    assert job.run() == 0
    assert job.output.read_bytes() == whole
