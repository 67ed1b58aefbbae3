"""The type of a column: what the schema says, widened until it holds every value."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import count
from typing import Any
from urllib.parse import unquote

# None: only nulls so far. Else a scalar's name or MIXED, [kind] for an array, {key: kind} for an
# object.
Kind = Any
MIXED = "mixed"  # stored as text: a string as it is, and the rest as JSON

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
# Past these, a part is MIXED.
_DEPTH, _KEYS, _SUBSCHEMAS = 10, 1000, 20_000


def of_value(value: Any, depth: int = 0) -> Kind:
    if not isinstance(value, list | dict):
        is_huge = isinstance(value, int) and not -(2**63) <= value < 2**63
        return MIXED if is_huge else _SCALARS.get(type(value))
    if depth == _DEPTH or (isinstance(value, dict) and len(value) > _KEYS):
        return MIXED
    if isinstance(value, list):
        return [reduce(widened, (of_value(item, depth + 1) for item in value), None)]
    return {key: of_value(item, depth + 1) for key, item in value.items()}


def widened(kind: Kind, other: Kind) -> Kind:
    """May change `kind`, and keep parts of `other`."""
    if kind is None or other is None or kind == other:
        return other if kind is None else kind
    if isinstance(kind, dict) and isinstance(other, dict):
        kind.update({key: widened(kind.get(key), part) for key, part in other.items()})
        return MIXED if len(kind) > _KEYS else kind
    if isinstance(kind, list) and isinstance(other, list):
        return [widened(kind[0], other[0])]
    return "number" if [kind, other] in (["integer", "number"], ["number", "integer"]) else MIXED


def of_schema(root: Any) -> Kind:
    """So that jobs with one schema get the same columns, whichever fields their rows fill."""
    visits = count()

    def visit(schema: Any, references: tuple[str, ...]) -> Kind:
        if next(visits) > _SUBSCHEMAS:
            return MIXED
        return reduce(widened, parts(schema, references), None)

    def parts(schema: Any, references: tuple[str, ...]) -> Iterator[Kind]:
        if not isinstance(schema, dict):
            return
        if isinstance(reference := schema.get("$ref"), str):
            is_cycle = reference in references
            yield MIXED if is_cycle else visit(_at(root, reference), (*references, reference))
        if "const" in schema or "enum" in schema:
            yield from map(of_value, [schema["const"]] if "const" in schema else schema["enum"])
            return
        for keyword in ("allOf", "anyOf", "oneOf"):
            yield from (visit(branch, references) for branch in schema.get(keyword, ()))
        if properties := schema.get("properties"):
            yield {key: visit(part, references) for key, part in properties.items()}
        elif schema.get("additionalProperties") or schema.get("patternProperties"):
            yield MIXED  # a mapping, whose keys are data
        names = schema.get("type", [])
        for name in [names] if isinstance(names, str) else names:
            if name == "array":
                yield [visit(schema.get("items"), references)]
            elif name in _SCALARS.values():
                yield name

    return visit(root, ("#",))


def _at(root: Any, reference: str) -> Any:
    """For other references than pointers into this schema, the values decide."""
    for key in unquote(reference).split("/")[1:] if reference.startswith("#/") else [""]:
        key = key.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root
