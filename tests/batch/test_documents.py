"""Documents as the input of `batch` and `extract`."""

import csv
import json
import os

import pyarrow.parquet
import pytest

import constrained_gen as cg
from constrained_gen.batch import worker
from constrained_gen.cli.main import main
from constrained_gen.engine.result import Alternative, Field
from constrained_gen.tables import documents
from tests.batch.jobs import read
from tests.documents import paragraph, scan, write_docx, write_pdf

TEXTS = {
    "2.PDF": "two",
    "10.docx": "ten",
    "notes.txt": "a\nb",
    "scan.pdf": None,
    "sub/page.html": "page",
}


@pytest.fixture
def folder(job, tmp_path):
    job.input = folder = tmp_path / "in"
    for name in ("sub", ".git"):
        (folder / name).mkdir(parents=True)
    write_pdf(folder / "2.PDF", "two")
    write_pdf(folder / "scan.pdf", scan)
    write_docx(folder / "10.docx", paragraph("ten"))
    (folder / "sub/page.html").write_text("<p>page")
    for name in ("notes.txt", "~$10.docx", ".DS_Store", ".git/HEAD", "Thumbs.db"):
        (folder / name).write_text("a\nb")
    (folder / "sub/back").symlink_to(folder)
    return folder


def texts(lines):
    return [(line["input"]["file"], line["input"]["text"]) for line in lines]


def extract(job, *more):
    return main(["extract", "--model", *map(str, [job.model, *more])])


def test_a_folder_resumes_with_its_output_inside(job, folder, monkeypatch, capsys):
    job.output = folder / "out.jsonl"
    assert job.run("--task", "extract") == 3
    whole = job.lines()
    assert texts(whole) == list(TEXTS.items())
    assert [line["row"] for line in whole if line["finish"] == "failed"] == [3]
    assert "scan.pdf has no text layer" in whole[3]["error"]

    opened, real = [], documents.read_document
    monkeypatch.setattr(documents, "read_document", lambda one: opened.append(one) or real(one))
    job.output.write_bytes(job.output.read_bytes()[:-9])  # as a kill leaves it
    assert job.run("--task", "extract") == 3
    assert texts(job.lines()) == texts(whole) and opened == [folder / "sub/page.html"]

    write_pdf(folder / "scan.pdf", "mended", scan)
    assert job.run("--task", "extract") == 1 and "another input" in capsys.readouterr().err
    assert job.run("--task", "extract", "--retry-failed") == 0
    cells = job.lines()[3]["input"]
    assert cells["text"].startswith("mended") and cells["warning"].startswith("scan.pdf: page 2")
    assert "page 2 (no text layer) was not read" in capsys.readouterr().err


def test_extract_writes_tables_that_are_no_inputs_later(job, folder):
    for name in ("a.parquet", "a.parquet", "b.csv"):
        assert extract(job, *job.constraint, "--file", folder, "--output", folder / name) == 3
    table = pyarrow.parquet.read_table(folder / "a.parquet").to_pydict()
    assert dict(zip(table["file"], table["text"], strict=True)) == TEXTS
    rows = list(csv.DictReader((folder / "b.csv").read_text("utf-8-sig").splitlines()))
    assert [row["file"] for row in rows] == list(TEXTS)
    assert list(rows[0]) == ["row", "file", "warning", "value", "confidence", "finish", "error"]


def test_what_is_no_regular_file_fails_alone(job, folder):
    (folder / "a.pdf").symlink_to("gone")
    os.mkfifo(folder / "b.txt")
    assert job.run() == 3
    broken, pipe = job.lines()[2:4]
    assert "does not exist" in broken["error"] and "not a regular file" in pipe["error"]


def test_one_document_and_a_template(job, folder, before_generate):
    seen = []
    before_generate(seen.extend)
    job.input = folder / "2.PDF"
    assert job.run("--template", "{file}: {text}") == 0
    job.input = folder / "notes.txt"
    assert job.run("--documents", "--output", folder / "whole.jsonl") == 0
    job.input.write_text("prompt\na\nb")
    assert job.run("--output", folder / "lines.jsonl") == 0
    assert seen == ["2.PDF: two", "a\nb", "a", "b"]


