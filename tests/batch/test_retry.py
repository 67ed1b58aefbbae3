import pytest

from constrained_gen.batch.writing.journal import Journal
from tests.batch.jobs import prompts, write_rows

TEXTS = prompts(6)


@pytest.fixture
def clean(job):
    """The output of a job without faults. The job is left with rows 1 and 4 failed."""
    write_rows(job.input, TEXTS)
    assert job.run() == 0
    expected = job.output.read_bytes()
    job.output.unlink()
    write_rows(job.input, ["" if row in (1, 4) else text for row, text in enumerate(TEXTS)])
    assert job.run() == 3
    return expected


def test_only_failed_rows_are_made_again(job, before_generate):
    def refuse(batch):
        if TEXTS[1] in batch or TEXTS[3] in batch:
            raise IndexError

    write_rows(job.input, TEXTS)
    before_generate(refuse)
    assert job.run() == 3
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[:5]))
    asked = []
    before_generate(asked.extend)
    assert job.run("--retry-failed") == 0
    assert asked == [TEXTS[1], TEXTS[3], TEXTS[5]]
    assert [line["input"]["prompt"] for line in job.lines()] == TEXTS


def test_failed_rows_may_be_mended_in_the_input(job, clean, capsys):
    def refused(words, texts, *more):
        before = job.output.read_bytes()
        write_rows(job.input, texts)
        assert job.run(*more) == 1
        assert words in capsys.readouterr().err and job.output.read_bytes() == before

    refused("another input", TEXTS)
    refused("Row 5 changed", [*TEXTS[:5], "other"], "--retry-failed")
    refused("as many rows", [*TEXTS, "more"], "--retry-failed")
    refused("another --template", TEXTS, "--retry-failed", "--template", "{prompt}?")
    assert job.run("--retry-failed") == 0
    assert job.output.read_bytes() == clean
    assert job.run() == 0


def test_a_retry_that_is_killed_keeps_what_it_made(job, clean, monkeypatch, before_generate):
    write_rows(job.input, TEXTS)
    merge = Journal.merge

    def die(journal):
        if (retried := job.output.with_name(".out.jsonl.retried")).exists():
            retried.write_bytes(retried.read_bytes()[:-9])
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "merge", die)
    assert job.run("--retry-failed") == 130
    monkeypatch.setattr(Journal, "merge", merge)
    asked = []
    before_generate(asked.extend)
    assert job.run("--retry-failed") == 0
    assert asked == [TEXTS[4]] and job.output.read_bytes() == clean
