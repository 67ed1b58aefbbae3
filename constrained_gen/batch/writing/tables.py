"""CSV and Parquet, written from a finished journal."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow

from constrained_gen.batch.reading.parquet import Parquet
from constrained_gen.batch.writing.columns import Column, Layout, columns_of
from constrained_gen.batch.writing.journal import Journal
from constrained_gen.batch.writing.kinds import MIXED, Kind

_GROUP_BYTES = 2**22  # of the journal, which are in memory at once
_SCALARS = {"boolean": pyarrow.bool_(), "integer": pyarrow.int64(), "number": pyarrow.float64()}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?")


def write_parquet(path: Path, journal: Journal, layout: Layout) -> None:
    from pyarrow.parquet import ParquetWriter

    columns = columns_of(journal.lines(), layout)
    copied = [one.name for one in columns if one.is_input and layout.parquet]
    made = [one for one in columns if one.name not in copied]
    schema = pyarrow.schema((one.name, _arrow_type(one.kind)) for one in made)
    batches = _batches(journal, made, schema, lambda one, cell: _stored(cell, one.kind))
    if layout.parquet:
        for at, (name, field) in enumerate(zip(copied, layout.parquet.schema, strict=True), 1):
            schema = schema.insert(at, field.with_name(name))
        batches = _with_inputs(batches, layout.parquet, schema)
    with path.open("wb") as file, ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)


def _with_inputs(batches: Iterator[Any], source: Parquet, schema: Any) -> Iterator[Any]:
    """From the input itself, since the journal's JSON has lost their types."""
    more, left = source.batches(), pyarrow.Table.from_batches([], source.schema)
    for batch in batches:
        while len(left) < len(batch):
            left = pyarrow.concat_tables([left, pyarrow.Table.from_batches([next(more)])])
        row, *others = batch.columns
        yield pyarrow.table([row, *left.slice(0, len(batch)).columns, *others], schema=schema)
        left = left.slice(len(batch))


def write_csv(path: Path, journal: Journal, layout: Layout) -> None:
    """Arrow puts all text in quotes, so no program splits a cell at a semicolon."""
    from pyarrow.csv import CSVWriter

    def stored(column: Column, cell: Any) -> Any:
        if not isinstance(cell, str):
            return _stored(cell, column.kind)
        is_number = column.is_input and not layout.is_input_typed and _NEGATIVE.fullmatch(cell)
        return cell if is_number else _as_text(cell)

    columns = [
        one._replace(kind=MIXED) if isinstance(one.kind, list | dict) else one
        for one in columns_of(journal.lines(), layout)
    ]
    schema = pyarrow.schema((_as_text(one.name), _arrow_type(one.kind)) for one in columns)
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8)  # or Excel takes it for Windows-1252
        with CSVWriter(file, schema) as writer:
            for batch in _batches(journal, columns, schema, stored):
                writer.write_batch(batch)


WRITERS = {".csv": write_csv, ".parquet": write_parquet}


def _as_text(text: str) -> str:
    """Quotes alone do not keep a spreadsheet from running a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _batches(
    journal: Journal, columns: list[Column], schema: Any, stored: Callable[[Column, Any], Any]
) -> Iterator[Any]:
    with journal.path.open("rb") as file:
        while lines := list(map(json.loads, file.readlines(_GROUP_BYTES))):
            cells = [[stored(one, one.cell(line)) for line in lines] for one in columns]
            yield pyarrow.record_batch(cells, schema=schema)


def _arrow_type(kind: Kind) -> Any:
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict) and kind:  # Parquet has no struct without fields
        return pyarrow.struct([(key, _arrow_type(part)) for key, part in kind.items()])
    return _SCALARS.get(str(kind), pyarrow.string())


def _stored(value: Any, kind: Kind) -> Any:
    if value is None or isinstance(value, str):
        return value
    if kind in (MIXED, {}):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(kind, list):
        return [_stored(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {key: _stored(item, kind[key]) for key, item in value.items()}
    return float(value) if kind == "number" else value
