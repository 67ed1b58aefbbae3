"""A `Literal` of a plain Enum's member. pydantic describes its value, and reads only the member."""

from __future__ import annotations

import json
from enum import Enum
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from constrained_gen.schema.python.keys import refusal

_DATA = ("metadata", "default", "serialization", "config", "expected", "members")
# Otherwise a class is validated by its own validator, whatever the schema says.
_CAN_REBUILD = "_use_prebuilt" in (SchemaValidator.__text_signature__ or "")


def is_plain_member(value: Any) -> bool:
    return isinstance(value, Enum) and not isinstance(value, str | int)


def validator_of(adapter: TypeAdapter[Any]) -> Any:
    """The adapter itself, or a validator that also reads such a member from its value."""
    found: list[Enum] = []
    classes: list[Any] = []

    def rewritten(node: Any, is_key: bool = False) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(rewritten(one, is_key) for one in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(kind := node.get("type"), str):  # fields, or a union's choices
            return {name: rewritten(one, is_key) for name, one in node.items()}
        before = len(found)
        copy = {
            name: one if name in _DATA else rewritten(one, is_key or name == "keys_schema")
            for name, one in node.items()
        }
        if kind == "tagged-union":
            tags = [tag for tag in copy["choices"] if is_plain_member(tag)]
            copy["choices"] = {tag.value: copy["choices"][tag] for tag in tags} | copy["choices"]
        elif kind == "literal" and any(map(is_plain_member, node["expected"])):
            found.extend(filter(is_plain_member, node["expected"]))
            read, ref = partial(_member, node["expected"], is_key), copy.pop("ref", None)
            return core_schema.no_info_before_validator_function(read, copy, ref=ref)
        elif kind in ("model", "dataclass") and len(found) > before:
            classes.append(node)
        return copy

    schema = rewritten(adapter.core_schema)
    if not found:
        return adapter
    remedy = f"make {type(found[0]).__name__} a subclass of str or int as well"
    for node in classes:
        if node.get("custom_init"):
            reason = (
                f"{node['cls'].__name__} has its own __init__, which takes no {found[0]} from JSON"
            )
            raise refusal("Literal", f"{reason}; {remedy}")
        if not _CAN_REBUILD and "__pydantic_validator__" in vars(node["cls"]):
            reason = f"this pydantic does not read {found[0]} from JSON inside a model"
            raise refusal("Literal", f"{reason}; upgrade it to 2.13, or {remedy}")
    options: dict[str, Any] = {"_use_prebuilt": False} if _CAN_REBUILD else {}
    return SchemaValidator(schema, **options)


def _member(expected: list[Any], is_key: bool, given: Any) -> Any:
    """A value that the `Literal` lists itself stays as it is."""
    for one in sorted(expected, key=is_plain_member):
        value = one.value if is_plain_member(one) else one
        is_same = value == given and isinstance(value, bool) == isinstance(given, bool)
        if is_same or (is_key and is_plain_member(one) and json.dumps(value) == given):
            return one
    return given
