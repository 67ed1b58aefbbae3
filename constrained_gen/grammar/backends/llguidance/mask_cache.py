"""Masks cached by parser state, for constraints that serve many rows.

Rows with different text pass through the same few states. At a known one, llguidance is not
called at all: it catches up on the tokens that it missed when a new state comes.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import State
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.vocabulary import Vocabulary

_FIRST_USES = 3  # finding a new place costs more than a mask, so one-off constraints skip this
_MASKS = 96  # distinct ones per constraint

# The machine does not track whitespace, so a place also has the run that ends the text.
Place = tuple[State, bytes]


class CachedMask(NamedTuple):
    data: bytes
    row: TokenBitmask
    accepting: bool


class CachingGrammar(Grammar):
    """`inner` must admit exactly the language, apart from what the scanner sees."""

    def __init__(self, inner: Grammar, language: Language, vocabulary: Vocabulary):
        self.language = language
        self._inner, self._table = inner, vocabulary.table
        self._uses = itertools.count()

    def matcher(self) -> Matcher:
        assert self.language is not None
        if next(self._uses) < _FIRST_USES:
            return self._inner.matcher()
        start = self.language.start(relaxed=True).state
        return CachingMatcher(self._inner.matcher(), start, self._table)


class CachingMatcher(Matcher):
    def __init__(self, inner: Matcher, start: State, table: list[bytes]):
        self._inner, self._table = inner, table
        self._tokens: list[int] = []
        self._fed = 0  # how many of them `inner` has taken
        self._places: list[Place] = [(start, b"")]  # caught up when a mask is wanted
        self._here: CachedMask | None = None

    def accept_token(self, token: int) -> bool:
        if self._here is None:
            return self.accept_tokens((token,))
        if not self._here.data[token >> 3] >> (token & 7) & 1:
            return False
        self._tokens.append(token)
        self._here = None
        return True

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        if self._here is not None and len(tokens) == 1:
            return self.accept_token(tokens[0])
        if not self._engine().accept_tokens(tokens):
            return False
        self._tokens += tokens
        self._fed, self._here = len(self._tokens), None
        return True

    def rollback(self, count: int) -> None:
        kept = len(self._tokens) - count
        self._inner.rollback(max(0, self._fed - kept))
        del self._tokens[kept:], self._places[kept + 1 :]
        self._fed, self._here = min(self._fed, kept), None

    def fork(self) -> Matcher:
        other = copy.copy(self)
        other._inner = self._inner.fork()
        other._tokens, other._places = self._tokens.copy(), self._places.copy()
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        state, gap = self._place()
        self._here = state.notes.get(gap)
        if self._here is not None:
            row[:] = self._here.row
            return
        self._engine().fill_bitmask(row)
        if state.is_relaxed:  # it stands for every length of the string, and their masks differ
            return
        data, masks = row.tobytes(), state.machine.notes
        if data in masks or len(masks) < _MASKS:
            data = masks.setdefault(data, data)
            known = CachedMask(data, np.frombuffer(data, np.int32), self._inner.accepting)
            self._here = state.notes[gap] = known

    @property
    def accepting(self) -> bool:
        return self._engine().accepting if self._here is None else self._here.accepting

    def _engine(self) -> Matcher:
        if self._fed < len(self._tokens):
            taken = self._inner.accept_tokens(self._tokens[self._fed :])
            assert taken, "a cached mask allowed a token that the engine refuses"
            self._fed = len(self._tokens)
        return self._inner

    def _place(self) -> Place:
        state, gap = self._places[-1]
        for token in self._tokens[len(self._places) - 1 :]:
            data = self._table[token]
            for byte in data:
                following = state.after(byte)
                assert following is not None, "the engine took a token that is not in the language"
                state = following
            if state.terms:
                gap = b""
            else:
                text = data.rstrip()
                gap = data[len(text) :] if text else gap + data
            self._places.append((state, gap))
        return state, gap
