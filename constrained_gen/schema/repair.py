"""A faulty schema as a graph of subschemas. Where it is plain what a fault meant, it is mended."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from constrained_gen.automata.regular.patterns import PatternError
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.algebra.document import (
    BY_NAME,
    DEPENDENCIES,
    REFERENCES,
    Document,
    Subschema,
    reason_of,
)
from constrained_gen.schema.pointers import pointer_to
from constrained_gen.schema.tools import lists_arguments, without_other_keys

# Keywords whose subschemas apply to the same value, and to the values or keys inside it.
IN_PLACE = {*REFERENCES, *DEPENDENCIES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
INSIDE = {
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"),
}
ONLY_ONE = "only one"  # the key of the rule that `oneOf` adds to `anyOf`
_CHAIN = 100  # subschemas in place, one inside the other; far more would overflow the stack
_DRAFT_4 = "http://json-schema.org/draft-04/schema#"
_TYPES = {
    alias: aliases.split()[0]
    for aliases in (
        *("integer int int32 int64 long", "number float double decimal", "string str text"),
        *("boolean bool", "array list tuple", "object dict map", "null none", "any"),
    )
    for alias in aliases.split()
}
_FLAGS = ("required", "uniqueItems", "additionalProperties", "additionalItems")


class Rule(NamedTuple):
    """What can be dropped alone: a keyword, or one entry of it. With neither, all of `node`."""

    node: Node
    keyword: str | None
    key: str | None = None


@dataclass(eq=False)
class Node:
    """A subschema. In `keywords`, a node stands for each nested one and for each reference."""

    pointer: str
    keywords: dict[str, Any] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)  # also those that are malformed
    children: list[tuple[str, Node]] = field(default_factory=list)  # each with its keyword


class Repair:
    """Reads a tool's parameters. `faults` says why a rule cannot be enforced, even alone."""

    def __init__(self, schema: Any):
        schema = json.loads(json.dumps(schema, default=dict))  # no two subschemas are one object
        self.faults: dict[Rule, str] = {}
        self.root = Node("")
        if not isinstance(schema, dict):
            self._fault(Rule(self.root, None), f"{schema!r:.60} is not a schema; use an object")
            schema = {}
        is_listing = bool(schema) and lists_arguments(schema)
        uri = schema.pop("$schema", None)
        self._is_draft_3 = isinstance(uri, str) and "draft-03" in uri
        self.header = {"$schema": _DRAFT_4 if self._is_draft_3 else uri}
        self.header = self.header if isinstance(uri, str) else {}
        arguments = {"properties": dict(schema)} if is_listing else schema
        schema |= self.header
        self._document = Document(schema, {}, crawls=True)
        self._nodes = {id(schema): self.root}
        root = Subschema(arguments, self._document.root.resolver)
        self._queue = [(self.root, root, 0)]
        for node, subschema, chain in self._queue:  # grows as it is read
            self._read(node, subschema, chain)
        # Whether the root's `additionalProperties`, if it has one, is only ours.
        self.is_closed_by_us = is_listing or "additionalProperties" not in schema

    def _read(self, node: Node, subschema: Subschema, chain: int) -> None:
        contents = _mended(subschema.contents, self._is_draft_3)
        if node is self.root:
            contents = without_other_keys(contents)
        elif "$ref" in contents and self._document.ref_replaces:
            contents = {"$ref": contents["$ref"]}
        for name, value in contents.items():
            try:
                if name not in IN_PLACE and name not in INSIDE and not _is_json(value):
                    # As text, a keyword is refused and an annotation is not.
                    if self._document.keywords(Subschema({name: str(value)})):
                        raise UnsupportedSchema("it holds a number that JSON lacks")
                    continue
                alone = Subschema({name: value}, subschema.resolver)
                for value in self._document.keywords(alone).values():  # none for an annotation
                    self._add(node, alone, name, value, chain, contents.get("x-dialect"))
            except (UnsupportedSchema, PatternError) as error:
                reason = reason_of(error).rstrip(".")
                # The remedy for a reference is one that a tool does not have.
                reason = reason.partition(". ")[0] if name in REFERENCES else reason
                self._fault(Rule(node, name), reason)

    def _add(
        self, node: Node, alone: Subschema, name: str, value: Any, chain: int, dialect: Any
    ) -> None:
        chain = chain + 1 if name in IN_PLACE else 0
        if chain > _CHAIN:
            raise UnsupportedSchema(f"it follows {_CHAIN} other references or combinators")
        if name == "type" and node is self.root and "object" not in _listed(value):
            raise UnsupportedSchema(f"arguments are a JSON object, not {value!r}")
        if name == "pattern":
            self._document.pattern(value, str(dialect) if dialect else None).term(wide=False)
            node.keywords |= {"x-dialect": str(dialect)} if dialect else {}

        def child(contents: Any, key: object = None) -> Node | bool:
            pointer = (
                node.pointer + pointer_to(name) + ("" if key is None else pointer_to(f"{key}"))
            )
            resolver = self._document.resolver_for(contents, alone)
            return self._child(node, name, Subschema(contents, resolver), pointer, chain)

        if name in REFERENCES:
            target = self._document.follow(alone, name)
            value = self._child(node, name, target, "", chain)
        elif name in BY_NAME:
            has_names = name in DEPENDENCIES
            value = {
                key: one if has_names and isinstance(one, list) else child(one, key)
                for key, one in value.items()
            }
        elif name in IN_PLACE or name in INSIDE:
            is_list = isinstance(value, list)
            value = [child(one, at) for at, one in enumerate(value)] if is_list else child(value)
        node.keywords[name] = value
        keys = value if name in ("required", "patternProperties") else [None]
        node.rules += [Rule(node, name, key) for key in dict.fromkeys(keys)]
        node.rules += [Rule(node, name, ONLY_ONE)] if name == "oneOf" else []
        for key in value if name == "patternProperties" else ():
            try:
                self._document.pattern(key).term(wide=False)
            except PatternError as error:
                self.faults[Rule(node, name, key)] = str(error)

    def _child(
        self, parent: Node, name: str, subschema: Subschema, pointer: str, chain: int
    ) -> Node | bool:
        contents = subschema.contents
        if isinstance(contents, bool):
            return contents
        if not isinstance(contents, dict):
            node = Node(pointer)
            self._fault(Rule(node, None), f"{contents!r:.60} is not a schema; use an object")
        elif (known := self._nodes.get(id(contents))) is None:
            node = self._nodes[id(contents)] = Node(self._document.pointer(subschema) or pointer)
            self._queue.append((node, subschema, chain))
        else:
            node = known
        parent.children.append((name, node))
        return node

    def _fault(self, rule: Rule, reason: str) -> None:
        rule.node.rules.append(rule)
        self.faults[rule] = reason


