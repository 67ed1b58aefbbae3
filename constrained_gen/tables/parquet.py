"""Parquet: a file, or a folder of parts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow

from constrained_gen.tables.records import Record, json_value, matching
from constrained_gen.tables.source import Changed, ReadOptions, Stamp, files_of

_BATCH_ROWS = 128
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_INT32 = re.compile(r"0|-?[1-9][0-9]{0,8}")

# Such as the year 10000, a time zone that this machine lacks, or text that is not UTF-8.
_UNFIT = (ValueError, OverflowError, KeyError, pyarrow.ArrowException)
_SECONDS = re.compile(r"(:\d\d:\d\d)(\.\d{6})?")


class Parquet:
    """Its columns are those of all parts, and then the keys of folders such as `year=2024`."""

    def __init__(self, path: Path, wanted: Sequence[str], options: ReadOptions):
        self._options = options
        self._parts = {one: _keys(one.relative_to(path)) for one in files_of(path)}
        self._stamps = {one: Stamp(one) for one in self._parts}
        overflows = map(_overflows_nanoseconds, self._parts)
        self._int96_unit = "us" if options.converts_timestamps and any(overflows) else "ns"
        fields = self._common_schema(path)
        keys = dict.fromkeys(key for part in self._parts.values() for key in part)
        more = [(key, self._key_type(key)) for key in keys if key not in fields.names]
        self.schema = pyarrow.schema([*(one.with_nullable(True) for one in fields), *more])
        self._used = [name for one in wanted for name in matching(self.schema.names, one)]

    def batches(self) -> Iterator[pyarrow.RecordBatch]:
        for path, keys in self._parts.items():
            with _opened(path, self._int96_unit) as file:
                for batch in _batches(file):
                    self._stamps[path].check()
                    columns = [_column(batch, keys, field) for field in self.schema]
                    yield pyarrow.record_batch(columns, schema=self.schema)

    def records(self) -> Iterator[Record]:
        for batch in self.batches():
            columns = [
                _cells(column, self._options.converts_timestamps) for column in batch.columns
            ]
            for row in zip(*columns, strict=True):
                cells = dict(zip(self.schema.names, row, strict=True))
                yield Record(json_value(cells), self._fault(cells))

    def _fault(self, cells: dict[str, Any]) -> str | None:
        for name in self._used if self._options.refuses_doubtful_rows else ():
            if isinstance(cell := cells[name], bytes) and json_value(cell).encode() != cell:
                return f"The cell {name!r} holds bytes that are not UTF-8. Store it as text."
        return None

    def _common_schema(self, folder: Path) -> pyarrow.Schema:
        common = pyarrow.schema([])
        for path in self._parts:
            with _opened(path, self._int96_unit) as file:
                own = file.schema_arrow
                if len(set(own.names)) < len(own.names):
                    raise ValueError("two columns have the same name")
            try:
                common = pyarrow.unify_schemas([common, own], promote_options="permissive")
            except pyarrow.ArrowException as error:
                raise ValueError(
                    f"{path} does not fit the other parts of {folder}: {error}. Give each column "
                    "one type."
                ) from None
        return common

    def _key_type(self, key: str) -> pyarrow.DataType:
        """As pyarrow infers it, except that "007" stays text."""
        texts = [keys[key] for keys in self._parts.values() if keys.get(key) is not None]
        is_number = texts and all(_INT32.fullmatch(str(text)) for text in texts)
        return pyarrow.int32() if is_number else pyarrow.string()


@contextmanager
def _opened(path: Path, int96_unit: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, a whole row group is read at once; it may be the whole file.
    options = {"buffer_size": 2**16, "pre_buffer": False}
    try:
        with ParquetFile(path, coerce_int96_timestamp_unit=int96_unit, **options) as file:
            yield file
    except Changed:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(
            f"Cannot read {path} as Parquet: {cause}. Write it again, or move it away."
        ) from None


def _batches(file: Any, columns: list[str] | None = None) -> Iterator[pyarrow.RecordBatch]:
    for group in range(file.num_row_groups):  # a batch of nested dictionaries cannot span two
        yield from file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


def _column(batch: pyarrow.RecordBatch, keys: dict[str, str | None], field: Any) -> pyarrow.Array:
    if field.name in batch.schema.names:
        column = batch.column(field.name)
    elif keys.get(field.name) is not None:
        column = pyarrow.repeat(keys[field.name], len(batch))
    else:
        column = pyarrow.nulls(len(batch), field.type)
    return column if column.type == field.type else column.cast(field.type)


def _keys(part: Path) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in part.parent.parts if "=" in name)
    return {unquote(key): None if text == _NULL_KEY else unquote(text) for key, text in pairs}


def _overflows_nanoseconds(path: Path) -> bool:
    """Spark's timestamps are INT96, where pyarrow would read the year 9999 as 1816."""
    with _opened(path, "ns") as fine, _opened(path, "us") as coarse:
        pairs = zip(fine.schema_arrow, coarse.schema_arrow, strict=True)
        types = {one.name: one.type for one, other in pairs if one.type != other.type}
        with suppress(pyarrow.ArrowInvalid):
            for batch in _batches(coarse, list(types)) if types else ():
                for name, kind in types.items():
                    batch.column(name).cast(kind)
            return False
    return True


def _cells(column: pyarrow.Array, converts_timestamps: bool) -> list[Any]:
    """Left to itself, pyarrow gives nanoseconds to pandas if that is installed, or else fails."""
    if not converts_timestamps or "[ns" not in str(column.type):
        with suppress(*_UNFIT):
            return list(column.to_pylist())
    return list(map(_value, column))


def _value(scalar: Any) -> Any:
    """Also of a scalar that Python's own types cannot hold."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.ExtensionScalar | pyarrow.DictionaryScalar):
        return _value(scalar.value)
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(part) for name, part in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return [[_value(pair[0]), _value(pair[1])] for pair in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_value, scalar.values))
    with suppress(*_UNFIT):
        is_fine = getattr(scalar.type, "unit", None) == "ns"
        return _with_nanoseconds(scalar) if is_fine else scalar.as_py()
    if isinstance(scalar, pyarrow.BinaryScalar):
        return scalar.as_buffer().to_pybytes()
    if zone := getattr(scalar.type, "tz", None):
        scalar = pyarrow.scalar(scalar.value, pyarrow.timestamp(scalar.type.unit))
    return scalar.cast(pyarrow.string()).as_py() + "Z" * bool(zone)


def _with_nanoseconds(scalar: Any) -> str:
    micros, nanos = divmod(scalar.value, 1000)
    if pyarrow.types.is_timestamp(scalar.type):
        kind = pyarrow.timestamp("us", scalar.type.tz)
    else:
        kind = (pyarrow.time64 if pyarrow.types.is_time(scalar.type) else pyarrow.duration)("us")
    text: str = json_value(pyarrow.scalar(micros, kind).as_py())
    if not nanos:
        return text
    return _SECONDS.sub(lambda found: f"{found[1]}{found[2] or '.000000'}{nanos:03}", text, count=1)
