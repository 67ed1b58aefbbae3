"""The budget of one grammar.

Each row always holds an ending that fits the tokens left. A token stays allowed if the ending
after it fits too, and the held ending's own next token always does, so no mask is ever empty.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.state import Budget, GrammarState, Ranking
from constrained_gen.grammar.tokens import TokenGrammar

Endings = Callable[[int], bytes | None]


class Step(NamedTuple):
    """What was decided at one history."""

    endings: Endings
    held_next: tuple[int, bytes] | None  # the held ending's first token, and the rest of it


class EndingBudget(Budget):
    def __init__(self, grammar: TokenGrammar, limit: float, output: bytes | None):
        super().__init__(limit)
        self._grammar, self._speller = grammar, grammar.ids.speller
        self._output = output  # a whole text, if one was found
        self._steps: dict[int, Step] = {}

    def narrow(self, state: GrammarState, row: TokenBitmask, ranking: Ranking) -> None:
        room = self._room(state)
        whole = row.copy()
        row &= self._grammar.ids.text_bits
        endings = self._keep_fitting(state, row, room, lambda _, count: ranking(whole, count))
        row |= whole & self._grammar.ids.eos_bits

        held, held_next = self._held(state), None
        if held and self._speller.count(held) <= room + 1:
            held_next = self._speller.first(held)
            row |= self._grammar.ids.bits([held_next[0]]) & whole
        self._steps[hash(tuple(state.tokens))] = Step(endings, held_next)

    def _held(self, state: GrammarState) -> bytes | None:
        """The ending for which the last token was allowed."""
        tokens = state.tokens
        if not tokens:  # the speller does not know how SentencePiece reads a first token
            return None if self._grammar.ids.as_first else self._output
        step = self._steps.get(hash(tuple(tokens[:-1])))
        if step is None:
            return self._ending(state)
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
    def _keep_fitting(
        self, state: GrammarState, row: TokenBitmask, room: float, ranking: Ranking
    ) -> Endings:
        """Clear the tokens after which no ending is known to fit in `room` tokens."""

    @abstractmethod
    def _ending(self, state: GrammarState) -> bytes | None:
        """An ending found afresh."""
