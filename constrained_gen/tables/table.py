"""The rows and prompts of a file of any format, checked from end to end before the job starts."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.tables import json_rows, records, source
from constrained_gen.tables.delimited import Delimited
from constrained_gen.tables.parquet import Parquet
from constrained_gen.tables.records import NoSuchColumn, Record, matching
from constrained_gen.tables.source import FORMATS, ReadOptions

_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    rb"\x1f\x8b": "compressed twice",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY|7z\xbc\xaf": "compressed, and not with gzip",
    rb"(?s).{257}ustar *\0": "a tar archive",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Not str.format, which follows attributes and indexes.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_EXAMPLE_COLUMNS = "Examples have the columns 'text' and 'value'."


class Row(NamedTuple):
    number: int
    cells: dict[str, Any]
    prompt: Any  # None if there is an error
    error: str | None
    line: int | None = None


class Prompter:
    """Takes one column, or fills in a template. Cells are inserted once and never read again."""

    def __init__(self, column: str | None = None, template: str | None = None):
        self.template = template
        self.wanted = ["prompt" if column is None else column]
        if template is not None:
            fields = (match[1] for match in _FIELD.finditer(template) if match[1] is not None)
            self.wanted = list(dict.fromkeys(fields))
        if not self.wanted or not all(map(records.folded, self.wanted)):
            raise ValueError(
                'Name a column, as in --column text or --template "Summarise: {text}". '
                "In a template, write {{ and }} for braces."
            )

    def prompt(self, cells: dict[str, Any]) -> Any:
        """Raises ValueError if the row has none."""
        values = {name: _cell(cells, name) for name in self.wanted}
        if all(_text(value).strip() == "" for value in values.values()):
            raise ValueError(f"The row has no text in {records.listed(self.wanted)}.")
        if self.template is not None:
            return _FIELD.sub(
                lambda match: match[0][0] if match[1] is None else _text(values[match[1]]),
                self.template,
            )
        (value,) = values.values()
        return value if isinstance(value, list | dict) else _text(value)


class Table:
    encoding: str | None = None
    is_typed = True  # whether the format tells numbers from text
    parquet: Parquet | None = None

    def __init__(self, path: Path, prompter: Prompter, options: ReadOptions):
        source.files_of(path)  # refuses a path that holds no input
        self.path = path
        self._prompter = prompter
        self._stamp = source.Stamp(path)
        self._records = self._reader(options)
        self.count = self._survey()

    def rows(self, start: int = 0, also: Container[int] = ()) -> Iterator[Row]:
        """Those from `start` on, and `also` these before it."""
        for number, (cells, error, line) in enumerate(self._records()):
            if number < start and number not in also:
                continue
            self._stamp.check()
            try:
                prompt = None if error else self._prompter.prompt(cells)
            except ValueError as problem:
                prompt, error = None, str(problem)
            yield Row(number, cells, prompt, error, line)
        self._stamp.check()

    def _reader(self, options: ReadOptions) -> Callable[[], Iterator[Record]]:
        wanted = self._prompter.wanted
        if self.path.is_dir():
            return self._parquet(options)
        with source.unpacked(self.path) as file:
            start = file.read(512)
        for magic, kind in _OTHER_FORMATS.items():
            if re.match(magic, start):
                raise ValueError(f"{self.path} is {kind}. Save it as {FORMATS}.")
        is_wrapped = self.path.suffix.lower() in (".gz", ".gzip")
        suffix = Path(self.path.stem if is_wrapped else self.path.name).suffix.lower()
        is_workbook = start.startswith(b"PK\x03\x04")
        is_parquet = suffix == ".parquet" or start.startswith(b"PAR1\x15")
        if source.is_gzip(self.path) and (is_workbook or is_parquet):
            raise ValueError(f"{self.path} can be read only when it is unpacked. Run gunzip on it.")
        if is_workbook:
            from constrained_gen.tables.workbook import Sheet  # openpyxl is slow to import

            refuse_options(options, "a workbook", "encoding")
            return Sheet(self.path, wanted, options).records
        if is_parquet:
            return self._parquet(options)
        text = source.TextFile(self.path, options)
        self.encoding = text.encoding
        with text.open() as characters:
            first = characters.read(2**16).lstrip("\ufeff").lstrip()
        is_named_json = suffix in _JSON_SUFFIXES
        is_array = re.match(r'\[\s*[{"\]]' if is_named_json else r'\[\s*\{\s*"', first)
        is_indented = re.match(r'\{ *\n\s*"', first)
        if not (is_named_json or is_array or is_indented or first.startswith('{"')):
            refuse_options(options, "CSV", "sheet")
            self.is_typed = False
            return Delimited(text, wanted, options).records
        refuse_options(options, "JSON", "sheet", "header_line")
        if is_array or is_indented:
            return partial(json_rows.of_array, text, wanted)
        return partial(json_rows.of_lines, text)

    def _parquet(self, options: ReadOptions) -> Callable[[], Iterator[Record]]:
        refuse_options(options, "Parquet", "encoding", "sheet", "header_line")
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
                found = matching(record.cells, name)
                if len(found) > 1:
                    raise records.named_twice(self.path, found)
                if found:
                    missing.remove(name)
        if sample is None:
            raise ValueError(f"{self.path} has no rows. Give a file with prompts.")
        if missing and sample.error and not sample.cells:
            raise ValueError(f"No row of {self.path} can be read. {sample.error}")
        if missing:
            raise NoSuchColumn(self.path, missing[0], sample.cells)
        return count


def _cell(cells: dict[str, Any], wanted: str) -> Any:
    found = matching(cells, wanted)
    if len(found) != 1:
        raise ValueError(f"The row has {'more than one' if found else 'no'} column {wanted!r}.")
    return cells[found[0]]


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def refuse_options(options: ReadOptions, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")


def read_examples(path: Path, are_texts: bool, options: ReadOptions) -> list[tuple[str, Any]]:
    """For `extract`. A value that is given as text is parsed as JSON, unless answers are texts."""
    try:
        rows = list(Table(path, Prompter("text"), options).rows())
    except NoSuchColumn:
        raise ValueError(f"{path} has no column 'text'. {_EXAMPLE_COLUMNS}") from None
    examples = []
    for row in rows:
        where, names = f"{path}, example {row.number}", matching(row.cells, "value")
        if row.error or not isinstance(row.prompt, str) or len(names) != 1:
            raise ValueError(f"{where}, cannot be used. {row.error or _EXAMPLE_COLUMNS}")
        value = row.cells[names[0]]
        try:
            is_json = isinstance(value, str) and not are_texts
            examples.append((row.prompt, json.loads(value) if is_json else value))
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}, has a value that is not JSON: {error.msg}.") from None
    return examples
