"""The budget of one grammar.

Each row always holds an ending that fits the tokens left. A token stays allowed if the ending
after it fits too, and the held ending's own next token always does, so no mask is ever empty.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from constrained_gen.engines.contract import Row
from constrained_gen.tracking.budget import Budget, Ranking
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.rules import Rules

Endings = Callable[[int], bytes | None]


class Step(NamedTuple):
    """What was decided at one history."""

    endings: Endings
    held_next: tuple[int, bytes] | None  # the held ending's first token, and the rest of it


class HeldEndings(Budget):
    def __init__(self, rules: Rules, limit: float, output: bytes | None):
        super().__init__(limit)
        self._rules, self._speller = rules, rules.ids.speller
        self._output = output  # a whole text, if one was found
        self._steps: dict[int, Step] = {}

    def narrow(self, cursor: Cursor, row: Row, ranking: Ranking) -> None:
        room = self._room(cursor)
        whole = row.copy()
        row &= self._rules.ids.text_bits
        endings = self._keep_fitting(cursor, row, room, lambda _, count: ranking(whole, count))
        row |= whole & self._rules.ids.eos_bits

        held, held_next = self._held(cursor), None
        if held and self._speller.count(held) <= room + 1:
            held_next = self._speller.first(held)
            row |= self._rules.ids.bits([held_next[0]]) & whole
        self._steps[hash(tuple(cursor.tokens))] = Step(endings, held_next)

    def _held(self, cursor: Cursor) -> bytes | None:
        """The ending for which the last token was allowed."""
        tokens = cursor.tokens
        if not tokens:  # the speller does not know how SentencePiece reads a first token
            return None if self._rules.ids.as_first else self._output
        step = self._steps.get(hash(tuple(tokens[:-1])))
        if step is None:
            return self._ending(cursor)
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
    def _keep_fitting(self, cursor: Cursor, row: Row, room: float, ranking: Ranking) -> Endings:
        """Clear the tokens after which no ending is known to fit in `room` tokens."""

    @abstractmethod
    def _ending(self, cursor: Cursor) -> bytes | None:
        """An ending found afresh."""
