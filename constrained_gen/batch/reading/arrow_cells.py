"""Arrow's values in Python, also those that Python's own types cannot hold."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import pyarrow

from constrained_gen.batch.reading.records import plain

# Such as the year 10000, a time zone that this machine lacks, or text that is not UTF-8.
_UNFIT = (ValueError, OverflowError, KeyError, pyarrow.ArrowException)
_SECONDS = re.compile(r"(:\d\d:\d\d)(\.\d{6})?")


def cells_of(column: pyarrow.Array, uses_pandas: bool) -> list[Any]:
    """Left to itself, pyarrow gives nanoseconds to pandas if that is installed, or else fails."""
    if uses_pandas or "[ns" not in str(column.type):
        with suppress(*_UNFIT):
            return list(column.to_pylist())
    return list(map(_value, column))


def _value(scalar: Any) -> Any:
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
    text: str = plain(pyarrow.scalar(micros, kind).as_py())
    if not nanos:
        return text
    return _SECONDS.sub(lambda found: f"{found[1]}{found[2] or '.000000'}{nanos:03}", text, count=1)
