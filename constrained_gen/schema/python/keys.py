"""Which keys pydantic reads: for a class's fields, for the tag of a union, and in a dict."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from constrained_gen.errors import UnsupportedSchema

Schema = dict[str, Any]

# Left on a class's schema until all definitions are known: its fields' `[name, key]` pairs.
FIELD_KEYS = "x-field-keys"
NUMBER_ENUM = "x-number-enum"  # likewise, on listed values that a dict's key may spell as JSON
_SCALARS = ("string", "integer", "number", "boolean", "null")


class Lookup(NamedTuple):
    """Where pydantic looks for one field."""

    name: str
    key: str  # the one that we write: the first path that is a single key
    before: list[str]  # the first steps of the paths that it tries before that
    after: list[str]  # and of those that it tries if that is absent


def refusal(name: str, reason: str) -> UnsupportedSchema:
    return UnsupportedSchema(f"Cannot enforce this {name}: {reason}.", name)


def is_pure_member(value: Any) -> bool:
    """Whether it is a member of an Enum that is not also a `str` or an `int`."""
    return isinstance(value, Enum) and not isinstance(value, str | int)


def alias_paths(alias: Any) -> list[list[Any]]:
    """Core schemas give a key, a path, or a list of paths."""
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def lookup_of(name: str, field: Mapping[str, Any], config: Mapping[str, Any]) -> Lookup | None:
    """Where pydantic looks for a field; None if every path leads into a nested value."""
    alias = field.get("validation_alias")
    by_alias = alias is not None and config.get("validate_by_alias", True)
    tried = alias_paths(alias) if by_alias else []
    if not tried or config.get("validate_by_name"):
        tried.append([name])
    at = next((index for index, path in enumerate(tried) if len(path) == 1), None)
    heads = [path[0] for path in tried]
    return None if at is None else Lookup(name, heads[at], heads[:at], heads[at + 1 :])


def separate_fields(node: Schema, lookups: list[Lookup]) -> None:
    """See to it that no field is read from another field's value."""
    properties = node["properties"]
    for field in lookups:
        for key in properties.keys() & field.before:
            branches = properties[key].get("anyOf", [properties[key]])
            if not all(branch.get("type") in _SCALARS for branch in branches):
                reason = f"{field.name!r} is looked for inside the field {key!r}; drop that path"
                raise refusal("AliasPath", reason)
        falls_back = any(key != field.key and key in properties for key in field.after)
        if falls_back and field.key in properties and field.key not in node.get("required", ()):
            node.setdefault("required", []).append(field.key)


def require_tag(union: Schema, tried: list[str], definitions: Schema) -> None:
    """The tag picks the branch, so it is needed even if it has a default.

    `tried` has the field's name, and then its alias if it has one.
    """
    needs = []
    for branch in union["anyOf"]:
        classes = list(_classes(branch, definitions, frozenset()))
        fields = (pair for one in classes for pair in one[FIELD_KEYS])
        keys = {key for name, key in fields if name == tried[0]} or {tried[-1]}
        if len(keys) > 1:
            reason = f"a nested union reads {tried[0]!r} both by name and by alias; use one"
            raise refusal("discriminator", reason)
        (key,) = keys
        earlier = tried[: tried.index(key)] if key in tried else []
        # Another field's key may be the name that pydantic tries first.
        members = (member for one in classes for member in one["properties"].items())
        declared = {name for name, value in members if value is not False}
        taken = [one for one in earlier if one in declared]
        absent = {"properties": dict.fromkeys(taken, False)} if taken else {}
        needs.append({"required": [key], **absent})
    if all(need == needs[0] for need in needs):
        union.update(needs[0] if needs and "properties" not in needs[0] else {})
    if "required" not in union:
        pairs = zip(union["anyOf"], needs, strict=True)
        union["anyOf"] = [{"allOf": [branch, need]} for branch, need in pairs]


def _classes(node: Schema, definitions: Schema, seen: frozenset[str]) -> Iterator[Schema]:
    """The classes that a branch stands for, through references and nested unions."""
    if FIELD_KEYS in node:
        yield node
    if (name := node.get("$ref", "").rpartition("/")[2]) in definitions and name not in seen:
        yield from _classes(definitions[name], definitions, seen | {name})
    for branch in (*node.get("anyOf", ()), *node.get("allOf", ())):
        yield from _classes(branch, definitions, seen)


def as_key(schema: Schema, definitions: Schema) -> Schema:
    """The strings from which pydantic reads a dict's key of this type."""
    if schema.get("type") in ("integer", "number") and not schema.keys() & {"enum", "const"}:
        if any("multipleOf" in part for part in (schema, *schema.get("allOf", ()))):
            raise refusal("multiple_of", "it is on a dict's keys; check it in a validator instead")
        return {"type": "string", "x-number": schema}
    if NUMBER_ENUM in schema:
        values = schema.get("enum", [schema.get("const")])
        return {"enum": [one if isinstance(one, str) else json.dumps(one) for one in values]}
    if "$ref" in schema:
        target = definitions[schema["$ref"].rpartition("/")[2]]
        rules = {key: value for key, value in schema.items() if key != "$ref"}
        found = as_key(target, definitions)
        return {"allOf": [found, rules]} if rules and NUMBER_ENUM not in target else found
    if "anyOf" in schema:
        return {**schema, "anyOf": [as_key(branch, definitions) for branch in schema["anyOf"]]}
    if schema.get("type") == "boolean" and not schema.keys() & {"enum", "const"}:
        return {"enum": ["true", "false"]}
    return schema  # pydantic reads no key as a Literal or a pure Enum of another type
