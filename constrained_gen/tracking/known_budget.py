"""The budget of a schema, a regex or a choice."""

from __future__ import annotations

import math

from constrained_gen.engines.contract import Row
from constrained_gen.engines.guards import GuardedMatcher
from constrained_gen.engines.lookahead import look_ahead
from constrained_gen.engines.token_groups import spellings
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.position import Position
from constrained_gen.tracking.budget import Ranking
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.held_endings import Endings, HeldEndings
from constrained_gen.tracking.rules import Rules

_MARGIN = 32  # a search for distinct items may find a longer ending on the next step


class KnownBudget(HeldEndings):
    """Every token is judged, and scores play no part."""

    def __init__(self, rules: Rules, limit: float, output: bytes | None, language: Language):
        super().__init__(rules, limit, output)
        self._language = language
        self._positions: dict[int, Position | None] = {}
        self._spellings = spellings(rules.ids.vocabulary)
        self._first_spellings = spellings(rules.ids.vocabulary, first=bool(rules.ids.as_first))
        if self._speller.complete:
            deepest = language.depth_limit if language.nests_freely else language.height
            self.idle_until = limit - 2 - language.worst_ending(int(deepest))

    def is_far(self, cursor: Cursor) -> bool:
        if not self._speller.complete:
            return False
        matcher, room = cursor.matcher, self._room(cursor)
        if self._language.nests_freely and isinstance(matcher, GuardedMatcher):
            depth = matcher.depth + self._spellings.most_brackets
            if room >= self._language.worst_ending(depth):
                return True
        if len(cursor.tokens) <= self.idle_until:
            return True
        # A guard has already looked at every token.
        outlook = matcher.outlook if cursor.tokens and isinstance(matcher, GuardedMatcher) else None
        return outlook is not None and room >= outlook.longest + _MARGIN

    def _keep_fitting(self, cursor: Cursor, row: Row, room: float, ranking: Ranking) -> Endings:
        matcher, tokens = cursor.matcher, cursor.tokens
        outlook = matcher.outlook if tokens and isinstance(matcher, GuardedMatcher) else None
        if outlook is None:
            position = self._position(tokens)
            if position is None:
                return lambda token: None
            spelt = self._spellings if tokens else self._first_spellings
            outlook = look_ahead(self._language, position, spelt, row)
        outlook.restrict(row, lambda ending: self._fits(ending, room))
        return outlook.ending

    def _ending(self, cursor: Cursor) -> bytes | None:
        position = self._position(cursor.tokens)
        return position.finish() if position else None

    def _position(self, tokens: list[int]) -> Position | None:
        ids = self._rules.ids
        parent = self._positions.get(hash(tuple(tokens[:-1]))) if tokens else None
        if parent is None:
            text = b"".join(ids.spelling(token, not index) for index, token in enumerate(tokens))
            position = self._language.start().feed(text)
        else:
            position = parent.feed(ids.spelling(tokens[-1], first=len(tokens) == 1))
        self._positions[hash(tuple(tokens))] = position
        return position

    def least(self) -> float:
        start = self._language.start()
        if start.state.completion == b"":
            return 1
        allowed = self._rules.first_mask
        outlook = look_ahead(self._language, start, self._first_spellings, allowed)
        return 2 + min(map(self._cost, outlook.endings_in(allowed)), default=math.inf)
