import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import constrained_gen as cg
from constrained_gen.batch.writing import tables
from constrained_gen.batch.writing.journal import Journal, encoded
from constrained_gen.batch.writing.tables import Layout
from tests.batch.jobs import PATTERN, SCHEMA, prompts, read, write_rows


class Item(BaseModel):
    name: str
    parts: list["Item"] = []


class Place(BaseModel):
    city: str
    floor: int | None = None


class Order(BaseModel):
    id: int
    total: float
    paid: bool | None = None
    error: str | None = None
    to: Place | None = None
    items: list[Item] = []
    counts: dict[str, int] = {}


def cells_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write(suffix, lines, **layout):
        journal, path = Journal(folder / "rows.jsonl"), folder / f"out{suffix}"
        plain = {"input": {}, "value": None, "finish": "complete"}
        whole = (encoded({"row": row} | plain | line) for row, line in enumerate(lines))
        journal.path.write_bytes(b"".join(whole))
        journal.count()
        tables.WRITERS[suffix](path, journal, Layout(**layout))
        return path

    return write


def test_a_column_per_field_with_the_type_of_the_schema(written):
    value = {"id": 1, "total": 2, "to": {"city": "Oslo"}, "items": [{"name": "é"}]}
    lines = [{"input": {"ID": "007", "tags": ["a"]}, "value": value}]
    lines += [{"finish": "failed", "error": "No."}]
    path = written(".parquet", lines, schema=Order.model_json_schema())
    text, whole = pyarrow.string(), pyarrow.int64()
    item = pyarrow.struct({"name": text, "parts": pyarrow.list_(text)})
    assert [(one.name, one.type) for one in pyarrow.parquet.read_schema(path)] == [
        *[("row", whole), ("input.ID", text), ("tags", pyarrow.list_(text)), ("id", whole)],
        *[("total", pyarrow.float64()), ("paid", pyarrow.bool_()), ("value.error", text)],
        *[("to.city", text), ("to.floor", whole), ("items", pyarrow.list_(item))],
        *[("counts", text), ("finish", text), ("error", text)],
    ]
    assert cells_of(path)[0]["items"] == [{"name": "é", "parts": None}]
    first, second = cells_of(written(".csv", lines, schema=Order.model_json_schema()))
    assert (first["to.city"], json.loads(first["items"])) == ("Oslo", value["items"])
    assert [name for name, cell in second.items() if cell] == ["row", "finish", "error"]


def test_text_stays_text_in_a_spreadsheet(written):
    texts = ["=1+1", "+47 22", "-x", "@a", "\t1", " =A1", "-5"]
    lines = [{"input": {"=n": one}, "value": {"a": one, "b": -1.5, "c": one}} for one in texts]
    lines += [{"value": {"a": 'a;=1\n"b"', "c": -2}}]
    *found, last = cells_of(path := written(".csv", lines))
    for text, row in zip(texts, found, strict=True):
        assert (row["'=n"], row["a"], row["b"]) == (f"'{text}", f"'{text}", "-1.5")
    assert (last["a"], last["c"]) == ('a;=1\n"b"', "-2")
    assert path.read_bytes().startswith(b'\xef\xbb\xbf"row"')
    # In a CSV that was read, nothing says that -5 is text.
    found = cells_of(written(".csv", lines, is_input_typed=False))
    assert [row["'=n"] for row in found[:7]] == [*(f"'{text}" for text in texts[:6]), "-5"]
    assert cells_of(written(".parquet", lines))[0]["a"] == "=1+1"


def test_the_confidence_of_a_list_is_its_lowest(written):
    shares = {"/a~1b": 0.9, "/l/0": 0.7, "/l/1": 0.2, "/long": 0.1}
    fields = {pointer: {"confidence": share} for pointer, share in shares.items()}
    lines = [{"value": {"a/b": 1, "l": [1, 2], "long": 3}, "fields": fields}, {}]
    first, second = cells_of(written(".parquet", lines, has_confidence=True))
    assert [first["a/b.confidence"], first["l.confidence"]] == [0.9, 0.2]
    assert second["l.confidence"] is None


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("aé\0\n", max_size=2)
)
KEYS = st.sampled_from(["", "a", "A", "a.a", "row"])
VALUES = st.recursive(SCALARS, lambda one: st.lists(one) | st.dictionaries(KEYS, one), max_leaves=5)


