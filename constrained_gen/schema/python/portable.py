"""A Python type's schema for a server: standard keywords, and nothing valid left out."""

from __future__ import annotations

import re
from typing import Any

from constrained_gen.automata.regular import formats
from constrained_gen.schema.python import patterns
from constrained_gen.schema.python.keys import Schema
from constrained_gen.schema.python.structure import (
    BOUNDS,
    Structure,
    bounded_number,
    generate,
    with_pattern,
)

_LOST = "x-lost"  # on a schema that lacks one of its type's limits
_NARROWER = ("multi-host-uri", "name-email", "base64", "base64url")
_CLOCK = r"\d\d:\d\d:\d\d(\.\d+)?"


def portable_schema_of(python_type: Any) -> tuple[Schema, bool]:
    """The schema, and whether it lacks a limit that JSON Schema has no keyword for."""
    losses = []

    def finish(node: Schema) -> None:
        losses.append(node.pop(_LOST, False))
        name = node.get("format")
        if isinstance(name, str) and name not in formats.KNOWN:
            # pydantic's own names mean nothing to a server.
            del node["format"]
            if is_uuid := re.fullmatch("uuid[1-8]", name):
                node["format"] = "uuid"
            losses.append(bool(is_uuid or patterns.for_format(name)) or name in _NARROWER)

    return generate(python_type, _Portable, finish), any(losses)


class _Portable(Structure):
    def decimal_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema)
        lost = {_LOST: bool(schema.keys() & {"max_digits", "decimal_places"})}
        if len(number) > 1:  # a string could not keep the bounds
            return number | lost
        return {"anyOf": [number, with_pattern({"type": "string"}, r"-?\d+(\.\d+)?")]} | lost

    def fraction_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema)
        text = with_pattern({"type": "string"}, r"-?\d+(\.\d+|/0*[1-9]\d*)?")
        return number if len(number) > 1 else {"anyOf": [number, text]}

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", _LOST: True}

    def date_schema(self, schema: Any) -> Schema:
        return _temporal("date", schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return _temporal("date-time", schema)

    def time_schema(self, schema: Any) -> Schema:
        return _temporal("time", schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return _temporal("duration", schema)

    def function_after_schema(self, schema: Any) -> Schema:
        found = super().function_after_schema(schema)
        return found | {_LOST: True} if patterns.for_byte_size(schema) else found


def _temporal(name: str, schema: Any) -> Schema:
    zone = schema.get("tz_constraint")
    lost = isinstance(zone, int) or any(schema.get(key) is not None for key in (*BOUNDS, "now_op"))
    found = {"type": "string", _LOST: lost}
    if zone == "naive":  # the format would require an offset
        return with_pattern(found, _CLOCK if name == "time" else rf"\d{{4}}-\d\d-\d\dT{_CLOCK}")
    return found | {"format": name}
