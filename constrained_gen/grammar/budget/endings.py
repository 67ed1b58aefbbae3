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
from constrained_gen.masks.bits import has, put

Endings = Callable[[int], bytes | None]


class Step(NamedTuple):
    """What was decided at one history."""

    endings: Endings
    held_next: tuple[int, bytes] | None  # the held ending's first token, and the rest of it
    is_lost: bool  # no token was known to fit, so the grammar alone decided


class EndingBudget(Budget):
    judges_tokens = True

    def __init__(self, grammar: TokenGrammar, limit: float, output: bytes | None):
        super().__init__(limit)
        self._grammar, self._speller = grammar, grammar.ids.speller
        self._output = output  # a whole text, if one was found
        self._steps: dict[int, Step] = {}
        self._admitted: dict[int, bytes] = {}  # the endings of tokens that came without a bitmask

    def admits(self, state: GrammarState) -> bool:
        room, history = self._room(state) + 1, state.histories[-1]
        step = self._steps.get(state.histories[-2])
        if step and (step.is_lost or self._fits(self._known(state, len(state.tokens)), room)):
            return True
        ending = self._ending_within(state, room) if room >= 0 else None
        if ending is not None:
            self._admitted[history] = ending
        return ending is not None

    def narrow(self, state: GrammarState, row: TokenBitmask, ranking: Ranking) -> None:
        room = self._room(state)
        whole = row.copy()
        row &= self._grammar.ids.text_bits
        endings = self._keep_fitting(state, row, room, lambda _, count: ranking(whole, count))
        row |= whole & self._grammar.ids.eos_bits

        held, held_next = self._held(state), None
        if held and self._fits(held, room + 1):
            held_next = self._speller.first(held)
            put(row, held_next[0], has(whole, held_next[0]))
        self._steps[state.histories[-1]] = Step(endings, held_next, not row.any())

    def ending_tokens(self, state: GrammarState) -> float:
        return self._cost(self._held(state) if state.tokens else self._output)

    def _held(self, state: GrammarState) -> bytes | None:
        """The ending for which the last token was allowed."""
        if not state.tokens:  # the speller does not know how SentencePiece reads a first token
            return None if self._grammar.ids.as_first else self._output
        known = self._known(state, len(state.tokens))
        return self._ending(state) if known is None else known

    def _known(self, state: GrammarState, count: int) -> bytes | None:
        """The best ending on record after the first `count` tokens."""
        if not count:
            return self._output
        token, found = state.tokens[count - 1], [self._admitted.get(state.histories[count])]
        if step := self._steps.get(state.histories[count - 1]):
            found.append(step.endings(token))
            if step.held_next and step.held_next[0] == token:
                found.append(step.held_next[1])
        endings = dict.fromkeys(ending for ending in found if ending is not None)
        return min(endings, key=self._cost) if len(endings) > 1 else next(iter(endings), None)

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

    @abstractmethod
    def _ending_within(self, state: GrammarState, room: float) -> bytes | None:
        """An ending that fits in `room` tokens, found quickly."""
