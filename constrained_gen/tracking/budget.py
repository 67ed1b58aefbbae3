"""Finishing inside `max_new_tokens`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from constrained_gen.engines.contract import Row
from constrained_gen.masks.bits import has
from constrained_gen.tracking.cursor import Cursor

Ranking = Callable[[Row, int], list[int]]
"""The best-scoring ids of a mask, at most so many, best first."""


class Budget(ABC):
    """Serves the rows of one call that share their rules. Its records are keyed by history."""

    def __init__(self, limit: float):
        self._limit = limit
        self._shaped: dict[int, bool] = {}
        self.idle_until: float = -1  # rows of up to this many tokens need no look at all

    def is_near(self, cursor: Cursor) -> bool:
        """Whether `restrict` may have something to do."""
        return self._room(cursor) >= -1 and not cursor.ended and not self.is_far(cursor)

    def restrict(self, cursor: Cursor, row: Row, ranking: Ranking) -> None:
        whole = row.copy()
        self.narrow(cursor, row, ranking)
        if not row.any():  # the row was led here from outside, or no ending is known
            row[:] = whole
        shaped = (row != whole).any() and not has(row, ranking(whole, 1)[0])
        self._shaped[hash(tuple(cursor.tokens))] = bool(shaped)

    def shaped(self, tokens: Sequence[int]) -> bool:
        """Whether the model's favourite token was banned anywhere along `tokens`."""
        if not any(self._shaped.values()):
            return False
        return any(self._shaped.get(hash(tuple(tokens[:count]))) for count in range(len(tokens)))

    def _room(self, cursor: Cursor) -> float:
        """The tokens left for an ending, once the next token and EOS are set aside."""
        return self._limit - len(cursor.tokens) - 2

    @abstractmethod
    def is_far(self, cursor: Cursor) -> bool:
        """Whether every token is known to fit, without a look at any."""

    @abstractmethod
    def narrow(self, cursor: Cursor, row: Row, ranking: Ranking) -> None:
        """Clear the tokens after which the output is not known to end in time."""

    @abstractmethod
    def least(self) -> float:
        """A budget that is enough, EOS included; infinite if no output was found."""
