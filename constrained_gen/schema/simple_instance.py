"""A short instance of a schema so simple that it is sure to compile.

Most tools have one, and this is much quicker than working out its language.
"""

from __future__ import annotations

import json
from typing import Any

from constrained_gen.schema.specs import JsonSpec

_ANNOTATIONS = {"type", "title", "description", "default", "examples", "$comment"}
_KEYWORDS = {
    "object": _ANNOTATIONS | {"properties", "required", "additionalProperties"},
    "array": _ANNOTATIONS | {"items"},
    "string": _ANNOTATIONS | {"enum"},
}
_SCALARS = {"string": "", "integer": 0, "number": 0, "boolean": True, "null": None}
_DEEPEST = 12


class _NotSimple(Exception):
    pass


def plain_output(spec: JsonSpec) -> bytes | None:
    """None if the schema says more than types, required keys and lists of strings."""
    separators = (", ", ": ") if spec.whitespace == "single_line" else (",", ":")
    try:
        return json.dumps(_instance(json.loads(spec.schema), 0), separators=separators).encode()
    except _NotSimple:
        return None


def _instance(schema: Any, depth: int) -> Any:
    kind = schema.get("type") if isinstance(schema, dict) else None
    _require(isinstance(kind, str) and depth < _DEEPEST)
    _require(schema.keys() <= _KEYWORDS.get(str(kind), _ANNOTATIONS))
    if kind == "array":
        if "items" in schema:
            _instance(schema["items"], depth + 1)
        return []
    if kind == "object":
        declared, required = schema.get("properties", {}), schema.get("required", [])
        _require(isinstance(declared, dict) and _are_words(required) and _are_words(list(declared)))
        _require(declared.keys() >= set(required))
        _require(isinstance(schema.get("additionalProperties", True), bool))
        members = {key: _instance(value, depth + 1) for key, value in declared.items()}
        return {key: value for key, value in members.items() if key in required}
    if "enum" in schema:
        _require(_are_words(schema["enum"]) and bool(schema["enum"]))
        return min(schema["enum"], key=len)
    _require(kind in _SCALARS)
    return _SCALARS[str(kind)]


def _are_words(values: Any) -> bool:
    """Strings that JSON has one way to write."""
    return isinstance(values, list) and all(
        isinstance(value, str) and value.isascii() and value.isprintable() for value in values
    )


def _require(condition: bool) -> None:
    if not condition:
        raise _NotSimple
