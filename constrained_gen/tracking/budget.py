"""Finishing inside `max_new_tokens`.

Each row always holds an ending that fits the tokens left. A token stays allowed if the ending
after it fits too, and the held ending's own next token always does, so no mask is ever empty.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from constrained_gen.engines.contract import Row
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.rules import Rules

Ranking = Callable[[Row, int], list[int]]
"""The best-scoring ids of a mask, at most so many, best first."""
Endings = Callable[[int], bytes | None]


class Step(NamedTuple):
    """What was decided at one history."""

    endings: Endings
    held_next: tuple[int, bytes] | None  # the held ending's first token, and the rest of it
    shaped: bool  # whether the model's favourite was banned


class Budget(ABC):
    """Serves the rows of one call that share `rules`. Its records are keyed by history."""

    def __init__(self, rules: Rules, limit: float):
        self._rules, self._limit = rules, limit
        self._speller = rules.ids.speller
        self._steps: dict[int, Step] = {}
        self.idle_until: float = -1  # rows of up to this many tokens need no look at all

    def is_near(self, cursor: Cursor) -> bool:
        """Whether `restrict` may have something to do."""
        room = self._room(cursor)
        return room >= -1 and not self._is_far(cursor, room) and not cursor.ended

    def _room(self, cursor: Cursor) -> float:
        """The tokens left for an ending, once the next token and EOS are set aside."""
        return self._limit - len(cursor.tokens) - 2

    def restrict(self, cursor: Cursor, row: Row, ranking: Ranking) -> None:
        room = self._room(cursor)
        whole = row.copy()
        row &= self._rules.ids.text_bits
        endings = self._keep_fitting(cursor, row, room, lambda _, count: ranking(whole, count))
        row |= whole & self._rules.ids.eos_bits

        held, held_next = self._held(cursor), None
        if held and self._speller.count(held) <= room + 1:
            held_next = self._speller.first(held)
            row |= self._rules.ids.bits([held_next[0]]) & whole
        if not row.any():  # the row was led here from outside, or no ending is known
            row[:] = whole
        shaped = (row != whole).any() and not _has(row, ranking(whole, 1)[0])
        self._steps[hash(tuple(cursor.tokens))] = Step(endings, held_next, bool(shaped))

    def shaped(self, tokens: Sequence[int]) -> bool:
        """Whether the model's favourite token was banned anywhere along `tokens`."""
        if not self._steps:
            return False
        steps = (self._steps.get(hash(tuple(tokens[:count]))) for count in range(len(tokens)))
        return any(step.shaped for step in steps if step)

    def _held(self, cursor: Cursor) -> bytes | None:
        """The ending for which the last token was allowed."""
        tokens = cursor.tokens
        step = self._steps.get(hash(tuple(tokens[:-1]))) if tokens else None
        if step is None:
            return self._ending(cursor) if tokens else None
        found = [step.endings(tokens[-1])]
        if step.held_next and step.held_next[0] == tokens[-1]:
            found.append(step.held_next[1])
        return min(found, key=self._cost)

    def _cost(self, ending: bytes | None) -> float:
        return math.inf if ending is None else self._speller.count(ending)

    def _fits(self, ending: bytes | None, room: float) -> bool:
        if ending is not None and len(ending) <= room and self._speller.has_bytes(ending):
            return True
        return self._cost(ending) < room + 1

    @abstractmethod
    def _is_far(self, cursor: Cursor, room: float) -> bool:
        """Whether every token is known to fit, without a look at any."""

    @abstractmethod
    def _keep_fitting(self, cursor: Cursor, row: Row, room: float, ranking: Ranking) -> Endings:
        """Clear the tokens after which no ending is known to fit in `room` tokens."""

    @abstractmethod
    def _ending(self, cursor: Cursor) -> bytes | None:
        """An ending found afresh."""

    @abstractmethod
    def least(self) -> float:
        """A budget that is enough, EOS included; infinite if no output was found."""


def _has(row: Row, token: int) -> bool:
    return bool(row[token >> 5] >> (token & 31) & 1)
