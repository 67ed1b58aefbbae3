"""A constraint as built-in types, so that its pickle names none of our classes.

The user's own objects, such as a pydantic model or a tool's function, stay as they are. Stored
pickles must load in every later release: kinds and fields keep their names, and a new field needs
a default.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.pickles import old
from constrained_gen.schema import replies, specs
from constrained_gen.schema.tools import Tool
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.vocabulary import Stops, restore_vocabulary

_VERSION = 3
_CLASSES: dict[str, Any] = {
    "json": specs.JsonSpec,
    "regex": specs.RegexSpec,
    "choice": specs.ChoiceSpec,
    "lark": specs.LarkSpec,
    "gbnf": specs.GbnfSpec,
    "parser": specs.ParserSpec,
    "automaton": specs.Automaton,
    "combination": specs.Combination,
    "opaque parser": specs.OpaqueParser,
    "reply": replies.ReplySpec,
    "calling": replies.Calling,
    "call format": replies.CallFormat,
    "argument style": replies.ArgumentStyle,
    "frame": replies.Frame,
    "thinking": replies.Thinking,
    "tool": Tool,
}
_KINDS = {kind: name for name, kind in _CLASSES.items()}


def to_data(compiled: CompiledConstraint) -> dict[str, Any]:
    vocabulary = compiled.vocabulary
    return {
        "version": _VERSION,
        "spec": _encode(compiled.spec),
        "vocabulary": (vocabulary.tokens, vocabulary.openings, vocabulary.base_size),
        "engine": compiled.engine,
        "stops": tuple(compiled.stops),
        "width": compiled.width,
        "source": compiled.source,
    }


def from_data(data: dict[str, Any]) -> CompiledConstraint:
    if data["version"] > _VERSION:
        raise ConstraintError(
            "This constraint was pickled by a newer constrained_gen. Upgrade, or build it again."
        )
    vocabulary, stops = restore_vocabulary(*data["vocabulary"]), Stops(*data["stops"])
    settings = vocabulary, data["engine"], stops, data["width"]
    spec = _decode(data["spec"])
    if data["version"] < _VERSION:
        spec = old.with_old_meaning(spec, data["version"])
    return compile_constraint(spec, *settings, data.get("source"))


def _encode(value: Any) -> Any:
    if type(value) in _KINDS:
        given = {field.name: _encode(getattr(value, field.name)) for field in fields(value)}
        return {"kind": _KINDS[type(value)], "fields": given}
    return tuple(map(_encode, value)) if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return _CLASSES[value["kind"]](**{k: _decode(v) for k, v in value["fields"].items()})
    return tuple(map(_decode, value)) if isinstance(value, tuple) else value
