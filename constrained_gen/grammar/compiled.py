"""A constraint, compiled for one vocabulary."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends import compile_grammar
from constrained_gen.grammar.backends.base import Grammar
from constrained_gen.grammar.budget.planner import BudgetPlanner, Prompt, planner_for
from constrained_gen.grammar.outputs import Outputs, PlainOutputs
from constrained_gen.grammar.state import GrammarState
from constrained_gen.grammar.structural.outputs import ReplyOutputs
from constrained_gen.grammar.structural.planner import ReplyPlanner, reply_planner
from constrained_gen.grammar.structural.prefill import output_in
from constrained_gen.grammar.structural.spec import Calling, ReplySpec, Thinking
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.schema.specs import ChoiceSpec, Spec
from constrained_gen.vocabulary import Stops, Vocabulary

_WIDTHS = 8  # of heads, for which tables are kept


class CompiledConstraint:
    """Immutable, and safe to share between threads. `width` is that of the model's head, if known.

    Raises `ConstraintError` for what cannot be enforced, or what the tokenizer cannot spell.
    """

    def __init__(
        self,
        spec: Spec | ReplySpec,
        vocabulary: Vocabulary,
        engine: str,
        stops: Stops,
        width: int | None,
        backend: Grammar | None = None,
    ):
        self.spec, self.vocabulary, self.engine = spec, vocabulary, engine
        self.stops, self.width = stops, width
        self._backend = backend  # once compiled; a reply has several, in its planner
        self._planners: dict[int, BudgetPlanner] = {}
        answer = spec.answer if isinstance(spec, ReplySpec) else spec
        self._planner().check_spelling(answer.options if isinstance(answer, ChoiceSpec) else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.vocabulary, self.engine, self.stops, self.width)

    @property
    def is_structural(self) -> bool:
        """Whether replies may hold a thinking block or tool calls."""
        return isinstance(self.spec, ReplySpec)

    @property
    def thinking(self) -> Thinking | None:
        return self.spec.thinking if isinstance(self.spec, ReplySpec) else None

    @property
    def asks_to_think(self) -> bool:
        """Whether the chat template's switch for thinking is to be on."""
        return isinstance(self.spec, ReplySpec) and self.spec.asks_to_think

    @property
    def calling(self) -> Calling | None:
        return self.spec.calling if isinstance(self.spec, ReplySpec) else None

    @cached_property
    def tools(self) -> list[dict[str, Any]] | None:
        """As chat templates take them."""
        return [tool.listing() for tool in self.calling.offered] if self.calling else None

    @cached_property
    def outputs(self) -> Outputs:
        """Parses what was written under the constraint."""
        planner = self._planner()
        if isinstance(self.spec, ReplySpec):
            assert isinstance(planner, ReplyPlanner)
            return ReplyOutputs(self.spec, planner, self.stops.eos)
        return PlainOutputs(self.spec, planner, self.stops.eos)

    def min_tokens(self) -> int:
        """A budget that is enough, EOS included."""
        return self._planner().min_tokens()

    def enough_tokens(self) -> int:
        """Another that is enough: larger, and far quicker to find."""
        return self._planner().enough()

    def check_budget(self, max_new_tokens: int) -> None:
        """Raises `BudgetTooSmall` unless a complete output fits."""
        self._planner().check_budget(max_new_tokens)

    def new_states(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None, width: int | None = None
    ) -> list[GrammarState]:
        """A state at the start of each prompt's reply, for scores of that width."""
        planners = [self._planner(width).for_prompt(prompt) for prompt in prompts]
        limit = max_new_tokens
        budgets = {one: None if limit is None else one.budget(limit) for one in set(planners)}
        return [planner.new_state(budgets[planner]) for planner in planners]

    def for_model(self, vocabulary: Vocabulary, stops: Stops, width: int) -> CompiledConstraint:
        """The same constraint for a model with this head and these EOS ids."""
        shared = vocabulary is self.vocabulary
        if not shared and vocabulary.tokens != self.vocabulary.tokens:
            raise ConstraintError(
                "The constraint was built from another tokenizer, or before tokens were added. "
                "Build it again from this one."
            )
        if shared and (stops, width) == (self.stops, self.width):
            return self
        backend = self._backend if shared else None  # a batch shares one vocabulary's tables
        return CompiledConstraint(self.spec, vocabulary, self.engine, stops, width, backend)

    def after(self, prefill: str) -> CompiledConstraint:
        """The constraint for the rest of a reply that begins with `prefill`. Values are the whole.

        Plain words that only lead up to the output change nothing. Raises `ConstraintError` if
        the output has begun and cannot go on.
        """
        spec = self.spec
        if not isinstance(spec, ReplySpec):
            spec = ReplySpec(spec, None, None, ())
        # The template has written any lead already.
        spec = replace(spec, lead="")
        settings = self.vocabulary, self.engine, self.stops, self.width
        planner = CompiledConstraint(spec, *settings)._planner()
        assert isinstance(planner, ReplyPlanner)
        begun = output_in(prefill, planner.reply)
        if not begun and not (isinstance(self.spec, ReplySpec) and self.spec.lead):
            return self
        return CompiledConstraint(replace(spec, prefill=begun), *settings)

    def _planner(self, width: int | None = None) -> BudgetPlanner:
        spec, vocabulary, stops = self.spec, self.vocabulary, self.stops
        width = width or self.width or max(len(vocabulary), max(stops.eos) + 1)
        if planner := self._planners.get(width):
            return planner
        if isinstance(spec, ReplySpec):
            whole = reply_planner(vocabulary, replace(spec, prefill=""), self.engine, stops, width)
            planner = whole.after(spec.prefill.encode()) if spec.prefill else whole
        else:
            self._backend = self._backend or compile_grammar(vocabulary, spec, self.engine)
            ids = token_classes(vocabulary, stops, width)
            planner = planner_for(vocabulary, self._backend, ids)
        if len(self._planners) >= _WIDTHS:
            self._planners = {}
        return self._planners.setdefault(width, planner)
