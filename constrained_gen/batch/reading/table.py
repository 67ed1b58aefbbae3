"""An input file of any format, checked from end to end before the job starts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.batch.reading import delimited, jsonl, parquet, prompts
from constrained_gen.batch.reading.records import Record
from constrained_gen.batch.reading.text import TextFile

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"\x28\xb5\x2f\xfd": "compressed",
    b"\xfd7zXZ": "compressed",
}


class Row(NamedTuple):
    number: int
    cells: dict[str, Any]
    prompt: Any  # None if there is an error
    error: str | None


class Table:
    def __init__(self, path: Path, prompter: prompts.Prompter, encoding: str | None = None):
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise OSError(f"{path} {cause}. Give a JSON Lines, CSV, TSV or Parquet file.")
        self.path = path
        self.encoding: str | None = None
        self._prompter = prompter
        self._opened_as = self._stamp()
        self._records = self._reader(encoding)
        self.count = self._survey()

    def rows(self, start: int = 0) -> Iterator[Row]:
        for number, (cells, error) in islice(enumerate(self._records()), start, None):
            self._refuse_changes()
            try:
                prompt = None if error else self._prompter.prompt(cells)
            except ValueError as problem:
                prompt, error = None, str(problem)
            yield Row(number, cells, prompt, error)
        self._refuse_changes()

    def _reader(self, encoding: str | None) -> Callable[[], Iterator[Record]]:
        with self.path.open("rb") as file:
            start = file.read(8)
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise ValueError(
                    f"{self.path} is {kind}. Save it as plain JSON Lines, CSV, TSV or Parquet."
                )
        suffix = self.path.suffix.lower()
        if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
            if encoding:
                raise ValueError("--encoding does not apply to Parquet. Leave it out.")
            return partial(parquet.records, self.path)
        text = TextFile(self.path, encoding)
        self.encoding = text.encoding
        first = next(filter(str.strip, text.lines()), "").lstrip()
        if suffix in (".jsonl", ".ndjson", ".json") or first.startswith('{"'):
            return partial(jsonl.records, text)
        return partial(delimited.records, text, self._prompter.wanted)

    def _survey(self) -> int:
        """Count the rows, and refuse a file in which none could have a prompt."""
        count, missing, sample = 0, list(self._prompter.wanted), None
        for record in self._records():
            count += 1
            if sample is None or (record.cells and not sample.cells):
                sample = record
            for name in tuple(missing):
                found = prompts.matching(record.cells, name)
                if len(found) > 1:
                    raise prompts.named_twice(self.path, found)
                if found:
                    missing.remove(name)
        if sample is None:
            raise ValueError(f"{self.path} has no rows. Give a file with prompts.")
        if missing and sample.error and not sample.cells:
            raise ValueError(f"No row of {self.path} can be read. {sample.error}")
        if missing:
            raise prompts.no_such_column(self.path, missing[0], sample.cells)
        return count

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _refuse_changes(self) -> None:
        if self._stamp() != self._opened_as:
            raise OSError(
                f"{self.path} changed while the job ran. Restore it and run the same command "
                "again, or choose another --output."
            )
