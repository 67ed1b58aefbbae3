"""The budget of a schema, a regex or a choice."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.position import Position
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.checked import CheckedMatcher
from constrained_gen.grammar.backends.lookahead import Lookahead, look_ahead
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.grammar.budget.endings import EndingBudget, Endings
from constrained_gen.grammar.state import GrammarState, Ranking
from constrained_gen.grammar.tokens import TokenGrammar

_MARGIN = 32  # a search for distinct items may find a longer ending on the next step


class ExactBudget(EndingBudget):
    """Every token is judged, and scores play no part."""

    def __init__(
        self, grammar: TokenGrammar, limit: float, output: bytes | None, language: Language
    ):
        super().__init__(grammar, limit, output)
        self._language = language
        self._positions: dict[int, Position | None] = {}
        self._spellings = spellings(grammar.ids.vocabulary)
        self._first_spellings = spellings(grammar.ids.vocabulary, first=bool(grammar.ids.as_first))
        if self._speller.complete:
            deepest = language.depth_limit if language.nests_freely else language.height
            self.idle_until = limit - 2 - language.worst_ending(int(deepest))

    def is_far(self, state: GrammarState) -> bool:
        if not self._speller.complete:
            return False
        matcher, room = state.matcher, self._room(state)
        if self._language.nests_freely and isinstance(matcher, CheckedMatcher):
            depth = matcher.depth + self._spellings.most_brackets
            if room >= self._language.worst_ending(depth):
                return True
        if len(state.tokens) <= self.idle_until:
            return True
        # The matcher's check has already looked at every token.
        lookahead = (
            matcher.lookahead if state.tokens and isinstance(matcher, CheckedMatcher) else None
        )
        return lookahead is not None and room >= lookahead.longest + _MARGIN

    def _keep_fitting(
        self, state: GrammarState, row: TokenBitmask, room: float, ranking: Ranking
    ) -> Endings:
        matcher, tokens = state.matcher, state.tokens
        lookahead = matcher.lookahead if tokens and isinstance(matcher, CheckedMatcher) else None
        if lookahead is None:
            position = self._position(state)
            if position is None:
                return lambda token: None
            spelt = self._spellings if tokens else self._first_spellings
            lookahead = look_ahead(self._language, position, spelt, row)
        lookahead.restrict(row, self._too_long(lookahead, room))
        return lookahead.ending

    def _too_long(self, lookahead: Lookahead, room: float) -> NDArray[np.bool_] | None:
        """Flags for its endings; None if all fit."""
        endings, costs = lookahead.endings, lookahead.notes.get(self._speller)
        if costs is None:
            is_short = lookahead.longest <= room
            if is_short and self._speller.has_bytes(b"".join(filter(None, endings))):
                return None
            costs = lookahead.notes[self._speller] = np.array([*map(self._cost, endings)], float)
        refused = costs >= room + 1
        return refused if np.count_nonzero(refused) > 1 else None

    def _ending(self, state: GrammarState) -> bytes | None:
        # Bounds and the parts of a reply count on the ending that the plain machine finds.
        spelling = self._grammar.ids.spelling
        text = b"".join(spelling(token, not index) for index, token in enumerate(state.tokens))
        positions = self._position(state), self._language.start(relaxed=True).feed(text)
        return min((one.finish() for one in positions if one), key=self._cost, default=None)

    def _ending_within(self, state: GrammarState, room: float) -> bytes | None:
        ending = position.finish() if (position := self._position(state)) else None
        return ending if self._fits(ending, room) else None

    def _position(self, state: GrammarState) -> Position | None:
        """The matcher enforces maximum lengths, so these positions leave them out."""
        histories, spelling = state.histories, self._grammar.ids.spelling
        known = len(state.tokens)
        while known and histories[known] not in self._positions:
            known -= 1
        position = self._positions[histories[known]] if known else self._start()
        if known < len(state.tokens):
            new = enumerate(state.tokens[known:], known)
            text = b"".join([spelling(token, not index) for index, token in new])
            position = self._positions[histories[-1]] = position and position.feed(text)
        return position

    def _start(self) -> Position:
        return self._language.start(relaxed=True, tabulated=True)

    def least(self) -> float:
        start = self._start()
        if start.state.completion == b"":
            return 1
        allowed = self._grammar.first_mask
        lookahead = look_ahead(self._language, start, self._first_spellings, allowed)
        return 2 + min(map(self._cost, lookahead.endings_in(allowed)), default=math.inf)
