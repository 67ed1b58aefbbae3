"""outlines' types and lm-format-enforcer's parser objects as specs, importing neither."""

from __future__ import annotations

import sys
from typing import Any

from constrained_gen.automata.regular import charsets
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema import sources
from constrained_gen.schema.lmfe_schemas import json_spec_of
from constrained_gen.schema.specs import (
    Automaton,
    ChoiceSpec,
    Combination,
    JsonSpec,
    LarkSpec,
    OpaqueParser,
    ParserSpec,
    Part,
    RegexSpec,
    Spec,
)

_WHITESPACE = {None: "flexible", "": "compact"}


def foreign_spec(source: Any) -> Spec | None:
    """None for anything that is from neither library. One that made an object is loaded already."""
    dsl, lmfe = sys.modules.get("outlines.types.dsl"), sys.modules.get("lmformatenforcer")
    if dsl and isinstance(source, dsl.Term):
        return _of_term(source, dsl)
    if lmfe and isinstance(source, lmfe.CharacterLevelParser):
        part = _part(source, lmfe)
        return part if isinstance(part, JsonSpec) else ParserSpec(part)
    return None


def _of_term(term: Any, dsl: Any) -> Spec:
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
        return LarkSpec(term.definition)
    if kind == "Choice" and term.items and all(isinstance(item, str) for item in term.items):
        return ChoiceSpec(tuple(dict.fromkeys(term.items)))
    if isinstance(term, dsl.Regex):
        return RegexSpec(term.pattern)
    if _holds_structure(term, dsl):
        raise UnsupportedSchema(
            f"Cannot enforce a JsonSchema or CFG inside {kind}: outlines turns it into a regex "
            "that ignores some keywords. Pass it on its own."
        )
    return RegexSpec(dsl.to_regex(term))


def _holds_structure(term: Any, dsl: Any) -> bool:
    if type(term).__name__ in ("JsonSchema", "CFG"):
        return True
    parts = [*getattr(term, "terms", ()), *([term.term] if hasattr(term, "term") else ())]
    parts += [dsl.python_types_to_terms(item) for item in getattr(term, "items", ())]
    return any(_holds_structure(part, dsl) for part in parts)


def _part(parser: Any, lmfe: Any) -> Part:
    # A subclass may behave in any way, so it runs as it is.
    kind = type(parser)
    if kind is lmfe.StringParser:
        return str(parser.target_str)
    if kind is lmfe.RegexParser:
        return _automaton(parser.context.pattern, parser.current_state)
    if kind in (lmfe.UnionParser, lmfe.SequenceParser):
        parts = tuple(_part(inner, lmfe) for inner in parser.parsers)
        return Combination(parts, in_sequence=kind is lmfe.SequenceParser)
    if kind is lmfe.JsonSchemaParser and not parser.last_non_whitespace_character:
        return json_spec_of(parser)
    return OpaqueParser(parser)


def _automaton(fsm: Any, start: int) -> Automaton:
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
    return Automaton(tuple(edges), frozenset(numbers[state] for state in fsm.finals))
