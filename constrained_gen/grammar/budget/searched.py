"""The budget of a grammar whose language is not known, such as a Lark grammar."""

from __future__ import annotations

from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.budget.ending_search import LONGEST, completes, search_ending
from constrained_gen.grammar.budget.endings import EndingBudget, Endings
from constrained_gen.grammar.state import GrammarState, Ranking


class SearchedBudget(EndingBudget):
    """Endings are searched for, and only after the best-scoring tokens.

    The favourite is checked on every step. The others go unchecked while `MARGIN` is left.
    """

    MARGIN = 48
    _ENOUGH, _TRIED = 24, 64

    def is_far(self, state: GrammarState) -> bool:
        return False

    def _keep_fitting(
        self, state: GrammarState, row: TokenBitmask, room: float, ranking: Ranking
    ) -> Endings:
        held = self._held(state) if state.tokens else self._output
        if held is None:
            held = self._ending(state)
        favourite = ranking(row, 1)[0]
        found = {favourite: self._ending_after(state, favourite, held, room)}
        safe = found[favourite] is not None or favourite in self._grammar.ids.eos
        if held is None or (safe and self._fits(held, room - self.MARGIN - len(held))):
            return found.get
        tried = ranking(row, self._TRIED)
        if held and self._speller.count(held) <= room + 1:
            token, rest = self._speller.first(held)
            if state.tokens or token not in self._grammar.ids.as_first:
                found[token] = rest
        for token in tried:
            if sum(ending is not None for ending in found.values()) < self._ENOUGH:
                found[token] = found.get(token) or self._ending_after(state, token, held, room)
        row &= self._grammar.ids.bits(
            [token for token, ending in found.items() if ending is not None]
        )
        return found.get

    def _ending(self, state: GrammarState) -> bytes | None:
        return search_ending(state.matcher, self._grammar)

    def admits(self, state: GrammarState) -> bool:
        return self._output is None or super().admits(state)

    def _ending_within(self, state: GrammarState, room: float) -> bytes | None:
        return self._search(state, self._known(state, len(state.tokens) - 1), room)

    def _ending_after(
        self, state: GrammarState, token: int, held: bytes | None, room: float
    ) -> bytes | None:
        state.append(token)
        try:
            return None if state.is_finished or room < 0 else self._search(state, held, room)
        finally:
            state.rollback(1)

    def _search(self, state: GrammarState, held: bytes | None, room: float) -> bytes | None:
        """An ending that fits. `held` is the one from before the last token."""
        if self._fits(known := state.matcher.ending, room):
            return known
        data = self._grammar.ids.spelling(state.tokens[-1], first=len(state.tokens) == 1)
        for guess in () if held is None else (b"", held.removeprefix(data), held):
            if self._fits(guess, room) and completes(state.matcher, self._grammar, guess):
                return guess
        # The walk may loop for a while before its result is cut short.
        longest = int(min(LONGEST, 8 * room + 2 * len(held or b"") + 32))
        ending = search_ending(state.matcher, self._grammar, longest)
        return ending if self._fits(ending, room) else None

    def least(self) -> float:
        text = self._output
        # SentencePiece drops a first space, so such a text needs one more.
        return 1 + self._cost(text) + bool(text and text[:1] == b" " and self._grammar.ids.openings)
