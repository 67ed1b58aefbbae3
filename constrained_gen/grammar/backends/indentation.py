"""A bound on indentation in JSON, for engines that would need a state for each space."""

from __future__ import annotations

import re

import numpy as np

from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_MOST = 64
# JSON strings hold no raw line break, so these need not know where strings are.
_TOO_DEEP = re.compile(rb"[\r\n][ \t]{%d}" % (_MOST + 1))
_OPEN_LINE = re.compile(rb"[\r\n][ \t]*\Z")


def bound_indentation(grammar: Grammar, vocabulary: Vocabulary) -> Grammar:
    flexible = grammar.language is not None and grammar.language.whitespace == "flexible"
    return IndentedGrammar(grammar, vocabulary) if flexible else grammar


class IndentedGrammar(Grammar):
    def __init__(self, inner: Grammar, vocabulary: Vocabulary):
        self.language = inner.language
        self._inner, self._vocabulary = inner, vocabulary

    def matcher(self) -> Matcher:
        return IndentedMatcher(self._inner.matcher(), self._vocabulary, [b""])


class IndentedMatcher(Matcher):
    def __init__(self, inner: Matcher, vocabulary: Vocabulary, lines: list[bytes]):
        self._inner, self._vocabulary = inner, vocabulary
        self._lines = lines  # after each token: the line break and indentation that end the text

    def accept_token(self, token: int) -> bool:
        text = self._lines[-1] + self._vocabulary.table[token]
        if _TOO_DEEP.search(text) or not self._inner.accept_token(token):
            return False
        line = _OPEN_LINE.search(text)
        self._lines.append(line[0] if line else b"")
        return True

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._lines[len(self._lines) - count :]

    def fork(self) -> Matcher:
        return IndentedMatcher(self._inner.fork(), self._vocabulary, self._lines.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.fill_bitmask(row)
        row &= _fitting(self._vocabulary, len(self._lines[-1]))

    @property
    def accepting(self) -> bool:
        return self._inner.accepting


@per_vocabulary(2 * _MOST)
def _fitting(vocabulary: Vocabulary, length: int) -> TokenBitmask:
    line = (b"\n" + b" " * _MOST)[:length]
    flags = np.ones(vocabulary.words * 32, bool)
    flags[[t for t, data in _spaced(vocabulary) if _TOO_DEEP.search(line + data)]] = False
    return np.packbits(flags, bitorder="little").view(np.int32)


@per_vocabulary(2)
def _spaced(vocabulary: Vocabulary) -> list[tuple[int, bytes]]:
    return [(t, data) for t, data in enumerate(vocabulary.table) if b" " in data or b"\t" in data]