def is_held(value, cell):
    if isinstance(cell, str) and not isinstance(value, str):
        return json.loads(cell) == value
    if isinstance(value, dict):
        return all(is_held(value.get(key), cell.get(key)) for key in value | cell)
    if isinstance(value, list):
        return len(value) == len(cell) and all(map(is_held, value, cell))
    return value == cell or float(value) == cell


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_values_fit_their_column(written, values):
    lines = [{"input": {"x": value}, "value": value} for value in values]
    found = cells_of(written(".parquet", lines))
    assert all(is_held(value, row["x"]) for value, row in zip(values, found, strict=True))
    assert [list(row) for row in cells_of(written(".csv", lines))] == list(map(list, found))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_job_writes_the_table_when_it_is_whole(job, tmp_path, name, monkeypatch):
    def die(path, *more):
        path.write_text("half")
        raise KeyboardInterrupt

    job.output, job.constraint = tmp_path / name, ["--schema", json.dumps(SCHEMA), "--confidence"]
    write_rows(job.input, ["a", "", "b"])
    with monkeypatch.context() as patch:
        patch.setitem(tables.WRITERS, job.output.suffix, die)
        assert job.run() == 130
    assert not job.output.exists()
    monkeypatch.setattr("constrained_gen.cli.loading.load_model", None)
    assert job.run() == 3
    first, second, _ = cells_of(job.output)
    line = read(tmp_path / f"{name}.rows.jsonl")[0]
    assert list(first) == ["row", "prompt", "n", "n.confidence", "finish", "error"]
    assert int(first["n"]) == line["value"]["n"] and second["finish"] == "failed"
    assert float(first["n.confidence"]) == line["fields"]["/n"]["confidence"]


def test_a_table_that_is_not_ours_is_left_alone(job, tmp_path, capsys):
    def refused(words, *more):
        before = job.output.read_bytes()
        assert job.run(*more) == 1
        assert words in capsys.readouterr().err and job.output.read_bytes() == before

    job.output = tmp_path / "out.csv"
    write_rows(job.input, ["a", ""])
    job.output.write_text("mine")
    refused("which job wrote it")
    job.output.unlink()
    assert job.run() == 3
    refused("another constraint", "--regex", "a")
    job.output.write_text("edited")
    refused("not as the job wrote it", "--retry-failed")
    job.output.unlink()
    write_rows(job.input, ["a", "b"])
    assert job.run("--retry-failed") == 0
    assert all(re.fullmatch(PATTERN, row["value"]) for row in cells_of(job.output))
    job.output.unlink()  # starts over, as with JSON Lines
    assert job.run("--regex", "a") == 0
    assert [row["value"] for row in cells_of(job.output)] == ["a", "a"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.JSON", "a.tsv", "a.csv.gz"])
def test_other_formats_are_refused(job, tmp_path, name, capsys):
    assert job.run("--output", tmp_path / name) == 1
    assert ".jsonl, .csv or .parquet" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [job.input]


def test_ranking(job, tmp_path, model, tokenizer):
    options, texts = ["yes", "no", "maybe"], prompts(3)
    job.output, job.constraint = tmp_path / "out.parquet", ["--choice", *options]
    write_rows(job.input, [*texts, "x" * 3000])
    assert job.run("--task", "rank") == 3
    *found, long = cells_of(job.output)
    for row, ranking in zip(found, cg.rank(model, tokenizer, texts, options), strict=True):
        assert (row["value"], row["confidence"]) == (ranking[0][0], pytest.approx(ranking[0][1]))
        shares = {one: row[f"probability.{one}"] for one in options}
        assert shares == pytest.approx(dict(ranking), abs=1e-5)
    assert "3,000 tokens" in long["error"]


@pytest.mark.extended
def test_kill_9(job, tmp_path):
    job.output, journal = tmp_path / "out.parquet", tmp_path / "out.parquet.rows.jsonl"
    write_rows(job.input, prompts(300))
    process = job.start("--batch-size", 1, "--temperature", 1)
    try:
        job.wait_for(process, lambda: journal.exists() and journal.stat().st_size)
    finally:
        process.kill()
        process.wait()
    assert not job.output.exists()
    assert job.run("--temperature", 1) == 0
    assert job.run("--temperature", 1, "--output", tmp_path / "whole.parquet") == 0
    assert cells_of(job.output) == cells_of(tmp_path / "whole.parquet")
