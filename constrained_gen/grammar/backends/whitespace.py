"""Where JSON may have whitespace: at most one gap between two of its tokens."""

from __future__ import annotations

import re
from enum import Enum, auto

import numpy as np

from constrained_gen.automata.json.language import Language
from constrained_gen.grammar.backends import base
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.masks.bits import pack
from constrained_gen.vocabulary import Vocabulary, per_vocabulary, token_index

_MAX_INDENT = 64
# JSON strings hold no raw line break, so these need not know where strings are.
_TOO_DEEP = re.compile(rb"[\r\n][ \t]{%d}" % (_MAX_INDENT + 1))
_OPEN_LINE = re.compile(rb"[\r\n][ \t]*\Z")

# Whitespace is part of the punctuation, so that two runs never meet and each one is bounded.
# Every gap takes the same runs, so that no whitespace rules out an ending.
_GAP = rf"( |(\n|\r\n?)[ \t]{{0,{_MAX_INDENT}}})?"
PUNCTUATION = {  # by style: regexes for a gap, a comma and a colon
    "flexible": (_GAP, f"{_GAP},{_GAP}", f"{_GAP}:{_GAP}"),
    "single_line": ("", ", ", ": "),
    "compact": ("", ",", ":"),
}


class Spot(Enum):
    """What the last characters of a JSON text mean for whitespace."""

    TIGHT = auto()  # no more whitespace here
    TOKEN = auto()  # a gap may begin
    RETURN = auto()  # after a carriage return
    INDENT = auto()
    STRING = auto()
    ESCAPE = auto()


_GAPS = {
    Spot.TOKEN: {" ": Spot.TIGHT, "\n": Spot.INDENT, "\r": Spot.RETURN},
    Spot.RETURN: dict.fromkeys("\n \t", Spot.INDENT),
    Spot.INDENT: dict.fromkeys(" \t", Spot.INDENT),
}


def spot_after(spot: Spot, char: str, whitespace: str) -> Spot | None:
    """None for whitespace that the style does not allow. Syntax is not checked."""
    if spot is Spot.ESCAPE:
        return Spot.STRING
    if spot is Spot.STRING:
        if char != '"':
            return Spot.ESCAPE if char == "\\" else spot
    elif char == '"':
        return Spot.STRING
    elif char in " \t\r\n":
        return _GAPS.get(spot, {}).get(char) if whitespace == "flexible" or char == " " else None
    spaced = whitespace == "flexible" or (whitespace == "single_line" and char in ",:")
    return Spot.TOKEN if spaced else Spot.TIGHT


def bound_indentation(grammar: Grammar, language: Language, vocabulary: Vocabulary) -> Grammar:
    """For engines that would need a state for each space to bound it themselves."""
    flexible = language.whitespace == "flexible"
    return IndentedGrammar(grammar, language, vocabulary) if flexible else grammar


class IndentedGrammar(base.FilterGrammar[bytes]):
    """Its state is the line break and the indentation that end the text, if they do."""

    def matcher(self) -> Matcher:
        return base.FilterMatcher(self, b"")

    def after(self, state: bytes, token: int) -> bytes | None:
        text = state + self.vocabulary.table[token]
        if len(text) > _MAX_INDENT and _TOO_DEEP.search(text):
            return None
        return line[0] if (line := _OPEN_LINE.search(text)) else b""

    def restrict(self, state: bytes, row: TokenBitmask) -> None:
        row &= _fitting(self.vocabulary, len(state))


@per_vocabulary(2 * _MAX_INDENT)
def _fitting(vocabulary: Vocabulary, length: int) -> TokenBitmask:
    """The tokens that may follow a line break and indentation of that length in all."""
    line, index = (b"\n" + b" " * _MAX_INDENT)[:length], token_index(vocabulary)
    spaced = np.flatnonzero(index.counts(b" \t") > _MAX_INDENT - max(length - 1, 0)).tolist()
    return ~pack([one for one in spaced if _TOO_DEEP.search(line + index.data[one])], index.width)
