"""The user's schema, and the looser one under which the model writes values as the text has them.

A mask that demands ISO dates or bare digits fights a model that wants to copy "3 June 2025".
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.algebra.document import NARROWABLE, subschemas
from constrained_gen.schema.export import NOTES, Bundle, types
from constrained_gen.schema.python.keys import Schema
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, Spec
from constrained_gen.schema.view import SchemaView, closed, format_of
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.tasks.extraction.conversion.notation import LONGEST

Keys = tuple[str | int, ...]  # the way to a value; a number is the index of an item

_DATE_FORMATS = ("date-time", "date", "time")  # the fullest first, for a union that has several
_NOTE = "The exact words of the text that give this {}, or else the result if it must be worked out"
_CONVERSIONS = (*_DATE_FORMATS, "number")
_NUMBERS = {"integer", "number"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?")
_BRANCHES = ("allOf", "anyOf", "oneOf", "$ref", "$defs")
_NESTED = (*NARROWABLE, "allOf", "oneOf", "patternProperties")
# What is left of a schema when only its shape counts. The rest is checked on the converted value.
_SHAPE = {*_NESTED, *NOTES, "$ref", "type", "enum", "const", "required", "propertyNames"}
_SHAPE |= {"minItems", "maxItems", "minProperties", "maxProperties", "maxLength"}


class FieldType:
    """What a schema says of the values at one place."""

    def __init__(self, schema: Types, keys: Keys):
        names = [*map(str, keys)]
        form, nodes = schema.view.form(names), schema.exact.at(names)
        self.options = form.options
        self._scalars = list(_scalars(nodes))
        self._is_free = not self._scalars or {"type": "string"} in self._scalars
        self.is_choice = bool(form.options or "boolean" in form.types) and not self._is_free
        self.is_integer = "number" not in form.types
        is_any = not (form.types or form.options)
        self.is_nullable = "null" in form.types or None in form.options or is_any
        self.is_quote = any(node.get("x-quote") for node in nodes)
        around = schema.view.members(names[:-1]) if keys and isinstance(keys[-1], str) else {}
        self.is_optional = around.get(names[-1]) is False if around else False
        portable = schema.view.at(names)
        kinds = {_converted(node) for node in portable}
        is_text = self._is_free or (form.is_text and not kinds & {*_DATE_FORMATS})
        # "number", or the format of a date or a time
        self.conversions = [one for one in _CONVERSIONS if one in kinds and not is_text]
        self.conversion = next(iter(self.conversions), None)
        self.is_scalar = not (is_any or form.types & {"array", "object"})
        self.is_list = form.types - {"null"} == {"array"}
        self.is_union = sum("properties" in node for node in nodes) > 1
        self.members = schema.view.members(names)
        others = (
            n.get(key) for n in nodes for key in ("additionalProperties", "patternProperties")
        )
        self.has_free_keys = not self.members or any(one not in (None, False) for one in others)
        self.types = form.types
        self.most_items = min((n["maxItems"] for n in nodes if "maxItems" in n), default=None)
        self.is_set = any(node.get("uniqueItems") for node in nodes)
        self.is_tuple = any("prefixItems" in node for node in nodes)
        self.shown = _any_of(list(_scalars(portable)))
        self.accepts = lru_cache(1024)(self._accepts)

    @cached_property
    def schema(self) -> Schema:
        """That of its scalars alone."""
        return _any_of(self._scalars)

    def option(self, written: str) -> str | None:
        """The one option that the model spelt so."""
        strings = [one for one in self.options if isinstance(one, str)]
        found = [one for one in strings if one == written]
        found = found or [one for one in strings if written in _spellings(one)]
        return found[0] if len(found) == 1 else None

    def _accepts(self, text: str) -> bool:
        if self._is_free and text[0] == '"':
            return True
        if (number := _NUMBER.fullmatch(text)) and (
            {"type": "number"} in self._scalars
            or ({"type": "integer"} in self._scalars and not number[1])
        ):
            return True
        try:
            self._spec.value(text)
        except ConstraintError:
            return not self._scalars
        return True

    @cached_property
    def _spec(self) -> JsonSpec:
        return json_spec(self.schema)


class Types:
    """The type of the values at each place of a schema."""

    def __init__(self, spec: JsonSpec):
        self.root = Bundle(spec).schema
        self.spec, self.view = spec, SchemaView.of(self.root)
        # A type's portable schema tells what a value is, and its exact one which values pass.
        exact = Bundle(replace(spec, python_type=None), for_server=True, keeps_quotes=True)
        self.exact = SchemaView.of(exact.schema)
        self.type_at = cache(lambda keys: FieldType(self, keys))


class Target(Types):
    """The schema that an answer must fit in the end."""

    def __init__(self, constraint: CompiledConstraint, spec: JsonSpec):
        super().__init__(spec)
        self.constraint, root = constraint, self.root
        self._closed = closed(json_spec(root)).schema
        is_plain = not (root.keys() & {"allOf", "anyOf", "oneOf"} or '"$ref": "#"' in self._closed)
        # The outermost keys, if each can be asked for without the others.
        self.keys: tuple[str, ...] = (*root.get("properties", ()),) if is_plain else ()
        self.compiled = cache(self._compiled)

    def loosened(self, only: Collection[str] | None, is_for_parts: bool) -> Schema:
        """`only` limits the outermost keys. A part of a text may lack any value outside a list."""
        root = json.loads(self._closed)
        if only and self.keys:
            root["properties"] = {k: v for k, v in root["properties"].items() if k in only}
            root["required"] = [key for key in root.get("required", ()) if key in only]
        if is_for_parts:
            _require_only_lists(root)
        return dict(root)

    def shown(self, loosened: Schema) -> str:
        """For the prompt, where a number or a date is a string."""
        root = deepcopy(loosened)
        for node in subschemas(root, _NESTED):
            if kind := _converted(node):
                note = _NOTE.format(kind)
                node["description"] = ". ".join(filter(None, [node.get("description"), note]))
                node["type"] = ["string", "null"] if "null" in types(node) else "string"
                for key in ("format", "pattern"):
                    node.pop(key, None)
            if node.get("required") == []:
                del node["required"]
        return SchemaView.of(root).text()

    def masked(self, loosened: Schema, key: str | None = None) -> CompiledConstraint:
        """For decoding. A value that may be left out may be null, too. `key` comes first."""
        root = deepcopy(loosened)
        for node in list(subschemas(root, _NESTED)):
            if branches := node.pop("oneOf", None):  # once they are looser, several may match
                node.setdefault("anyOf", branches)
            if kind := _converted(node):
                others = [one for one in types(node) if one not in (*_NUMBERS, "string")]
                # `reason_first` shows the model this schema.
                node.setdefault("description", "integer" if "integer" in types(node) else kind)
                node["type"] = [*["number"] * (kind == "number"), "string", *others]
                node["maxLength"] = LONGEST
            if "enum" in node:
                strings = (one for one in node["enum"] if isinstance(one, str))
                more = {spelt: 0 for one in strings for spelt in _spellings(one)}
                node["enum"] = [*node["enum"], *(one for one in more if one not in node["enum"])]
            for name in node.keys() - _SHAPE:
                del node[name]
            for name in node.get("properties", {}).keys() - {*node.get("required", ())}:
                node["properties"][name] = {"anyOf": [node["properties"][name], {"type": "null"}]}
        if key is not None:
            # The model may mean to go on to another key. If it cannot, its string never ends.
            root["properties"]["" if key else "_"] = {"const": 0}
            root |= {"required": [key], "additionalProperties": False}
            root.pop("patternProperties", None)
        with suppress(ConstraintError):  # as for a vocabulary that cannot spell a string
            return self.compiled(json.dumps(root), True, None if key is None else "declared")
        return self.constraint

    def _compiled(
        self, schema: str, keeps_thinking: bool, key_order: str | None = None
    ) -> CompiledConstraint:
        spec = json_spec(schema, self.spec.whitespace, key_order or self.spec.key_order)
        whole = self.constraint
        if keeps_thinking and isinstance(whole.spec, ReplySpec):
            return compile_constraint(replace(whole.spec, answer=spec), *whole.settings)
        return compile_constraint(spec, *whole.settings)


def schema_of_answers(spec: Spec | None) -> Schema:
    """The JSON Schema of their values, also where they are plain text."""
    if isinstance(spec, JsonSpec):
        return Bundle(spec).schema
    return {"enum": [*spec.options]} if isinstance(spec, ChoiceSpec) else {"type": "string"}


def _converted(node: Schema) -> str | None:
    if node.keys() & {"enum", "const"}:
        return None
    if _NUMBERS.intersection(types(node)):
        return "number"
    return kind if (kind := format_of(node)) in _DATE_FORMATS else None


def _require_only_lists(root: Schema) -> None:
    """A part without items then says so. The items of a list stay as they are."""
    view, pending = SchemaView.of(root), [tuple[str, ...]()]
    items = [node["items"] for node in subschemas(root, _NESTED) if "items" in node]
    seen = set[int]()
    while items:
        for node in (one for one in view.branches([items.pop()]) if id(one) not in seen):
            seen.add(id(node))
            items += node.get("properties", {}).values()
    while pending:
        keys = pending.pop()
        for node in (one for one in view.at(keys) if id(one) not in seen):
            seen.add(id(node))
            pending += [(*keys, key) for key in node.get("properties", ())]
            for key in ("minItems", "minProperties"):
                node.pop(key, None)
            if required := node.get("required"):
                node["required"] = [k for k in required if view.form((*keys, k)).types == {"array"}]


def _spellings(option: str) -> list[str]:
    """`full_time` as people write it. Signs and other marks count: "O" is not "O-"."""
    words = option.replace("_", " ")
    return [words, words.lower(), words.capitalize(), words.title()]


def _scalars(nodes: list[Schema]) -> Iterator[Schema]:
    for node in nodes:
        is_scalar = {*types(node)} - {"object", "array"} or node.keys() & {"enum", "const"}
        if is_scalar:
            yield {key: one for key, one in node.items() if key not in (*_BRANCHES, *NOTES)}


def _any_of(branches: list[Any]) -> Schema:
    return dict(branches[0]) if len(branches) == 1 else {"anyOf": branches}
