"""Masks cached by parser state, for constraints that serve many rows.

Rows with different text pass through the same few states. At a known one, llguidance is not
called at all: it catches up on the tokens that it missed when a new state comes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from constrained_gen.automata.json.machine import Machine, State
from constrained_gen.automata.memo import memoized
from constrained_gen.grammar.backends import base
from constrained_gen.grammar.backends.base import Matcher, TokenBitmask

_FIRST_USES = 3  # a new parser state costs more than a mask, so one-off constraints skip this
_MASKS = 96  # distinct ones per constraint

# The parser does not track whitespace, so a key also has the whitespace that ends the text.
MaskKey = tuple[State, bytes]


class CachedMask(NamedTuple):
    data: bytes
    row: TokenBitmask
    accepting: bool


class CachingGrammar(base.WrappingGrammar):
    """`inner` must admit exactly the language, apart from repeats and depth."""

    _uses = 0

    def matcher(self) -> Matcher:
        self._uses += 1
        return self.inner.matcher() if self._uses <= _FIRST_USES else CachingMatcher(self)


class CachingMatcher(base.WrappingMatcher[int]):
    native = None  # llguidance's matcher may lag, and is mostly not asked

    def __init__(self, grammar: CachingGrammar):
        super().__init__(grammar.inner.matcher(), [])
        self._table = grammar.vocabulary.table
        self._fed = 0  # how many of the tokens `inner` has taken
        # Caught up when a mask is wanted.
        self._keys: list[MaskKey] = [(grammar.language.start(relaxed=True).state, b"")]
        self._here: CachedMask | None = None

    def accept_token(self, token: int) -> bool:
        if self._here is None:
            return self.accept_tokens((token,))
        if not self._here.data[token >> 3] >> (token & 7) & 1:
            return False
        self._stack.append(token)
        self._here = None
        return True

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        if self._here is not None and len(tokens) == 1:
            return self.accept_token(tokens[0])
        if not self._engine().accept_tokens(tokens):
            return False
        self._stack += tokens
        self._fed, self._here = len(self._stack), None
        return True

    def rollback(self, count: int) -> None:
        kept = len(self._stack) - count
        self._inner.rollback(max(0, self._fed - kept))
        del self._stack[kept:], self._keys[kept + 1 :]
        self._fed, self._here = min(self._fed, kept), None

    def fork(self) -> CachingMatcher:
        other = super().fork()
        other._keys = self._keys.copy()
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        state, gap = self._key()
        self._here = _masks(state).get(gap)
        if self._here is not None:
            row[:] = self._here.row
            return
        self._engine().fill_bitmask(row)
        if state.is_relaxed:  # it stands for every length of the string, and their masks differ
            return
        data, masks = row.tobytes(), _distinct_masks(state.machine)
        if data in masks or len(masks) < _MASKS:
            data = masks.setdefault(data, data)
            known = CachedMask(data, np.frombuffer(data, np.int32), self._inner.accepting)
            self._here = _masks(state)[gap] = known

    @property
    def accepting(self) -> bool:
        return self._engine().accepting if self._here is None else self._here.accepting

    def _engine(self) -> Matcher:
        if self._fed < len(self._stack):
            taken = self._inner.accept_tokens(self._stack[self._fed :])
            assert taken, "a cached mask allowed a token that the engine refuses"
            self._fed = len(self._stack)
        return self._inner

    def _key(self) -> MaskKey:
        state, gap = self._keys[-1]
        for token in self._stack[len(self._keys) - 1 :]:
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
            self._keys.append((state, gap))
        return state, gap


@memoized
def _masks(state: State) -> dict[bytes, CachedMask]:
    return {}


@memoized
def _distinct_masks(machine: Machine) -> dict[bytes, bytes]:
    return {}
