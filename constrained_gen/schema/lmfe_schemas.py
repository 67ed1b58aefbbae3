"""The schema inside one of lm-format-enforcer's `JsonSchemaParser` objects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from constrained_gen.schema import sources
from constrained_gen.schema.specs import JsonSpec

# Under these, a narrower subschema can make the whole wider, or leave it with no value.
_ENTANGLING = {
    *("allOf", "oneOf", "not", "if", "contains", "minProperties", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}


def json_spec_of(parser: Any) -> JsonSpec:
    config = parser.config
    schema = _plain(parser.context.model_class)
    subschemas = list(_subschemas(schema))
    if not any(_is_entangled(subschema) for subschema in subschemas):
        for subschema in subschemas:
            _narrow(subschema, config.max_json_array_length)
    if config.force_json_field_order:
        for subschema in subschemas:
            _required_first(subschema)
    # Its limit on a run of whitespace is 12 by default; a lower one rules out indentation.
    spaces = config.max_consecutive_whitespaces
    whitespace = "flexible" if spaces >= 12 else "single_line" if spaces else "compact"
    key_order = "declared" if config.force_json_field_order else "any"
    return sources.json_spec(schema, whitespace, key_order)


def _plain(value: Any) -> Any:
    """A copy as JSON. The parser keeps the schema only as its own pydantic objects."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if not hasattr(value, "model_fields_set"):
        return getattr(value, "value", value)  # numeric bounds are wrapped
    fields = type(value).model_fields
    given = {
        fields[name].alias or name: getattr(value, name)
        for name in fields
        if name in value.model_fields_set and name != "extras"
    }
    known = {key: item for key, item in given.items() if item is not None}
    schema = getattr(value, "extras", {}) | known
    # It keeps `false` and `{}` alike as None. After `prefixItems`, only the first is safe.
    if "items" in given and "prefixItems" in schema:
        schema.setdefault("items", False)
    return _plain(schema)


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            value = list(value.values())
        elif keyword not in ("items", "prefixItems", "anyOf", "additionalProperties"):
            continue
        for child in value if isinstance(value, list) else [value]:
            yield from _subschemas(child)


def _is_entangled(schema: dict[str, Any]) -> bool:
    shaped = schema.keys() & {"properties", "required", "items", "minItems"}
    merged = shaped and schema.keys() & {"anyOf", "$ref", "enum", "const"}
    return bool(merged or schema.keys() & _ENTANGLING)


def _narrow(schema: dict[str, Any], most_items: int) -> None:
    """As the parser does: it writes only declared keys, and ends arrays at a default length."""
    properties = schema.get("properties")
    if properties and set(schema.get("required", ())) <= set(properties):
        schema["additionalProperties"] = False
    if schema.get("type") == "array" and most_items > schema.get("minItems", 0):
        schema.setdefault("maxItems", most_items)


def _required_first(schema: dict[str, Any]) -> None:
    if properties := schema.get("properties"):
        first = {key: properties[key] for key in schema.get("required", ()) if key in properties}
        schema["properties"] = first | properties
