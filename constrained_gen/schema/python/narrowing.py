"""A JSON schema for a Python type, such that pydantic accepts every value in it.

pydantic's own schema describes a type for readers and admits much that its validator refuses:
any string for a Decimal, any key for `dict[int, ...]`. This one narrows those.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Hashable, Iterator
from enum import Enum
from typing import Any

from pydantic import TypeAdapter

from constrained_gen.automata.regular.addresses import URL_LENGTH
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.python import patterns
from constrained_gen.schema.python.keys import NUMBER_ENUM, Schema, is_pure_member, refusal
from constrained_gen.schema.python.structure import (
    BOUNDS,
    Structure,
    bounded_number,
    merged,
    string_of,
    with_pattern,
)

# Left on a schema until annotations have added their lengths.
URL_GROWTH, ENCODING, _DECODED = "x-url", "x-encoding", "x-decoded"
_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_EXACT = 2**53
_MOMENT = TypeAdapter(dt.datetime)
_ASCII = r"[\x00-\x7f]*"
_ON_DISK = "it depends on what is on the disk; use Path, or a Literal of the paths"
# pydantic's validators that no grammar can stand in for, by their qualified names.
_UNENFORCEABLE = {
    "PathType.validate_file": ("FilePath", _ON_DISK),
    "PathType.validate_directory": ("DirectoryPath", _ON_DISK),
    "PathType.validate_new": ("NewPath", _ON_DISK),
    "PathType.validate_socket": ("SocketPath", _ON_DISK),
    "import_string": ("ImportString", "it imports what the model names; use a Literal"),
    "PaymentCardNumber.validate": ("PaymentCardNumber", "it has a checksum; use a pattern"),
    "pattern_bytes_validator": ("Pattern[bytes]", "JSON has no bytes; use Pattern[str]"),
}
_UNHASHABLE = {"list", "dict", "set", "deque", "typed-dict", "counter", "ordered-dict", "any"}


def narrow_text(node: Schema) -> None:
    """Replace one of pydantic's own formats or encodings by a pattern."""
    name, encoding = node.get("format"), node.pop(ENCODING, None)
    decoded = node.pop(_DECODED, {})
    if name in ("base64", "base64url"):
        if encoding not in (None, "utf8"):
            raise refusal("Base64Bytes", "val_json_bytes would decode it twice; use bytes")
        for key, length in decoded.items():
            if node.get(key) == length:
                del node[key]
        low, high = decoded.get("minLength", 0), decoded.get("maxLength")
        pattern = patterns.base64(name, low, high, is_text=encoding is None)
    elif encoding in ("base64", "hex"):
        low, high = node.pop("minLength", 0), node.pop("maxLength", None)
        pattern = patterns.encoded(encoding, low, high)
    elif encoding and "maxLength" in node:  # the limit counts bytes, and the schema's characters
        pattern = _ASCII
    elif name in patterns.EMAILS:
        del node["format"]
        node.update(merged(node, {"x-string": {"kind": name}}))
        return
    elif (known := patterns.for_format(name)) is not None:
        pattern = known
    else:
        _narrow_url(node)
        return
    node.pop("format", None)
    node.update(with_pattern(node, pattern))


def _narrow_url(node: Schema) -> None:
    """Lengths are checked after pydantic has normalized the URL."""
    if (growth := node.pop(URL_GROWTH, None)) is not None:
        if "maxLength" in node:
            node["maxLength"] = max(0, node["maxLength"] - growth)
            if "x-string" in node:
                node.update(merged(node, {"anyOf": patterns.url_within(node["maxLength"])}))
        if node.get("minLength", 0) > 1:
            node.update(with_pattern(node, patterns.NORMAL_URL))