def for_prompt(parameters: dict[str, Any]) -> dict[str, Any]:
    """Valid ones stay as they are. Others lose only the slips, on which chat templates fail."""

    def mended(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(mended, schema))
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        found = _mended(schema, is_draft_3=False)
        for name in found.keys() & {"items", "anyOf", "oneOf", "allOf"}:
            found[name] = mended(found[name])
        for name in found.keys() & {"properties", "$defs"}:
            members = found[name] if isinstance(found[name], dict) else {}
            found[name] = {key: mended(one) for key, one in members.items()}
        return found

    return dict(mended({"properties": parameters} if lists_arguments(parameters) else parameters))


def _mended(contents: dict[str, Any], is_draft_3: bool) -> dict[str, Any]:
    """One subschema in JSON Schema's own words. A null means that the keyword is not set."""
    found = {
        name: _unquoted(name, value)
        for name, value in contents.items()
        if value is not None or name in ("const", "default")
    }
    if "divisibleBy" in found and "multipleOf" not in found:
        found["multipleOf"] = found.pop("divisibleBy")
    if is_draft_3 and "extends" in found and "allOf" not in found:
        found["allOf"] = _listed(found.pop("extends"))
    if "type" in found:
        names = [_TYPES.get(str(one).lower(), one) for one in _listed(found["type"])]
        found["type"] = names if isinstance(found["type"], list) else names[0]
        if "any" in names:
            del found["type"]
    if isinstance(found.get("required"), bool):  # the parent has read it
        del found["required"]
    elif isinstance(found.get("required"), str):
        found["required"] = [found["required"]]
    if "items" in found:
        found["items"] = _as_schema(found["items"])
    if found.get("properties") == []:  # PHP's empty object
        found["properties"] = {}
    if isinstance(declared := found.get("properties"), dict):
        found["properties"] = {key: _as_schema(one) for key, one in declared.items()}
        flagged = [
            key
            for key, one in declared.items()
            if isinstance(one, dict) and _unquoted("required", one.get("required")) is True
        ]
        if flagged and isinstance(required := found.get("required", []), list):
            found["required"] = [*required, *flagged]
    return found


def _unquoted(name: str, value: Any) -> Any:
    """A number or a flag that was written as a string."""
    is_bound = name.startswith(("min", "max", "exclusiveM", "multipleOf"))
    if isinstance(value, str) and (is_bound or name in _FLAGS):
        with suppress(ValueError, RecursionError):
            read = json.loads(value.lower())
            return read if isinstance(read, int | float if is_bound else bool) else value
    return value


def _as_schema(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) and value.lower() in _TYPES else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_json(value: Any) -> bool:
    with suppress(ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False
