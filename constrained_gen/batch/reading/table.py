"""An input file of any format, checked from end to end before the job starts."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.batch.reading import json_array, jsonl, prompts, workbook
from constrained_gen.batch.reading.delimited import Delimited
from constrained_gen.batch.reading.parquet import Parquet
from constrained_gen.batch.reading.records import Record
from constrained_gen.batch.reading.source import FORMATS, ReadOptions, Source, Stamp, files_of
from constrained_gen.batch.reading.text import TextFile

_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    rb"\x1f\x8b": "compressed twice",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY|7z\xbc\xaf": "compressed, and not with gzip",
    rb"(?s).{257}ustar *\0": "a tar archive",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Row(NamedTuple):
    number: int
    cells: dict[str, Any]
    prompt: Any  # None if there is an error
    error: str | None


class Table:
    def __init__(self, path: Path, prompter: prompts.Prompter, **options: Any):
        """`options` are the fields of `ReadOptions`."""
        files_of(path)
        self.path = path
        self.encoding: str | None = None
        self.is_typed = True  # whether the format tells numbers from text
        self.parquet: Parquet | None = None
        self._prompter = prompter
        self._stamp = Stamp(path)
        self._records = self._reader(ReadOptions(**options))
        self.count = self._survey()

    def rows(self, start: int = 0, also: Container[int] = ()) -> Iterator[Row]:
        """Those from `start` on, and `also` these before it."""
        for number, (cells, error) in enumerate(self._records()):
            if number < start and number not in also:
                continue
            self._stamp.check()
            try:
                prompt = None if error else self._prompter.prompt(cells)
            except ValueError as problem:
                prompt, error = None, str(problem)
            yield Row(number, cells, prompt, error)
        self._stamp.check()

    def _reader(self, options: ReadOptions) -> Callable[[], Iterator[Record]]:
        wanted = self._prompter.wanted
        if self.path.is_dir():
            return self._parquet(options)
        source = Source(self.path)
        with source.open() as file:
            start = file.read(512)
        for magic, kind in _OTHER_FORMATS.items():
            if re.match(magic, start):
                raise ValueError(f"{self.path} is {kind}. Save it as {FORMATS}.")
        is_workbook = start.startswith(b"PK\x03\x04")
        is_parquet = source.suffix == ".parquet" or start.startswith(b"PAR1\x15")
        if source.is_gzip and (is_workbook or is_parquet):
            raise ValueError(f"{self.path} can be read only when it is unpacked. Run gunzip on it.")
        if is_workbook:
            _refuse(options, "a workbook", "encoding")
            return workbook.Sheet(self.path, wanted, options).records
        if is_parquet:
            return self._parquet(options)
        text = TextFile(source, options)
        self.encoding = text.encoding
        with text.open() as characters:
            first = characters.read(2**16).lstrip("\ufeff").lstrip()
        is_named_json = source.suffix in _JSON_SUFFIXES
        is_array = re.match(r'\[\s*[{"\]]' if is_named_json else r'\[\s*\{\s*"', first)
        is_indented = re.match(r'\{ *\n\s*"', first)
        if not (is_named_json or is_array or is_indented or first.startswith('{"')):
            _refuse(options, "CSV", "sheet")
            self.is_typed = False
            return Delimited(text, wanted, options).records
        _refuse(options, "JSON", "sheet", "header_line")
        if is_array or is_indented:
            return partial(json_array.records, text, wanted)
        return partial(jsonl.records, text)

    def _parquet(self, options: ReadOptions) -> Callable[[], Iterator[Record]]:
        _refuse(options, "Parquet", "encoding", "sheet", "header_line")
        self.parquet = Parquet(self.path, self._prompter.wanted, options)
        return self.parquet.records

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
            raise prompts.NoSuchColumn(self.path, missing[0], sample.cells)
        return count


def _refuse(options: ReadOptions, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")
