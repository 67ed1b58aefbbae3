"""pydantic's JSON schema, with the keys and the bounds that its validator really has.

Both the schema that we enforce and the one that we export start from this.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from constrained_gen.automata.regular.dialects import from_python
from constrained_gen.automata.regular.patterns import with_flags
from constrained_gen.errors import UnsupportedSchema, first_line
from constrained_gen.schema.python import keys
from constrained_gen.schema.python.keys import FIELD_KEYS, NUMBER_ENUM, Schema, refusal

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NUMERIC = {**BOUNDS, "multiple_of": "multipleOf"}
# Left on a schema until the definitions that it may name are known.
_KEY_TYPE, _TAG, _RESERVED = "x-keys", "x-tag", "x-reserved"
_CLASSES = ("model", "dataclass", "typed-dict")
# Rust's regexes have them, and Python would read them as literal characters.
_SET_OPERATION = re.compile(r"(?<!\\)\[(\\.|[^\]\\])*?(&&|--|~~|\[)")


def generate(
    python_type: Any, generator: type[Structure], finish: Callable[[Schema], None]
) -> Schema:
    """`finish` edits each subschema, once pydantic has added all that annotations say."""
    try:
        schema = TypeAdapter(python_type).json_schema(schema_generator=generator)
    except (PydanticUserError, TypeError) as error:
        cause = first_line(error)
        raise UnsupportedSchema(f"{python_type!r:.80} has no JSON schema: {cause}") from error
    nodes, definitions = list(_subschemas(schema)), schema.get("$defs", {})
    for node in nodes:
        for name in ("default", "examples"):  # they may hold infinity, which JSON lacks
            node.pop(name, None)
        _translate_late_constraints(node)
        _close(node)
        finish(node)
    for node in nodes:
        if _TAG in node:
            keys.require_tag(node, node.pop(_TAG), definitions)
    for node in nodes:
        node.pop(FIELD_KEYS, None)
        if _KEY_TYPE in node:
            names = keys.as_key(node.pop(_KEY_TYPE), definitions)
            declared = list(node.get("properties", ()))
            node["propertyNames"] = {"anyOf": [{"enum": declared}, names]} if declared else names
    for node in nodes:
        node.pop(NUMBER_ENUM, None)
    return schema


class Structure(GenerateJsonSchema):
    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        # The validator's, which a dataclass or a TypedDict may have inherited from a model.
        self.config: Mapping[str, Any] = {}
        self.core_definitions: dict[str, Any] = {}

    def generate_inner(self, schema: Any) -> Schema:
        outer = self.config
        if schema["type"] == "definitions":
            self.core_definitions |= {one["ref"]: one for one in schema["definitions"]}
            root = self.core_definitions.get(schema["schema"].get("schema_ref"), schema["schema"])
            self.config = root.get("config", outer)
        elif schema["type"] in _CLASSES:
            self.config = schema.get("config", {})
        try:
            return super().generate_inner(schema)
        finally:
            self.config = outer

    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        for end in ("min", "max"):
            length = schema.get(f"{end}_length", self.config.get(f"str_{end}_length"))
            found |= {} if length is None else {f"{end}Length": length}
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            found |= self.pattern_rule(from_python(with_flags(pattern)), "python")
        elif pattern:
            rust = schema.get("regex_engine", self.config.get("regex_engine")) != "python-re"
            if rust and _SET_OPERATION.search(pattern):
                reason = f"{pattern!r} nests or combines classes; list the characters"
                raise refusal("pattern", reason)
            found |= self.pattern_rule(from_python(pattern, rust), "rust" if rust else "python")
        return found

    def pattern_rule(self, pattern: str, dialect: str) -> Schema:
        """The keywords for a pattern in ECMAScript's syntax, whose classes are the dialect's."""
        return {"pattern": pattern, "x-dialect": dialect}

    def chain_schema(self, schema: Any) -> Schema:
        """pydantic describes only the first step, and puts string rules in later ones."""
        found = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            inner = step.get("schema", step)
            if inner["type"] == "str" and (rules := self.str_schema(inner)).keys() - {"type"}:
                found = merged(found, rules)
        return _keeping_limits(found, schema)

    def function_after_schema(self, schema: Any) -> Schema:
        return _keeping_limits(super().function_after_schema(schema), schema)

    def enum_schema(self, schema: Any) -> Schema:
        found = super().enum_schema(schema)
        return found | {NUMBER_ENUM: True} if schema.get("sub_type") in ("int", "float") else found

    def dict_schema(self, schema: Any) -> Schema:
        values = self.generate_inner(schema["values_schema"]) if "values_schema" in schema else {}
        found = {"type": "object", "additionalProperties": values}
        if "keys_schema" in schema:
            found[_KEY_TYPE] = self.generate_inner(schema["keys_schema"])
        self.update_with_validations(found, schema, self.ValidationsMapping.object)
        return found

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema

    def tagged_union_schema(self, schema: Any) -> Schema:
        # Given aliases, pydantic looks for the tag's key, and warns if the union is recursive.
        found = {"anyOf": super().tagged_union_schema(schema | {"discriminator": ""})["oneOf"]}
        if callable(tag := schema["discriminator"]):
            return found
        tried = [path[0] for path in keys.alias_paths(tag) if len(path) == 1]
        if not tried:
            raise refusal("discriminator", f"{tag} is no plain key")
        return found | {_TAG: tried}

    def model_fields_schema(self, schema: Any) -> Schema:
        describe = super().model_fields_schema
        found = self._fields(schema["fields"], lambda by_key: describe(schema | {"fields": by_key}))
        if "extras_keys_schema" in schema:
            found[_KEY_TYPE] = self.generate_inner(schema["extras_keys_schema"])
        return found

    def typed_dict_schema(self, schema: Any) -> Schema:
        describe, total = super().typed_dict_schema, schema.get("total", True)
        fields = {name: {"required": total} | one for name, one in schema["fields"].items()}
        return self._fields(fields, lambda by_key: describe(schema | {"fields": by_key}))

    def dataclass_args_schema(self, schema: Any) -> Schema:
        parent = super().dataclass_args_schema

        def describe(by_key: Schema) -> Schema:
            return parent(schema | {"fields": [one | {"name": key} for key, one in by_key.items()]})

        fields = {one["name"]: one for one in schema["fields"] if one.get("init") is not False}
        return self._fields(fields, describe)

    def _fields(self, fields: Schema, describe: Callable[[Any], Schema]) -> Schema:
        """pydantic describes the fields under the keys that we choose, without their aliases."""
        lookups = {name: keys.lookup_of(name, field, self.config) for name, field in fields.items()}
        names: dict[str, str] = {}  # field names, by a key that is padded if two fields share it
        for name, lookup in lookups.items():
            padded = lookup.key if lookup else name
            while padded in names:
                padded += "\0"
            names[padded] = name
        bare = {padded: dict(fields[name]) for padded, name in names.items()}
        for field in bare.values():
            field.pop("validation_alias", None)
        found = describe(bare)
        described, needed = found.get("properties", {}), set(found.get("required", ()))
        properties: Schema = {}
        required: list[str] = []
        for padded, name in names.items():
            field, lookup = fields[name], lookups[name]
            if padded not in described:
                if field.get("required", True) and field["schema"]["type"] != "default":
                    raise refusal("SkipJsonSchema", f"{name!r} is required; give it a default")
            elif lookup is None:
                alias = field["validation_alias"]
                reason = f"{alias} is no plain key; use a nested model or an alias"
                raise refusal("AliasPath", reason)
            else:
                key, value = lookup.key, described.pop(padded)
                is_shared = key in properties
                properties[key] = {"allOf": [properties[key], value]} if is_shared else value
                required += [key] * (padded in needed)
                needed.discard(padded)
        found["properties"] = properties | described  # `json_schema_extra` may have added some
        found["required"] = list(dict.fromkeys([*required, *sorted(needed)]))
        read = [lookup for lookup in lookups.values() if lookup]
        keys.separate_fields(found, read)
        if not found["required"]:
            del found["required"]
        aliases = (field.get("validation_alias") or name for name, field in fields.items())
        heads = (path[0] for alias in aliases for path in keys.alias_paths(alias))
        # A field's own name too: as an undeclared key, it would replace the field's value.
        found[_RESERVED] = [*fields, *heads]
        found[FIELD_KEYS] = [[lookup.name, lookup.key] for lookup in read]
        return found


def merged(schema: Schema, rules: Schema) -> Schema:
    """A schema in which both hold. If a keyword of theirs clashes, `rules` go under `allOf`."""
    if all(schema.get(key, value) == value for key, value in rules.items()):
        return schema | rules
    return schema | {"allOf": [*schema.get("allOf", ()), rules]}


def with_pattern(schema: Schema, pattern: str) -> Schema:
    return merged(schema, {"pattern": f"^(?:{pattern})$"})


def string_of(pattern: str) -> Schema:
    return with_pattern({"type": "string"}, pattern)


def bounded_number(schema: Any) -> Schema:
    """The schema of a Decimal or a Fraction. A bound that is no float is rounded inward."""
    found: Schema = {"type": "number"}
    for key, name in _NUMERIC.items():
        if (bound := schema.get(key)) is not None:
            found[name] = float(bound)
            if key in BOUNDS and isinstance(bound, Decimal | Fraction) and math.isfinite(bound):
                inward = 1 if key[0] == "g" else -1
                if (Fraction(repr(found[name])) - Fraction(bound)) * inward < 0:
                    found[name] = math.nextafter(found[name], inward * math.inf)
    return found


def _keeping_limits(found: Schema, schema: Any) -> Schema:
    """pydantic is about to write a later limit over an earlier one, though both hold."""
    later = schema.get("metadata", {}).get("pydantic_js_updates", {})
    names = (key for key in later if key in BOUNDS or key.startswith(("min", "max", "multiple")))
    earlier = {key: found[key] for key in names if found.get(key, later[key]) != later[key]}
    return found | {"allOf": [*found.get("allOf", ()), earlier]} if earlier else found


def _close(node: Schema) -> None:
    """pydantic drops undeclared keys, so the model would spend its budget on nothing."""
    reserved = node.pop(_RESERVED, ())
    is_class = node.get("type") == "object" and "properties" in node
    if is_class and node.setdefault("additionalProperties", False) is not False:
        for key in reserved:
            node["properties"].setdefault(key, False)


def _translate_late_constraints(node: Schema) -> None:
    """On a union or after a validator, pydantic leaves constraints under their Python names.

    It applies them to the value of whichever branch, and fails if they do not suit its type.
    """
    for key, name in _NUMERIC.items():
        if key in node:
            value = node.pop(key)
            if not isinstance(value, int | float):
                raise refusal(repr(key), "put it on the plain type, before any validator")
            node.update(merged(node, {name: value}))
            node.setdefault("type", "number")
    for key in node.keys() & {"max_digits", "decimal_places"}:
        raise refusal(repr(key), "put it on the plain type, before any validator")
    for end in ("min", "max"):
        if f"{end}Length" in node and node.get("type") != "string":
            node.setdefault(f"{end}Items", node[f"{end}Length"])
            node.setdefault(f"{end}Properties", node[f"{end}Length"])
            node.setdefault("type", ["string", "array", "object"])


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for name in ("$defs", "properties", "patternProperties"):
            for child in schema.get(name, {}).values():
                yield from _subschemas(child)
        for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            for child in schema.get(name, ()):
                yield from _subschemas(child)
        for name in ("items", "additionalProperties", _KEY_TYPE):
            yield from _subschemas(schema.get(name))
