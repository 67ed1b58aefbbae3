"""A reply compiled for a model: a grammar and a budget for each way in which a prompt can end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.budget.endings import ExactBudget
from constrained_gen.grammar.budget.planner import BudgetPlanner, Prompt
from constrained_gen.grammar.state import Budget, GrammarState, Ranking
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.masks.bits import put
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.structural.arguments import DISTINCT_TOKENS
from constrained_gen.structural.layout import Mode, ReplyLayout, fixed_texts, mode_after
from constrained_gen.structural.matcher import ReplyGrammar, ReplyMatcher, ReplyState
from constrained_gen.structural.tables import TokenTables
from constrained_gen.vocabulary import Stops, Vocabulary, per_vocabulary

_MARGIN = 2 * DISTINCT_TOKENS + 8  # tokens; closer to the limit, a table may judge otherwise


class ReplyModes:
    """A planner for each `Mode`. A tag whose id lies past the model's head is spelt as text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        spec: ReplySpec,
        engine: str,
        stops: Stops,
        width: int,
        source: Source | None = None,
    ):
        self.spec = spec
        eos = [name for name, token in spec.tags if token in stops.eos]
        for name in eos:
            if any(name in text for text in fixed_texts(spec, required_only=True)):
                raise ConstraintError(
                    f"{name!r} is an EOS token, so it cannot be part of a tag: generation would "
                    "stop there. Pass eos_token_id= without it, or use another tag."
                )
        self.names = {token: name.encode() for name, token in spec.tags if name not in eos}
        tags = {name: token for name, token in spec.tags if token in self.names and token < width}
        inner_ids = token_classes(vocabulary, stops, width, frozenset(), True)
        self.ids = token_classes(vocabulary, stops, width, frozenset(tags.values()), True)
        self._new_layout = partial(ReplyLayout, spec, engine, inner_ids, source, eos)
        self.layout = self._new_layout(tags)
        cap = spec.thinking.max_tokens if spec.thinking else None
        grammars = self._grammars(self.layout, math.inf if cap is None else cap)
        self.planners = {mode: ReplyPlanner(self, grammar) for mode, grammar in grammars.items()}

    def planner(self, prefill: bytes) -> ReplyPlanner:
        """The one for a prompt that is not known yet, or for replies that go on from `prefill`."""
        replying = self.planners[Mode.REPLYING]
        if not prefill:
            return self.planners.get(Mode.UNDECIDED, replying)
        return ReplyPlanner(self, replace(replying.reply_grammar, prefill=prefill))

    @cached_property
    def for_text(self) -> dict[Mode, ReplyGrammar]:
        """Grammars for text, in which tags are spelt out and tokens cannot be counted."""
        return self._grammars(self._new_layout({}, for_text=True), math.inf)

    def _grammars(self, layout: ReplyLayout, cap: float) -> dict[Mode, ReplyGrammar]:
        shared = self.ids, self.names, cap, TokenTables(layout.automaton, self.ids)
        starts = layout.starts.items()
        return {mode: ReplyGrammar(layout.automaton.at(stage), *shared) for mode, stage in starts}


shared_modes = per_vocabulary(32)(ReplyModes)


class ReplyPlanner(BudgetPlanner):
    """Its figures hold for every mode, since they are asked for before a prompt is seen."""

    def __init__(self, modes: ReplyModes, grammar: ReplyGrammar):
        super().__init__(grammar, modes.ids)
        self.modes, self.reply_grammar = modes, grammar

    def for_prompt(self, prompt: Prompt) -> ReplyPlanner:
        modes = self.modes
        if self.reply_grammar.prefill:
            return self
        return modes.planners[mode_after(prompt, modes.spec, self.ids.vocabulary, modes.names)]

    def new_state(self, budget: Budget | None) -> GrammarState:
        return ReplyState(self.grammar, budget)

    def budget(self, limit: float, output: bytes | None = None) -> Budget:
        return ReplyBudget(self.reply_grammar, limit)

    def check_spelling(self, options: Sequence[str]) -> None:
        layout, thinking = self.modes.layout, self.modes.spec.thinking
        if layout.answer:
            layout.answer.planner.check_spelling(options)
        if thinking and not self.ids.counter.complete and self._least == math.inf:
            raise ConstraintError(
                f"The tokenizer cannot spell the tag {thinking.end!r}. Pass the tags that the "
                "model was trained with to Thinking."
            )

    def enough(self) -> int:
        return int(self._least)

    @property
    def _has_output(self) -> bool:
        answer = self.modes.layout.answer
        return answer is None or answer.output is not None

    @cached_property
    def _least(self) -> float:
        planners = [self] if self.reply_grammar.prefill else self.modes.planners.values()
        return max(planner.budget(math.inf).least() for planner in planners)


class ReplyBudget(Budget):
    """Tables give the cost of tokens outside parts. A part has a budget of its own."""

    def __init__(self, grammar: ReplyGrammar, limit: float):
        super().__init__(limit)
        self._grammar, self._ids = grammar, grammar.ids
        self._parts: dict[int, Budget] = {}
        self._endings: dict[int, bytes] = {}  # of arguments in a style, by history

    def admits(self, state: GrammarState) -> bool:
        matcher = _matcher(state)
        if (part := matcher.part) is None:
            if matcher.state and matcher.is_in_run:
                return matcher.state.cost <= self._room(state) + 1
            return matcher.cost + _MARGIN <= self._room(state)
        if (key := matcher.part_key) not in self._parts:
            self._part(state)
        budget = self._parts[key]
        if len(part.tokens) <= budget.idle_until + 1:
            return True
        # A budget that searches for endings keeps other tokens in a bitmask than it admits.
        return isinstance(budget, ExactBudget) and budget.admits(part)

    def is_far(self, state: GrammarState) -> bool:
        matcher, room = _matcher(state), self._room(state)
        table, part = matcher.table(), self._part(state)
        return (
            (table is None or table.worst <= room - _distinct_cost(matcher))
            and not any(cost > room for cost in matcher.exact_costs.values())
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
            kept |= table.fitting(room - _distinct_cost(matcher), self._ids)
        for token, cost in matcher.exact_costs.items():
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
        """In styled arguments, the next token of an ending that fits. The ending's rest is kept,
        since one that is found afresh at the next step might take more tokens."""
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


def _distinct_cost(matcher: ReplyMatcher) -> float:
    """What keys and items that must differ may add to the costs in a table."""
    state, arguments = matcher.current.state, matcher.current.arguments
    if not (state and arguments and arguments.cursor.is_sensitive):
        return 0
    return max(0, matcher.cost - state.cost + DISTINCT_TOKENS)


def _matcher(state: GrammarState) -> ReplyMatcher:
    assert isinstance(state.matcher, ReplyMatcher)
    return state.matcher
