"""outlines_core knows only regular languages, so JSON that nests without bound is refused."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from constrained_gen.automata.json.graph import ArrayRule, Node, ObjectRule, Rule, reachable
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.specs import JsonSpec

_ONE = ("items", "additionalItems", "additionalProperties", "then", "else")
_MANY = ("properties", "patternProperties", "prefixItems", "items", "allOf", "anyOf", "oneOf")
_COMPOSING = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "properties", "items")
_TYPING = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "properties", "items"}


def finite(language: Language, spec: JsonSpec) -> Language:
    """The language without what a schema allows only by its silence, such as undeclared keys."""
    free = _free_form(language.nodes)
    for node in language.nodes:
        node.options = [one for one in node.options if not _needs_any_value(one, free)]
        if _is_untyped(node):
            # `properties` without a `type` says nothing of arrays, nor `items` of objects.
            shaped = [o for o in node.options if isinstance(o, Term) or set(o.children()) - free]
            node.options = shaped if _rules(shaped) else node.options
        for rule in node.options:
            if isinstance(rule, ArrayRule) and rule.high < len(rule.items):
                rule.items = rule.items[: int(rule.high)] or [[]]  # the rest can never come
            if isinstance(rule, ObjectRule) and not rule.low:
                kept = [(key, value) for key, value in rule.extras if value not in free]
                if kept or rule.members:
                    rule.extras = kept
    narrowed = language.edited()
    if narrowed.root.text and not narrowed.nests_freely:
        return narrowed
    schema = json.loads(spec.schema)
    blamed = (
        next((name for name in _COMPOSING if name in schema), "type")
        if schema is not True
        else "type"
    )
    unknown = blamed, f"/{blamed}", "values under it can nest without bound"
    keyword, pointer, reason = next(_culprits(schema, schema, "", ()), unknown)
    raise UnsupportedSchema(
        f"The outlines engine cannot enforce {keyword!r} at {pointer}: {reason}, which no "
        "regular expression can follow. Give every value a type and a bounded depth, or use "
        'engine="llguidance".',
        keyword,
        pointer,
    )


def _needs_any_value(option: Term | Rule, free: set[Node]) -> bool:
    """Whether it must have an undeclared key, and beside that may have any JSON under others."""
    is_witnessed = isinstance(option, ObjectRule) and option.witnesses
    return bool(is_witnessed) and not free.isdisjoint(reachable(Node([option])))


def _rules(options: list[Term | Rule]) -> list[Rule]:
    return [option for option in options if not isinstance(option, Term)]


def _is_untyped(node: Node) -> bool:
    terms = [option for option in node.options if isinstance(option, Term)]
    return all(any(t.matches(text) for t in terms) for text in (b"null", b"true", b"0", b'""'))


def _free_form(nodes: list[Node]) -> set[Node]:
    """The nodes for any JSON at all: scalars, and arrays and objects of just themselves."""
    found = set()
    for node in nodes:
        rules = _rules(node.options)
        if len(rules) == 2 and all(set(rule.children()) == {node} for rule in rules):
            found.add(node)
    return found


def _culprits(
    root: Any, schema: Any, pointer: str, above: tuple[str, ...]
) -> Iterator[tuple[str, str, str]]:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        return
    above = (*above, pointer)
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        if reference[1:] in above:
            yield "$ref", f"{pointer}/$ref", "it is recursive"
        else:
            yield from _culprits(root, _resolve(root, reference), reference[1:], above)
    for path, child in _children(schema):
        yield from _culprits(root, child, f"{pointer}/{path}", above)
    if schema.keys() & {"enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        return
    types = schema.get("type", ())
    if not schema.keys() & _TYPING:
        yield "type", f"{pointer}/type", "without it the value may be any JSON"
    if "array" in types and "items" not in schema:
        yield "items", f"{pointer}/items", "without it the items may be any JSON"
    needs_extras = "properties" not in schema or "minProperties" in schema
    if "object" in types and needs_extras and "additionalProperties" not in schema:
        reason = "without it the values may be any JSON"
        yield "additionalProperties", f"{pointer}/additionalProperties", reason
    if set(schema.get("required", ())) - set(schema.get("properties", ())):
        yield "required", f"{pointer}/required", "it names a property that may be any JSON"


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword in _ONE and isinstance(value, dict | bool):
            if not (keyword == "additionalProperties" and value is True and "properties" in schema):
                yield keyword, value
        elif keyword in _MANY and isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield f"{keyword}/{str(key).replace('~', '~0').replace('/', '~1')}", child


def _resolve(schema: Any, reference: str) -> Any:
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
