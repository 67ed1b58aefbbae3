"""A schema as a model is shown it, and what it says of one value."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from constrained_gen.schema.algebra.document import NARROWABLE, subschemas
from constrained_gen.schema.export import NOTES, WITHOUT_OFFSET, Bundle, types
from constrained_gen.schema.python.keys import Schema
from constrained_gen.schema.specs import JsonSpec

_DATA = ("const", "enum", "required", "dependentRequired")
_LISTED: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_COMBINING = {"allOf", "oneOf", "not", "if", "contains", "dependencies", "dependentSchemas"}
_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_OTHER_KEYS |= {"minProperties", "dependentRequired", "propertyNames", "const", "enum"}
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs")


class Form(NamedTuple):
    """What the branches of a schema say of one value, taken together."""

    types: set[str]
    options: list[Any]  # of `enum` and `const`
    format: str | None
    has_pattern: bool

    @property
    def is_text(self) -> bool:
        """Whether it is a string that may say anything."""
        return "string" in self.types and not (self.options or self.format or self.has_pattern)


class SchemaView:
    """A schema for prompts. It may leave keywords out, since the mask still enforces them."""

    def __init__(self, spec: JsonSpec):
        self._root = Bundle(spec).schema

    @classmethod
    def of(cls, bundled: Schema) -> SchemaView:
        """For the schema of a `Bundle`, which may have been changed."""
        view = cls.__new__(cls)
        view._root = bundled
        return view

    def text(self, key: str | None = None) -> str:
        """The schema as JSON Schema, which models follow better than a list of fields.

        Its title and description go above it; inside, a model copies them to fields of those names.
        With a `key`, it is the schema of that field alone.
        """
        rest = dict(self._root)
        if isinstance(part := rest.get("properties", {}).get(key), dict):
            parts = [node for node in self.branches([part]) if "$ref" not in node]
            rest = dict(parts[0]) if len(parts) == 1 else part | {"$defs": rest.get("$defs", {})}
            rest = _brief(rest, key or "")
        heading = ": ".join(rest.pop(key) for key in NOTES if key in rest)
        return f"{heading}\n{json.dumps(_brief(rest), ensure_ascii=False)}".lstrip()

    @property
    def is_bare(self) -> bool:
        """Whether the value may be a scalar other than null."""
        form = self.form(())
        return bool(form.types - {"object", "array", "null"} if form.types else form.options)

    @property
    def choices(self) -> list[Any]:
        """Every value that it allows, if it lists them all. Some may fail its other keywords."""
        found, nodes = self.form(()).options, self.at(())
        for node in nodes:
            if not node.keys() & {"enum", "const", "allOf", "anyOf", "oneOf", "$ref"}:
                if not types(node) or {*types(node)} - _LISTED.keys():
                    return []
                found += [one for kind in types(node) for one in _LISTED[kind]]
        return found if not any(isinstance(one, list | dict) for one in found) else []

    @property
    def notes(self) -> str:
        """The descriptions of the whole value, and of its branches."""
        described = (node for node in self.at(()) if "description" in node)
        return "\n".join(
            f"{node['const']}: {node['description']}" if "const" in node else node["description"]
            for node in described
        )

    def form(self, keys: Iterable[str]) -> Form:
        nodes = self.at(keys)
        listed = ([node["const"]] if "const" in node else node.get("enum", ()) for node in nodes)
        return Form(
            {kind for node in nodes for kind in types(node)},
            list({json.dumps(option): option for some in listed for option in some}.values()),
            next(filter(None, map(format_of, nodes)), None),
            any("pattern" in node for node in nodes),
        )

    def members(self, keys: Iterable[str]) -> dict[str, bool]:
        """The declared keys of the object there, and whether each is required."""
        nodes = self.at(keys)
        required = {name for node in nodes for name in node.get("required", ())}
        return {name: name in required for node in nodes for name in node.get("properties", ())}

    def at(self, keys: Iterable[str]) -> list[Schema]:
        """The subschemas that may apply to the value there."""
        nodes = self.branches([self._root])
        for key in keys:
            nodes = self.branches([child for node in nodes for child in _children(node, key)])
        return nodes

    def branches(self, nodes: list[Any]) -> list[Schema]:
        """These and all that they combine or refer to, each once."""
        found: dict[int, Schema] = {}
        pending = nodes[::-1]
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in found:
                continue
            found[id(node)] = node
            parts = [one for key in ("allOf", "anyOf", "oneOf") for one in node.get(key, ())]
            pending += [node.get("else"), node.get("then"), *parts[::-1]]
            if uri := node.get("$ref"):
                name = uri.rpartition("/")[2]
                pending.append(self._root if uri == "#" else self._root["$defs"][name])
        return list(found.values())


def format_of(node: Schema) -> str | None:
    """Also for a time without an offset, which has a pattern in place of its format."""
    by_pattern = (name for name, one in WITHOUT_OFFSET.items() if one in node.get("pattern", ""))
    return node.get("format") or max(by_pattern, key=len, default=None)


def closed(spec: JsonSpec) -> JsonSpec:
    """Forbids undeclared keys in objects that declare some keys and say nothing of others.

    That only narrows a schema whose parts do not bear on each other. Any other stays as it is.
    """
    if spec.python_type is not None or spec.documents != "{}":
        return spec
    schema = json.loads(spec.schema)
    for node in subschemas(schema, (*NARROWABLE, "patternProperties")):
        declared, required = node.get("properties"), node.get("required", [])
        if node.keys() & _COMBINING:
            return spec
        if isinstance(declared, dict) and declared and isinstance(required, list):
            if node.keys() & {"anyOf", "$ref"}:
                return spec
            if {*map(str, required)} <= declared.keys() and not node.keys() & _OTHER_KEYS:
                node["additionalProperties"] = False
    return replace(spec, schema=json.dumps(schema))


def _children(node: Schema, key: str) -> list[Any]:
    if key in node.get("properties", ()):
        return [node["properties"][key]]
    found = [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
    if key.isdecimal():
        first = node.get("prefixItems", [])
        found.append(first[int(key)] if int(key) < len(first) else node.get("items"))
    return found


def _brief(node: Any, name: str = "") -> Any:
    """Drops what costs tokens and tells nothing, such as a title that repeats its key."""
    if isinstance(node, list):
        return list(map(_brief, node))
    if not isinstance(node, dict):
        return node
    found: Schema = {}
    for key, value in node.items():
        if key in _BY_NAME:
            found[key] = {inner: _brief(one, inner) for inner, one in value.items()}
        elif key != "title" or _letters(value) != _letters(name):
            found[key] = value if key in _DATA else _brief(value)
    if found.get("additionalProperties") is False:
        del found["additionalProperties"]
    return found


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