@pytest.mark.parametrize(
    ("names", "more", "words"),
    [
        ([".hidden"], [], "has no files"),
        (["a.csv", "b.jsonl"], [], "only tables"),
        (["a.parquet", "b.pdf"], [], "both Parquet and documents"),
        (["a.pdf"], ["--encoding", "cp1251"], "--encoding does not apply"),
        (["a.pdf"], ["--template", "{body}"], "no column 'body'"),
    ],
)
def test_a_folder_that_is_refused(job, tmp_path, capsys, names, more, words):
    job.input = tmp_path / "in"
    job.input.mkdir()
    for name in names:
        (job.input / name).write_text("a")
    assert job.run(*more) == 1 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("extract 2.PDF", "pass it with --file"),
        ("extract gone.docx", "pass it with --file"),
        ("extract sub/", "pass it with --file"),
        ("extract --file sub", "a folder needs --output"),
        ("extract --file 2.PDF 10.docx", "either TEXT or --file"),
        ("extract hi --output o", "--output needs --file"),
        ("extract hi --retry-failed", "needs --output"),
        ("batch sub --output o --column text", "--column does not apply"),
        ("batch sub --output o --locale de", "--locale does not apply to --task generate"),
    ],
)
def test_wrong_usage(folder, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(folder)
    with pytest.raises(SystemExit, match="2"):
        main([*arguments.split(), "--regex", "a", "--model", "./none"])
    assert words in capsys.readouterr().err


OTHER = {"value": "b", "confidence": 0.25, "span": [2, 3]}
RESULT = cg.Result(
    value="a",
    text="a",
    token_ids=[],
    finish="complete",
    fields={"": Field(0.5, False, (0, 1), (Alternative("b", 0.25, (2, 3)),))},
)


def test_extract_prints_a_files_text_and_alternatives(job, folder, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(cg, "extract", lambda *given, **more: calls.append((given, more)) or RESULT)
    given = ["--confidence", "--locale", "de", "--choice", "a", "b", "c", "--file"]
    assert extract(job, *given, folder / "2.PDF") == 0
    line, ((positional, keywords),) = json.loads(capsys.readouterr().out), calls
    assert (line["source"], line["fields"][""]["alternatives"]) == ("two", [OTHER])
    assert (positional[2], keywords["locale"]) == ("two", "de")
    assert extract(job, *given, folder / "scan.pdf") == 1
    assert "no text layer" in capsys.readouterr().err


def test_alternatives_reach_every_format(job, folder, monkeypatch):
    def answers(self, prompts):
        plain = cg.Result(**vars(RESULT) | {"fields": {"": Field(1.0)}})
        yield {row: worker.Answer.of_result(plain if row else RESULT) for row in prompts}

    monkeypatch.setattr(worker.Worker, "answers", answers)
    for name in ("out.parquet", "out.csv"):
        assert job.run("--task", "extract", "--output", folder / name) == 3
    first, second, *_ = (line.get("fields") for line in read(folder / "out.csv.rows.jsonl"))
    assert first[""]["alternatives"] == [OTHER] and "alternatives" not in second[""]
    for first, second, *_ in (
        pyarrow.parquet.read_table(folder / "out.parquet").to_pylist(),
        csv.DictReader((folder / "out.csv").read_text("utf-8-sig").splitlines()),
    ):
        assert json.loads(first["alternatives"]) == {"": [OTHER]} and not second["alternatives"]


def test_the_locale_is_part_of_a_job(job, folder, monkeypatch, capsys):
    locales, real = [], worker.extraction_options

    def options(model, keywords):
        locales.append(keywords.pop("locale"))
        return real(model, keywords)

    monkeypatch.setattr(worker, "extraction_options", options)
    assert job.run("--task", "extract", "--locale", "de") == 3 and locales == ["de"]
    assert job.run("--task", "extract") == 1 and "another --locale" in capsys.readouterr().err
