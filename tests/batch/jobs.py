"""A small job, and ways to run it."""

import json
import subprocess
import sys
import time

from constrained_gen.cli.main import main

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["n"],
    "additionalProperties": False,
}
PATTERN = "[a-z]{3}"
WORDS = ["yes", "no", "maybe", "the", "year", "café", "name", "price", "items", "日本語", "note"]


def prompts(count):
    """Distinct, and of lengths in no order."""
    return [f"{i} " + " ".join(WORDS[: 1 + i * 7 % len(WORDS)]) for i in range(count)]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


class Job:
    def __init__(self, folder, model):
        self.model = model
        self.input = write_rows(folder / "rows.jsonl", prompts(20))
        self.output = folder / "out.jsonl"
        self.constraint = ["--regex", PATTERN]

    def arguments(self, *more):
        files = [self.input, "--output", self.output, "--model", self.model]
        return ["batch", *map(str, [*files, *self.constraint, *more])]

    def run(self, *more):
        return main(self.arguments(*more))

    def start(self, *more):
        command = [sys.executable, "-m", "constrained_gen", *self.arguments(*more)]
        with self.log.open("w") as log:
            return subprocess.Popen(command, stderr=log)

    @property
    def log(self):
        return self.output.with_suffix(".log")

    def lines(self):
        return read(self.output)

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for(self, process, condition):
        deadline = time.monotonic() + 600  # against a hang only
        while not (found := condition()):
            assert process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        return found
