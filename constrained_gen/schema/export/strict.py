"""The rules of OpenAI's strict mode."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from constrained_gen.schema.export.bundle import NOTES, Schema, types

# From "Supported schemas" in OpenAI's guide to Structured Outputs.
_STRICT_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "$ref", "$defs", *NOTES),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
}
# Lookarounds, flags, and escapes that only some dialects have.
_UNPORTABLE = re.compile(r"(?<!\\)(\\\\)*(\(\?[^:]|\\[AZzapPUN]|\\u\{|\{,\d*\}|\[\^?\])")
# The API rejects quotes and line breaks in a schema's strings. Other escapes are treated alike.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')


def violations(root: Schema) -> Iterator[str]:
    """The rules of OpenAI's strict mode that a bundled schema breaks."""
    if root.get("type") != "object" or "anyOf" in root:
        yield "its top level is not one object. Put the value in a field of an object"
    definitions = root.get("$defs", {})
    parts = {"#": root} | {f"#/$defs/{name}": one for name, one in definitions.items()}
    nodes = [entry for pointer, part in parts.items() for entry in _walk(part, pointer)]
    for pointer, node, _ in nodes:
        yield from (f"{pointer} {fault}" for fault in _faults(node))

    keys = [key for _, node, _ in nodes for key in node.get("properties", ())]
    enums = [node["enum"] for _, node, _ in nodes if "enum" in node]
    values = [value for enum in enums for value in enum]
    constants = [node["const"] for _, node, _ in nodes if "const" in node]
    long_enums = [_length(enum) for enum in enums if len(enum) > 250]
    for count, most, what in (
        (len(keys), 5_000, "properties"),
        (len(values), 1_000, "enum values"),
        (
            _length([*keys, *definitions, *values, *constants]),
            120_000,
            "characters of names and values",
        ),
        (max(long_enums, default=0), 15_000, "characters in an enum of over 250 values"),
        (_depth("#", parts, {}), 10, "levels of nesting"),
    ):
        if count > most:
            yield f"it has {count:,} {what}, and the limit is {most:,}. Split the schema"


def _faults(node: Schema) -> Iterator[str]:
    for key in sorted(node.keys() - _STRICT_KEYWORDS):
        yield f"has {key!r}, which strict mode lacks. Check that on the reply instead"
    if not node.keys() & {"type", "anyOf", "$ref"}:
        yield "has no type. Give it one"
    if "object" in types(node):
        if node.get("additionalProperties") is not False or "properties" not in node:
            yield "is an open object. List its properties, and set additionalProperties to false"
        if odd := sorted(node.get("properties", {}).keys() ^ set(node.get("required", ()))):
            yield f"must require all its keys, also {odd[0]!r}. Drop the default, and allow null"
    elif odd := sorted(node.keys() & {"required", "properties", "additionalProperties"}):
        yield f"has {odd[-1]!r} outside an object. Move it into each branch"
    listed = [*node.get("enum", ()), node.get("const"), *node.get("properties", ())]
    for value in listed:
        if isinstance(value, list | dict):
            yield "lists an array or an object as a value. Describe it with a schema"
        elif isinstance(value, str) and _ESCAPED.search(value):
            yield f"has {value!r:.40}, with a quote, backslash or control character. Rename it"
    if "array" in types(node) and "items" not in node:
        yield "does not describe its items. Add `items`"
    if node.get("format", "date") not in _STRICT_FORMATS:
        yield f"has the format {node['format']!r}, which strict mode lacks. Use a pattern"
    if _UNPORTABLE.search(node.get("pattern", "")):
        yield "has a pattern with a lookaround, a flag or a rare escape. Use a plainer one"


def _walk(node: Any, pointer: str, level: int = 0) -> Iterator[tuple[str, Schema, int]]:
    """The subschemas that strict mode knows, and how many objects and arrays are open at each."""
    node = node if isinstance(node, dict) else {}
    level += bool({"object", "array"}.intersection(types(node)))
    yield pointer, node, level
    for name, child in node.get("properties", {}).items():
        yield from _walk(child, f"{pointer}/properties/{name}", level)
    for index, child in enumerate(node.get("anyOf", ())):
        yield from _walk(child, f"{pointer}/anyOf/{index}", level)
    if "items" in node:
        yield from _walk(node["items"], f"{pointer}/items", level)


def _depth(uri: str, parts: Schema, known: dict[str, int]) -> int:
    if uri not in known:
        known[uri] = 0  # recursion is allowed, and adds nothing
        known[uri] = max(
            level + (_depth(node["$ref"], parts, known) if "$ref" in node else 0)
            for _, node, level in _walk(parts[uri], uri)
        )
    return known[uri]


def _length(values: list[Any]) -> int:
    return sum(len(str(value)) for value in values)