class Narrowing(Structure):
    def generate_inner(self, schema: Any) -> Schema:
        found = super().generate_inner(schema)
        function = _function(schema)
        ours = str(getattr(function, "__module__", "")).startswith("pydantic")
        known = _UNENFORCEABLE.get(getattr(function, "__qualname__", "")) if ours else None
        if known and not found.keys() & {"enum", "const"}:  # unless the user lists the values
            raise refusal(*known)
        return found

    def function_after_schema(self, schema: Any) -> Schema:
        if pattern := patterns.for_byte_size(schema):
            text = with_pattern(self.str_schema({"type": "str"}), pattern)
            return {"anyOf": [text, {"type": "integer", "minimum": 0}]}
        found = super().function_after_schema(schema)
        # A length that is checked after validation counts what a Base64 type has decoded.
        given = getattr(_function(schema), "keywords", {})
        ends = (end for end in ("min", "max") if f"{end}_length" in given)
        lengths = {f"{end}Length": given[f"{end}_length"] for end in ends}
        return found | {_DECODED: found.get(_DECODED, {}) | lengths} if lengths else found

    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        if schema.get("ascii_only"):
            found = with_pattern(found, _ASCII)
        stripped = schema.get("strip_whitespace") or self.config.get("str_strip_whitespace")
        if stripped and found.keys() & {"minLength", "pattern"}:
            return with_pattern(found, r"(\S([\s\S]*\S)?)?")
        return found

    def chain_schema(self, schema: Any) -> Schema:
        hashed = any(step.get("cls") is Hashable for step in schema["steps"])
        return dict(_SCALAR) if hashed else super().chain_schema(schema)

    def literal_schema(self, schema: Any) -> Schema:
        _refuse_odd_values(schema["expected"])
        found = super().literal_schema(schema)
        is_read = all(map(is_pure_member, schema["expected"]))
        return found | {NUMBER_ENUM: True} if is_read else found

    def enum_schema(self, schema: Any) -> Schema:
        _refuse_odd_values(schema["members"])
        return super().enum_schema(schema)

    def is_subclass_schema(self, schema: Any) -> Schema:
        raise refusal("type", "no JSON value is a class")

    def bytes_schema(self, schema: Any) -> Schema:
        found = {"type": "string", ENCODING: self.config.get("val_json_bytes", "utf8")}
        self.update_with_validations(found, schema, self.ValidationsMapping.bytes)
        return found

    def float_schema(self, schema: Any) -> Schema:
        """Past 2**53, pydantic rounds an integer before it checks it."""
        found = super().float_schema(schema)
        for name, inward in (("Minimum", math.inf), ("Maximum", -math.inf)):
            if abs(bound := found.get(f"exclusive{name}", 0)) >= _EXACT:
                found = merged(found, {name.lower(): math.nextafter(bound, inward)})
        if "multipleOf" in found:
            return merged(found, {"minimum": -_EXACT, "maximum": _EXACT})
        return found

    def decimal_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema)
        digits = schema.get("max_digits")
        # A JSON number with a point reaches pydantic as a float, which keeps 15 digits.
        number["x-spelling"] = self.decimal_spelling(schema, min(digits or 15, 15))
        if "multipleOf" in number:
            return number
        longer = {**number, "x-spelling": self.decimal_spelling(schema, digits or 28)}
        text = number if number.keys() & BOUNDS.values() else longer
        return {"anyOf": [number, {"type": "string", "x-number": text}]}

    def decimal_spelling(self, schema: Any, digits: int) -> str:
        most, places = schema.get("max_digits"), schema.get("decimal_places")
        ways = [patterns.decimal(digits, places, most is not None)]
        if "multiple_of" not in schema:  # for that, pydantic divides with only 28 digits
            if (whole := 28 if most is None else most - (places or 0)) > digits:
                ways.append(f"-?[1-9][0-9]{{0,{whole - 1}}}")
            if most is None and places is None:
                ways.append(r"-?[1-9](\.[0-9]{1,14})?[eE][+-]?[0-9]{1,2}")
        return "|".join(ways)

    def fraction_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema) | {"x-spelling": patterns.decimal(15, None, False)}
        if number.keys() & BOUNDS.values():
            return number
        return {"anyOf": [number, {"type": "string", "format": "fraction"}]}

    def complex_schema(self, schema: Any) -> Schema:
        return string_of(patterns.COMPLEX)

    def date_schema(self, schema: Any) -> Schema:
        return self.bounded({"type": "string", "format": "date"}, schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return self.bounded(_zoned(schema, "date-time"), schema)

    def bounded(self, found: Schema, schema: Any) -> Schema:
        """A date or a datetime, with its bounds."""
        given = {key: schema[key] for key in BOUNDS if schema.get(key) is not None}
        rule = {key: _MOMENT.validate_python(bound).isoformat() for key, bound in given.items()}
        rule |= {"now": schema["now_op"]} if schema.get("now_op") else {}
        return found | {"x-string": {"kind": schema["type"], **rule}} if rule else found

    def time_schema(self, schema: Any) -> Schema:
        _refuse_bounds(schema, "time")
        return _zoned(schema, "time")

    def timedelta_schema(self, schema: Any) -> Schema:
        _refuse_bounds(schema, "timedelta")
        return string_of(patterns.TIMEDELTA)

    def url_schema(self, schema: Any) -> Schema:
        # It may gain a slash, a zero in an IPv6 address, and its defaults.
        defaults = (f":{schema.get(f'default_{part}') or ''}" for part in ("host", "port", "path"))
        growth = 2 + sum(len(text) for text in defaults if text != ":")
        longest = schema.get("max_length")
        rule = {
            "kind": "url",
            "schemes": schema.get("allowed_schemes") or [],
            "host_required": bool(schema.get("host_required")) or schema["type"] != "url",
            "many_hosts": schema["type"] != "url",
            "strict": bool(schema.get("strict", self.config.get("strict"))),
            "limited": longest is not None,
        }
        found = {"type": "string", "x-string": rule, URL_GROWTH: growth}
        return found | {"maxLength": longest} if longest and longest < URL_LENGTH else found

    def multi_host_url_schema(self, schema: Any) -> Schema:
        return self.url_schema(schema)

    def uuid_schema(self, schema: Any) -> Schema:
        if schema.get("version") is None:
            return super().uuid_schema(schema)
        return string_of(patterns.uuid(schema["version"]))

    def json_schema(self, schema: Any) -> Schema:
        message = "Cannot enforce pydantic's Json type. Use the type inside it."
        raise UnsupportedSchema(message, "Json")

    def dict_schema(self, schema: Any) -> Schema:
        keys = schema.get("keys_schema", {})
        if keys.get("type") in ("model", "definition-ref") and not self._is_hashable(keys, set()):
            raise refusal("dict", "its keys cannot be hashed; use frozen models")
        return super().dict_schema(schema)

    def set_schema(self, schema: Any) -> Schema:
        found = super().set_schema(schema)
        if not found.get("items"):
            return found | {"items": dict(_SCALAR)}
        if not self._is_hashable(schema["items_schema"], set()):
            raise refusal("set", "its items cannot be hashed; use tuples or frozen models")
        return found

    frozenset_schema = set_schema

    def _is_hashable(self, schema: Any, seen: set[str]) -> bool:
        kind = schema["type"]
        if kind == "definition-ref":
            new = schema["schema_ref"] not in seen
            seen.add(schema["schema_ref"])
            return not new or self._is_hashable(self.core_definitions[schema["schema_ref"]], seen)
        if kind in ("model", "dataclass"):
            method = schema["cls"].__hash__
            # The methods that pydantic and dataclasses write hash the fields. Others we trust.
            origin = getattr(getattr(method, "__code__", None), "co_filename", "")
            written = origin == "<string>" or getattr(method, "__name__", "") == "hash_func"
            if not written:
                return method is not None
        if kind in ("frozenset", "function-after", "function-wrap", "function-plain"):
            return True  # what a validator returns is up to it
        return kind not in _UNHASHABLE and all(
            self._is_hashable(part, seen) for part in _parts(schema)
        )


def _parts(schema: Any) -> Iterator[Any]:
    """The core schemas inside one, as far as they make up its value."""
    yield from (schema[name] for name in ("schema", "lax_schema", "json_schema") if name in schema)
    for name in ("choices", "fields", "items_schema", "arguments_schema"):
        inner = schema.get(name, ())
        if isinstance(inner, dict):
            inner = [inner] if name.endswith("schema") else inner.values()
        for part in inner:
            part = part[0] if isinstance(part, tuple) else part  # a choice with a label
            if isinstance(part, dict):
                yield part if "type" in part else part["schema"]


def _function(schema: Any) -> Any:
    """The validator of a core schema that has one."""
    holder = schema.get("function")
    return holder.get("function") if isinstance(holder, dict) else None


def _refuse_odd_values(values: list[Any]) -> None:
    for value in values:
        written = value.value if isinstance(value, Enum) else value
        if not isinstance(written, str | int | float | list | dict | None):
            raise refusal("Enum or Literal", f"pydantic does not read {value!r} from JSON")


def _zoned(schema: Any, name: str) -> Schema:
    zone = schema.get("tz_constraint")
    if zone == "aware":
        return {"type": "string", "format": name}
    return string_of(patterns.clock(name, zone))


def _refuse_bounds(schema: Any, name: str) -> None:
    for key in BOUNDS:
        if schema.get(key) is not None:
            message = f"Cannot enforce {key!r} on a {name}. Check it in a validator instead."
            raise UnsupportedSchema(message, key)
