"""An answer as a tree of values, which can be changed and merged, and then written as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from constrained_gen.engine.result import Alternative, Field
from constrained_gen.schema.pointers import pointer_to
from constrained_gen.tasks.extraction.conversion.spans import Span
from constrained_gen.tasks.extraction.schemas import Keys, Target

NULL = "null"
_ENCODER = json.JSONEncoder(ensure_ascii=False)  # `json.dumps` would make one for each call


@dataclass(eq=False, slots=True)
class Value:
    """A scalar, or an empty array or object."""

    keys: Keys
    written: str  # as JSON, the way the model wrote it
    forced: bool = False
    json: str = ""  # after conversion
    confidence: float = 0.0
    span: Span | None = None
    alternatives: tuple[Alternative, ...] = ()
    is_cut: bool = False  # by the budget
    is_from_passage: bool = False

    @property
    def literal(self) -> str:
        written = self.written
        return str(json.loads(written)) if "\\" in written else written.strip('"')

    @property
    def is_empty(self) -> bool:
        return self.json in (NULL, "[]", "{}")

    @property
    def is_in_list(self) -> bool:
        return any(isinstance(key, int) for key in self.keys)

    def as_alternative(self) -> Alternative:
        return Alternative(json.loads(self.json), self.confidence, self.span)

    def clear(self, confidence: float) -> None:
        self.json, self.span, self.confidence, self.is_cut = NULL, None, confidence, False


Tree = Value | dict[str, "Tree"] | list["Tree"]


class _Number(str):
    """As it was written, since a float would lose digits."""


def parse(text: str, fields: Mapping[str, Field]) -> Tree:
    return _tree(json.loads(text, parse_float=_Number, parse_int=_Number), (), "", fields)


def _tree(data: Any, keys: Keys, pointer: str, fields: Mapping[str, Field]) -> Tree:
    if isinstance(data, dict) and data:
        return {k: _tree(o, (*keys, k), pointer + pointer_to(k), fields) for k, o in data.items()}
    if isinstance(data, list) and data:
        return [_tree(one, (*keys, at), f"{pointer}/{at}", fields) for at, one in enumerate(data)]
    written = str(data) if isinstance(data, _Number) else dumps(data)
    own = fields[pointer]
    return Value(keys, written, own.forced, written, whatever_the_length(own.confidence, written))


def dumps(data: Any) -> str:
    return _ENCODER.encode(data)


def as_written(tree: Tree) -> str:
    """The JSON text before any conversion."""
    if isinstance(tree, Value):
        return tree.written
    if isinstance(tree, list):
        return f"[{', '.join(map(as_written, tree))}]"
    return "{" + ", ".join(f"{dumps(key)}: {as_written(one)}" for key, one in tree.items()) + "}"


def whatever_the_length(probability: float, written: str) -> float:
    """Each token adds a little doubt, even in a right value. Such doubts are independent, so their
    sum is scaled by the root of their count, at some four bytes a token."""
    return float(probability ** (1 / max(len(written.encode()) / 4, 1) ** 0.5))


def values_of(tree: Tree) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    else:
        for child in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(child, Value):  # spares a generator for each
                yield child
            else:
                yield from values_of(child)


def lists_of(tree: Tree) -> Iterator[list[Tree]]:
    """Inner lists come before those that hold them."""
    if not isinstance(tree, Value):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from lists_of(child)
        if isinstance(tree, list):
            yield tree


def shift(tree: Tree, start: int) -> None:
    """From the spans of a part to those of the whole text."""
    for value in values_of(tree) if start else ():
        value.span = _shifted(value.span, start)
        value.alternatives = tuple(
            replace(one, span=_shifted(one.span, start)) for one in value.alternatives
        )


def _shifted(span: Span | None, start: int) -> Span | None:
    return span and (span[0] + start, span[1] + start)


def serialize(tree: Tree, target: Target) -> tuple[str, dict[str, Field]]:
    """The JSON text, and its fields. A null that the schema does not allow is left out."""
    fields: dict[str, Field] = {}
    return _text(tree, "", target, fields), fields


def _text(node: Tree, pointer: str, target: Target, fields: dict[str, Field]) -> str:
    if isinstance(node, Value):
        ranked = sorted(node.alternatives, key=lambda one: -one.confidence)
        fields[pointer] = Field(node.confidence, node.forced, node.span, tuple(ranked))
        return node.json

    def is_written(one: Tree) -> bool:
        return not (isinstance(one, Value) and one.json == NULL) or (
            target.type_at(one.keys).is_nullable
        )

    comma, colon = (",", ":") if target.spec.whitespace == "compact" else (", ", ": ")
    if isinstance(node, dict):
        brackets, kept = "{}", [(key, one) for key, one in node.items() if is_written(one)]
        inner = [
            dumps(key) + colon + _text(one, pointer + pointer_to(key), target, fields)
            for key, one in kept
        ]
    else:
        brackets, items = "[]", enumerate(filter(is_written, node))
        inner = [_text(one, f"{pointer}/{at}", target, fields) for at, one in items]
    if not inner:
        fields[pointer] = Field(min((one.confidence for one in values_of(node)), default=1.0))
    return brackets[0] + comma.join(inner) + brackets[1]
