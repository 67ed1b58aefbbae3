"""outlines' types and lm-format-enforcer's parser objects as specs, importing neither."""

from __future__ import annotations

import sys
from typing import Any

from constrained_gen.automata.regular import charsets
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema import sources, specs
from constrained_gen.schema.algebra.document import DEPENDENCIES, NARROWABLE, subschemas

_WHITESPACE = {None: "flexible", "": "compact"}
# Under these, a narrower subschema can make the whole wider, or leave it with no value.
_ENTANGLING = {
    *("allOf", "oneOf", "not", "if", "contains", "minProperties", "patternProperties"),
    *("unevaluatedProperties", *DEPENDENCIES),
}


def third_party_spec(source: Any) -> specs.Spec | None:
    """None for an object of neither library. A library that made one is in `sys.modules`."""
    dsl, lmfe = sys.modules.get("outlines.types.dsl"), sys.modules.get("lmformatenforcer")
    if dsl and isinstance(source, dsl.Term):
        return _of_term(source, dsl)
    if lmfe and isinstance(source, lmfe.CharacterLevelParser):
        part = _part(source, lmfe)
        return part if isinstance(part, specs.JsonSpec) else specs.ParserSpec(part)
    return None


def _of_term(term: Any, dsl: Any) -> specs.Spec:
    kind = type(term).__name__
    if isinstance(term, dsl.JsonSchema):
        pattern = getattr(term, "whitespace_pattern", None)
        if pattern not in _WHITESPACE:
            raise UnsupportedSchema(
                f"Cannot enforce whitespace_pattern={pattern!r}. Leave it out, and pass "
                'whitespace="single_line" or "compact" beside the schema.',
                "whitespace_pattern",
            )
        return sources.json_spec(term.schema, _WHITESPACE[pattern])
    if kind == "CFG":
        return specs.LarkSpec(term.definition)
    if kind == "Choice" and term.items and all(isinstance(item, str) for item in term.items):
        return specs.ChoiceSpec(tuple(dict.fromkeys(term.items)))
    if isinstance(term, dsl.Regex):
        return specs.RegexSpec(term.pattern)
    if _holds_structure(term, dsl):
        raise UnsupportedSchema(
            f"Cannot enforce a JsonSchema or CFG inside {kind}: outlines turns it into a regex "
            "that ignores some keywords. Pass it on its own."
        )
    return specs.RegexSpec(dsl.to_regex(term))


def _holds_structure(term: Any, dsl: Any) -> bool:
    if type(term).__name__ in ("JsonSchema", "CFG"):
        return True
    parts = [*getattr(term, "terms", ()), *([term.term] if hasattr(term, "term") else ())]
    parts += [dsl.python_types_to_terms(item) for item in getattr(term, "items", ())]
    return any(_holds_structure(part, dsl) for part in parts)


def _part(parser: Any, lmfe: Any) -> specs.Part:
    # A subclass may behave in any way, so it runs as it is.
    kind = type(parser)
    if kind is lmfe.StringParser:
        return str(parser.target_str)
    if kind is lmfe.RegexParser:
        return _automaton(parser.context.pattern, parser.current_state)
    if kind in (lmfe.UnionParser, lmfe.SequenceParser):
        parts = tuple(_part(inner, lmfe) for inner in parser.parsers)
        return specs.Combination(parts, in_sequence=kind is lmfe.SequenceParser)
    if kind is lmfe.JsonSchemaParser and not parser.last_non_whitespace_character:
        return _json_spec(parser)
    return specs.OpaqueParser(parser)


def _automaton(fsm: Any, start: int) -> specs.Automaton:
    """A `RegexParser` keeps only interegular's automaton, not the pattern."""
    # Its symbols are characters, and one marker for all that the pattern does not name.
    named = [symbol for symbol in fsm.alphabet if isinstance(symbol, str) and len(symbol) == 1]
    others = charsets.minus(charsets.EVERY, charsets.of(named))
    classes = {
        key: charsets.union(
            [
                *charsets.of(symbol for symbol in symbols if symbol in named),
                *(() if all(isinstance(symbol, str) for symbol in symbols) else others),
            ]
        )
        for key, symbols in fsm.alphabet.by_transition.items()
    }
    numbers = {state: index for index, state in enumerate(dict.fromkeys([start, *fsm.states]))}
    edges = (
        tuple((classes[key], numbers[to]) for key, to in fsm.map.get(state, {}).items())
        for state in numbers
    )
    return specs.Automaton(tuple(edges), frozenset(numbers[state] for state in fsm.finals))


def _json_spec(parser: Any) -> specs.JsonSpec:
    """The schema inside a `JsonSchemaParser`, with the limits that the parser adds to it."""
    config = parser.config
    schema = _as_json(parser.context.model_class)
    nodes = list(subschemas(schema, NARROWABLE))
    if not any(map(_is_entangled, nodes)):
        for node in nodes:
            _narrow(node, config.max_json_array_length)
    if config.force_json_field_order:
        for node in nodes:
            _required_first(node)
    # Its limit on a run of whitespace is 12 by default; a lower one rules out indentation.
    spaces = config.max_consecutive_whitespaces
    whitespace = "flexible" if spaces >= 12 else "single_line" if spaces else "compact"
    key_order = "declared" if config.force_json_field_order else "any"
    return sources.json_spec(schema, whitespace, key_order)


def _as_json(value: Any) -> Any:
    """A copy as JSON. The parser keeps the schema only as its own pydantic objects."""
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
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
    return _as_json(schema)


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
