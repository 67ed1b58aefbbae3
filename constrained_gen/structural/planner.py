"""A reply compiled for a model: a grammar and a planner for each way in which a prompt can end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.budget.planner import BudgetPlanner, Prompt
from constrained_gen.grammar.state import Budget, GrammarState
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.structural.budget import ReplyBudget
from constrained_gen.structural.layout import Mode, ReplyLayout, fixed_texts, mode_after
from constrained_gen.structural.matcher import ReplyContext, ReplyGrammar, ReplyState
from constrained_gen.structural.stages import Tags
from constrained_gen.structural.tables import TokenTables
from constrained_gen.structural.transitions import Exits
from constrained_gen.vocabulary import Stops, Vocabulary, per_vocabulary


class CompiledReply:
    """What the modes share. A tag whose id lies past the model's head is spelt as text."""

    def __init__(
        self,
        spec: ReplySpec,
        vocabulary: Vocabulary,
        engine: str,
        stops: Stops,
        width: int,
        source: Source | None = None,
    ):
        self.spec, self._engine, self._source = spec, engine, source
        self._stops, self._width = stops, width
        self._eos = [name for name, token in spec.tags if token in stops.eos]
        for name in self._eos:
            if any(name in text for text in fixed_texts(spec, required_only=True)):
                raise ConstraintError(
                    f"{name!r} is an EOS token, so it cannot be part of a tag: generation would "
                    "stop there. Pass eos_token_id= without it, or use another tag."
                )
        self.names = {token: name.encode() for name, token in spec.tags if name not in self._eos}
        tags = {name: token for name, token in spec.tags if token in self.names and token < width}
        self._inner_ids = token_classes(vocabulary, stops, width, frozenset(), True)
        self.ids = token_classes(vocabulary, stops, width, frozenset(tags.values()), True)
        self.layout = ReplyLayout(
            spec, engine, self._inner_ids, source, Tags(tags, self._inner_ids.speller, self._eos)
        )
        cap = spec.thinking.max_tokens if spec.thinking else None
        grammars = self._grammars(self.layout, math.inf if cap is None else cap)
        self.planners = {mode: ReplyPlanner(self, grammar) for mode, grammar in grammars.items()}

    @property
    def planner(self) -> ReplyPlanner:
        """The one for a prompt that is not known yet."""
        return self.planners.get(Mode.UNDECIDED) or self.planners[Mode.REPLYING]

    def with_source(self, source: Source) -> CompiledReply:
        settings = self._engine, self._stops, self._width
        return CompiledReply(self.spec, self.ids.vocabulary, *settings, source)

    @cached_property
    def for_text(self) -> dict[Mode, ReplyGrammar]:
        """Grammars for text, in which tags are spelt out and tokens cannot be counted."""
        layout = ReplyLayout(
            self.spec,
            self._engine,
            self._inner_ids,
            self._source,
            Tags({}, self._inner_ids.speller, self._eos),
            True,
        )
        return self._grammars(layout, math.inf)

    def _grammars(self, layout: ReplyLayout, cap: float) -> dict[Mode, ReplyGrammar]:
        exits = Exits(layout.automaton, self.ids.vocabulary)
        context = ReplyContext(self.ids, self.names, cap, TokenTables(self.ids), exits)
        starts = layout.starts.items()
        return {mode: ReplyGrammar(layout.automaton.at(stage), context) for mode, stage in starts}


class ReplyPlanner(BudgetPlanner):
    """Its figures hold for every mode, since they are asked for before a prompt is seen."""

    def __init__(self, reply: CompiledReply, grammar: ReplyGrammar):
        super().__init__(grammar, reply.ids)
        self.reply, self.reply_grammar = reply, grammar

    def for_prompt(self, prompt: Prompt) -> ReplyPlanner:
        reply = self.reply
        if self.reply_grammar.prefill:
            return self
        return reply.planners[mode_after(prompt, reply.spec, reply.ids.vocabulary, reply.names)]

    def after(self, prefill: bytes) -> ReplyPlanner:
        """The planner of replies that go on from that text."""
        grammar = self.reply.planners[Mode.REPLYING].reply_grammar
        return ReplyPlanner(self.reply, ReplyGrammar(grammar.start, grammar.context, prefill))

    def with_source(self, source: Source) -> ReplyPlanner:
        return self.reply.with_source(source).planner

    def new_state(self, budget: Budget | None) -> GrammarState:
        return ReplyState(self.grammar, budget)

    def budget(self, limit: float, output: bytes | None = None) -> Budget:
        return ReplyBudget(self.reply_grammar, limit)

    def check_spelling(self, options: Sequence[str]) -> None:
        layout, thinking = self.reply.layout, self.reply.spec.thinking
        if layout.answer:
            layout.answer.planner.check_spelling(options)
        if thinking and not self.ids.speller.complete and self._least == math.inf:
            raise ConstraintError(
                f"The tokenizer cannot spell the tag {thinking.end!r}. Pass the tags that the "
                "model was trained with to Thinking."
            )

    def enough(self) -> int:
        return int(self._least)

    @property
    def _has_output(self) -> bool:
        answer = self.reply.layout.answer
        return answer is None or answer.output is not None

    @cached_property
    def _least(self) -> float:
        planners = [self] if self.reply_grammar.prefill else self.reply.planners.values()
        return max(planner.budget(math.inf).least() for planner in planners)


@per_vocabulary(32)
def reply_planner(
    vocabulary: Vocabulary, spec: ReplySpec, engine: str, stops: Stops, width: int
) -> ReplyPlanner:
    return CompiledReply(spec, vocabulary, engine, stops, width).planner
