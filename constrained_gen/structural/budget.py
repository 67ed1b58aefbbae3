"""The budget of a reply: tables give the cost of tokens outside parts; a part has its own."""

from __future__ import annotations

import math

from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.state import Budget, GrammarState, Ranking
from constrained_gen.masks.bits import put
from constrained_gen.structural.arguments import DISTINCT_TOKENS
from constrained_gen.structural.matcher import ReplyGrammar, ReplyMatcher


class ReplyBudget(Budget):
    def __init__(self, grammar: ReplyGrammar, limit: float):
        super().__init__(limit)
        self._grammar, self._ids = grammar, grammar.context.ids
        self._parts: dict[int, Budget] = {}
        self._endings: dict[int, bytes] = {}  # of arguments in a style, by history

    def is_far(self, state: GrammarState) -> bool:
        matcher, room = _matcher(state), self._room(state)
        table, part = matcher.table(), self._part(state)
        return (
            (table is None or table.worst <= room - _surcharge(matcher))
            and not any(cost > room for cost in matcher.verdicts.values())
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
        if table:
            kept |= table.fitting(room - _surcharge(matcher), self._ids)
        for token, cost in matcher.verdicts.items():
            put(kept, token, cost <= room)
        if (held := self._held_token(matcher, room)) is not None:
            put(kept, held, True)
        row &= kept

    def ending_tokens(self, state: GrammarState) -> float:
        matcher = _matcher(state)
        # A matcher's cost is only an estimate inside a grammar whose endings are searched for.
        part = self._part(state) if matcher.current.position else None
        return matcher.cost + (part[0].ending_tokens(part[1]) if part else 0)

    def _held_token(self, matcher: ReplyMatcher, room: float) -> int | None:
        """The next of an ending that fits. One found afresh after it might take more tokens."""
        current = matcher.current
        if current.arguments is None:
            return None
        stage, cursor = current.arguments
        endings = filter(None, (self._endings.get(current.key), cursor.ending))
        ending = min(endings, key=stage.tags.count, default=None)
        after = self._grammar.start.automaton.cost(stage.next)
        if ending is None or stage.tags.count(ending) + after > room + 1:
            return None
        token, rest = stage.tags.first(ending)
        self._endings[hash((current.key, token))] = rest
        return token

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
        if self._grammar.prefill:
            return self._grammar.matcher().cost + 1
        if start.accepting or not self._ids.vocabulary.openings:
            return start.cost + 1
        # A first token may read differently, which only the table knows.
        table = self._grammar.matcher().table()
        assert table is not None
        return (table.best if table.best < math.inf else start.cost) + 2


def _surcharge(matcher: ReplyMatcher) -> float:
    """What keys and items that must differ may add to the costs in a table."""
    state, arguments = matcher.current.state, matcher.current.arguments
    if not (state and arguments and arguments.cursor.is_sensitive):
        return 0
    return max(0, matcher.cost - state.cost + DISTINCT_TOKENS)


def _matcher(state: GrammarState) -> ReplyMatcher:
    assert isinstance(state.matcher, ReplyMatcher)
    return state.matcher
