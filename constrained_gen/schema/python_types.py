"""A JSON schema for a Python type, such that pydantic accepts every value in it.

pydantic's own schema describes a type for readers and admits much that its validator refuses:
any string for a Decimal, any key for `dict[int, ...]`. This one narrows those.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema import python_patterns as patterns
from constrained_gen.schema.regular.ecmascript import from_python
from constrained_gen.schema.regular.patterns import with_flags

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_KEYS = "x-keys"  # a key type's schema, until the definitions that it may name are known
_URL = "x-url"
# Rust's regexes have them, and Python would read them as plain characters.
_SET_OPERATION = re.compile(r"(?<!\\)\[(\\.|[^\]\\])*?(&&|--|~~|\[)")


def schema_of(python_type: Any) -> Schema:
    try:
        schema = TypeAdapter(python_type).json_schema(schema_generator=_Narrowing)
    except (PydanticUserError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UnsupportedSchema(f"{python_type!r:.80} has no JSON schema: {cause}") from error
    for node in list(_subschemas(schema)):
        for name in ("default", "examples"):  # they may hold infinity, which JSON lacks
            node.pop(name, None)
        _translate_late_constraints(node)
        # pydantic drops undeclared keys, so the model would spend its budget on nothing.
        if node.get("type") == "object" and "properties" in node:
            node.setdefault("additionalProperties", False)
        if (pattern := patterns.for_format(node.get("format"))) is not None:
            del node["format"]
            node.update(_with_pattern(node, pattern))
        if _KEYS in node:
            node["propertyNames"] = _as_key(node.pop(_KEYS), schema.get("$defs", {}))
    return schema


class _Narrowing(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            found["pattern"] = from_python(with_flags(pattern))
        elif pattern:
            rust = schema.get("regex_engine", self._config.regex_engine) != "python-re"
            if rust and _SET_OPERATION.search(pattern):
                reason = f"{pattern!r} nests or combines classes; list the characters"
                raise _refusal("pattern", reason)
            found["pattern"] = from_python(pattern, rust)
        if schema.get("ascii_only"):
            found = _with_pattern(found, r"[\x00-\x7f]*")
        stripped = schema.get("strip_whitespace") or self._config.str_strip_whitespace
        if stripped and found.keys() & {"minLength", "pattern"}:
            return _with_pattern(found, r"(\S([\s\S]*\S)?)?")
        return found

    def chain_schema(self, schema: Any) -> Schema:
        """pydantic describes only the first step, and puts string rules in later ones."""
        found = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            inner = step.get("schema", step)
            if inner["type"] == "str" and (rules := self.str_schema(inner)).keys() - {"type"}:
                del rules["type"]
                found = {**found, "allOf": [*found.get("allOf", ()), rules]}
        return found

    def literal_schema(self, schema: Any) -> Schema:
        _refuse_odd_values(schema["expected"])
        return super().literal_schema(schema)

    def enum_schema(self, schema: Any) -> Schema:
        _refuse_odd_values(schema["members"])
        return super().enum_schema(schema)

    def is_subclass_schema(self, schema: Any) -> Schema:
        raise _refusal("type", "no JSON value is a class")

    def bytes_schema(self, schema: Any) -> Schema:
        found = super().bytes_schema(schema)
        del found["format"]
        encoding = getattr(self._config, "val_json_bytes", "utf8")
        if encoding != "utf8":
            low, high = found.pop("minLength", 0), found.pop("maxLength", None)
            return _with_pattern(found, patterns.encoded(encoding, low, high))
        # The limit counts bytes, and the schema's counts characters.
        return _with_pattern(found, r"[\x00-\x7f]*") if "maxLength" in found else found

    def decimal_schema(self, schema: Any) -> Schema:
        number = _number(schema)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        # A JSON number reaches pydantic as a float, which keeps 15 digits.
        number["x-spelling"] = patterns.decimal(min(digits or 15, 15), places, digits is not None)
        if "multipleOf" in number:
            return number
        text = {**number, "x-spelling": patterns.decimal(digits or 28, places, digits is not None)}
        return {"anyOf": [number, _spelt(number if number.keys() & _BOUNDS.values() else text)]}

    def fraction_schema(self, schema: Any) -> Schema:
        number = _number(schema) | {"x-spelling": patterns.decimal(15, None, False)}
        if number.keys() & _BOUNDS.values():
            return number
        return {"anyOf": [number, {"type": "string", "format": "fraction"}]}

    def complex_schema(self, schema: Any) -> Schema:
        return _string(patterns.COMPLEX)

    def date_schema(self, schema: Any) -> Schema:
        return _dated({"type": "string", "format": "date"}, schema, margin=0)

    def datetime_schema(self, schema: Any) -> Schema:
        # Two days cover any difference between time zones.
        return _dated(_zoned(schema, "date-time"), schema, margin=2)

    def time_schema(self, schema: Any) -> Schema:
        _refuse_bounds(schema, "time")
        return _zoned(schema, "time")

    def timedelta_schema(self, schema: Any) -> Schema:
        _refuse_bounds(schema, "timedelta")
        return _string(patterns.TIMEDELTA)

    def url_schema(self, schema: Any) -> Schema:
        found = _string(patterns.url(schema.get("allowed_schemes"))) | {_URL: True}
        if (longest := schema.get("max_length") or patterns.URL_LENGTH) < patterns.URL_LENGTH:
            found["maxLength"] = longest
        return found

    def multi_host_url_schema(self, schema: Any) -> Schema:
        return self.url_schema(schema)

    def uuid_schema(self, schema: Any) -> Schema:
        if schema.get("version") is None:
            return super().uuid_schema(schema)
        return _string(patterns.uuid(schema["version"]))

    def json_schema(self, schema: Any) -> Schema:
        raise UnsupportedSchema(
            "Cannot enforce pydantic's Json type. Use the type inside it.", "Json"
        )

    def set_schema(self, schema: Any) -> Schema:
        return _hashable(super().set_schema(schema), schema)

    def frozenset_schema(self, schema: Any) -> Schema:
        return _hashable(super().frozenset_schema(schema), schema)

    def dict_schema(self, schema: Any) -> Schema:
        values = self.generate_inner(schema["values_schema"]) if "values_schema" in schema else {}
        found = {"type": "object", "additionalProperties": values}
        if "keys_schema" in schema:
            found[_KEYS] = self.generate_inner(schema["keys_schema"])
        self.update_with_validations(found, schema, self.ValidationsMapping.object)
        return found

    def tagged_union_schema(self, schema: Any) -> Schema:
        found = super().tagged_union_schema(schema)
        # The tag picks the branch, so it is needed even if it has a default.
        tag = found.get("discriminator", {}).get("propertyName")
        return {"anyOf": found["oneOf"], "required": [tag] if tag else []}

    def model_field_schema(self, schema: Any) -> Schema:
        return super().model_field_schema(self._reachable(schema))

    def dataclass_field_schema(self, schema: Any) -> Schema:
        return super().dataclass_field_schema(self._reachable(schema))

    def typed_dict_field_schema(self, schema: Any) -> Schema:
        return super().typed_dict_field_schema(self._reachable(schema))

    def _reachable(self, field: Any) -> Any:
        """pydantic's schema falls back on the field's name, which its validator does not take."""
        alias, config = field.get("validation_alias"), self._config
        by_name = config.populate_by_name or getattr(config, "validate_by_name", None)
        paths = alias if isinstance(alias, list) and not by_name else ()
        if paths and not any(isinstance(path, list) and len(path) == 1 for path in paths):
            raise _refusal("AliasPath", f"{alias} is no plain key; use a nested model or an alias")
        return field


def _refusal(name: str, reason: str) -> UnsupportedSchema:
    return UnsupportedSchema(f"Cannot enforce this {name}: {reason}.", name)


def _refuse_odd_values(values: list[Any]) -> None:
    for value in values:
        plain = value.value if isinstance(value, Enum) else value
        if not isinstance(plain, str | int | float | list | dict | None):
            raise _refusal("Enum or Literal", f"pydantic does not read {value!r} from JSON")


def _translate_late_constraints(node: Schema) -> None:
    """On a union or behind a validator, pydantic leaves constraints under their Python names."""
    for key, name in {**_BOUNDS, "multiple_of": "multipleOf"}.items():
        if key in node:
            value = node.pop(key)
            if not isinstance(value, int | float):
                raise _refusal(repr(key), "put it on the plain type, before any validator")
            node.setdefault("allOf", []).append({name: value})
    for key in node.keys() & {"max_digits", "decimal_places"}:
        raise _refusal(repr(key), "put it on the plain type, before any validator")
    for end in ("min", "max"):
        if f"{end}Length" in node and node.get("type") != "string":
            node.setdefault(f"{end}Items", node[f"{end}Length"])
            node.setdefault(f"{end}Properties", node[f"{end}Length"])
    if node.pop(_URL, False) and "maxLength" in node:
        node["maxLength"] -= 1  # pydantic adds a slash to a bare host


def _string(pattern: str) -> Schema:
    return _with_pattern({"type": "string"}, pattern)


def _with_pattern(schema: Schema, pattern: str) -> Schema:
    whole = {"pattern": f"^(?:{pattern})$"}
    if "pattern" in schema:
        return {**schema, "allOf": [*schema.get("allOf", ()), whole]}
    return schema | whole


def _number(schema: Any) -> Schema:
    names = {**_BOUNDS, "multiple_of": "multipleOf"}
    limits = {
        name: float(schema[key]) for key, name in names.items() if schema.get(key) is not None
    }
    return {"type": "number", **limits}


def _spelt(number: Schema) -> Schema:
    return {"type": "string", "x-number": number}


def _zoned(schema: Any, name: str) -> Schema:
    zone = schema.get("tz_constraint")
    return (
        {"type": "string", "format": name}
        if zone == "aware"
        else _string(patterns.clock(name, zone))
    )


def _dated(found: Schema, schema: Any, margin: int) -> Schema:
    pattern = patterns.days(schema, margin)
    return found if pattern is None else _with_pattern(found, pattern + ".*")


def _refuse_bounds(schema: Any, name: str) -> None:
    for key in _BOUNDS:
        if schema.get(key) is not None:
            raise UnsupportedSchema(
                f"Cannot enforce {key!r} on a {name}. Check it in a validator instead.", key
            )


def _hashable(found: Schema, schema: Any) -> Schema:
    items = schema.get("items_schema", {})
    mutable = getattr(items.get("cls"), "__hash__", True) is None
    if mutable or items.get("type") in ("list", "dict", "set", "typed-dict"):
        raise _refusal("set", "its items cannot be hashed; use tuples or frozen models")
    scalars = {"type": ["string", "number", "boolean", "null"]}
    return found if found.get("items") else found | {"items": scalars}


def _as_key(schema: Schema, definitions: Schema) -> Schema:
    """The strings from which pydantic reads a key of this type."""
    if "$ref" in schema:
        target = definitions[schema["$ref"].rpartition("/")[2]]
        if target.get("type") in ("integer", "number") and "enum" in target:  # an Enum
            return {"enum": [json.dumps(value) for value in target["enum"]]}
        return _as_key(target, definitions)
    if "anyOf" in schema:
        return {"anyOf": [_as_key(branch, definitions) for branch in schema["anyOf"]]}
    if "enum" in schema or "const" in schema:
        return schema  # pydantic reads no key as a Literal of another type
    if schema.get("type") == "boolean":
        return {"enum": ["true", "false"]}
    if schema.get("type") in ("integer", "number"):
        if "multipleOf" in schema:
            raise _refusal("multiple_of", "it is on a dict's keys; check it in a validator instead")
        return _spelt(schema)
    pattern = patterns.for_format(schema.get("format"))
    return schema if pattern is None else _with_pattern(schema, pattern)


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for name in ("$defs", "properties", "patternProperties"):
            for child in schema.get(name, {}).values():
                yield from _subschemas(child)
        for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            for child in schema.get(name, ()):
                yield from _subschemas(child)
        for name in ("items", "additionalProperties"):
            yield from _subschemas(schema.get(name))
