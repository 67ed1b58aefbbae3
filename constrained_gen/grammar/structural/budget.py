"""The budget of a reply: tables give the cost of tokens outside parts; a part has its own."""

from __future__ import annotations

import math

from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.state import Budget, GrammarState, Ranking
from constrained_gen.grammar.structural.matcher import ReplyGrammar, ReplyMatcher
from constrained_gen.masks.bits import put


class ReplyBudget(Budget):
    def __init__(self, grammar: ReplyGrammar, limit: float):
        super().__init__(limit)
        self._grammar, self._ids = grammar, grammar.context.ids
        self._parts: dict[int, Budget] = {}

    def is_far(self, state: GrammarState) -> bool:
        matcher, room = _matcher(state), self._room(state)
        table, part = matcher.table(), self._part(state)
        return (
            (table is None or table.worst <= room)
            and all(cost <= room for _, cost in matcher.exits)
            and (part is None or part[0].is_far(part[1]))
        )

    def narrow(self, state: GrammarState, row: TokenBitmask, ranking: Ranking) -> None:
        matcher, room = _matcher(state), self._room(state)
        table, part = matcher.table(), self._part(state)
        kept = row.copy()
        if table:
            kept[:] = 0
            matcher.fill_from_part(kept[: self._ids.vocabulary.words])
            kept &= row & self._ids.text_bits & ~self._ids.bits(table.committing)
            kept |= row & self._ids.eos_bits
        for token, _ in matcher.exits:
            put(kept, token, False)
        if part and kept.any() and not part[0].is_far(part[1]):
            part[0].narrow(part[1], kept, ranking)
        for token, cost in matcher.exits:
            put(kept, token, cost <= room)
        row &= kept | table.fitting(room, self._ids) if table else kept

    def _part(self, state: GrammarState) -> tuple[Budget, GrammarState] | None:
        """The part's budget has what the text before it and after it leaves over."""
        matcher = _matcher(state)
        active = matcher.active_part()
        if active is None:
            return None
        if matcher.part_key not in self._parts:
            before = len(state.tokens) - len(active.state.tokens)
            after = self._grammar.start.automaton.cost(active.part.next)
            self._parts[matcher.part_key] = active.part.inner.budget(self._limit - before - after)
        return self._parts[matcher.part_key], active.state

    def least(self) -> float:
        start = self._grammar.start
        if start.accepting or not self._ids.vocabulary.openings:
            return start.cost + 1
        # A first token may read differently, which only the table knows.
        table = self._grammar.matcher().table()
        assert table is not None
        return (table.best if table.best < math.inf else start.cost) + 2


def _matcher(state: GrammarState) -> ReplyMatcher:
    assert isinstance(state.matcher, ReplyMatcher)
    return state.matcher
