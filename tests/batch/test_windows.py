"""A job in a process in which Windows is simulated."""

import subprocess
import sys

import pytest

from tests.batch.jobs import prompts, read, write_rows
from tests.server import windows


@pytest.mark.extended
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_retry_replaces_the_journal_and_the_table(job, suffix):
    job.output, texts = job.output.with_suffix(suffix), prompts(6)
    write_rows(job.input, ["", *texts[1:]])
    assert job.run() == 3
    before = job.output.read_bytes()
    write_rows(job.input, texts)
    command = [sys.executable, "-m", "constrained_gen", *job.arguments("--retry-failed")]
    done = subprocess.run(command, env=windows.ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = read(job.output.with_name(f"{job.output.name}.rows.jsonl"))
    assert [line["input"]["prompt"] for line in lines] == texts
    assert job.output.read_bytes() != before
