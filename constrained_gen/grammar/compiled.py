"""A constraint, compiled for one vocabulary."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar.backends import compile_grammar
from constrained_gen.grammar.backends.base import Grammar
from constrained_gen.grammar.backends.earley import EarleyGrammar
from constrained_gen.grammar.backends.languages import has_quotes, json_language, source_of
from constrained_gen.grammar.budget.planner import BudgetPlanner, Prompt, planner_for
from constrained_gen.grammar.budget.repetition import RepetitionBudget
from constrained_gen.grammar.outputs import AnswerOutputs, Outputs
from constrained_gen.grammar.state import GrammarState
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.schema import specs
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.vocabulary import Stops, Vocabulary

_WIDTHS = 8  # of heads, for which tables are kept


class CompiledConstraint:
    """Immutable, and safe to share between threads. `width` is that of the model's head, if known.

    Raises `ConstraintError` for what cannot be enforced, or what the tokenizer cannot spell.
    A `ReplySpec` needs the subclass in `structural`, whose `compile_constraint` takes any spec.
    """

    def __init__(
        self,
        spec: specs.Spec | ReplySpec,
        vocabulary: Vocabulary,
        engine: str,
        stops: Stops,
        width: int | None,
        source: str | Source | None = None,
        backend: Grammar | None = None,
    ):
        self.spec, self.vocabulary, self.engine = spec, vocabulary, engine
        self.stops, self.width = stops, width
        self.is_structural = isinstance(spec, ReplySpec)  # replies may hold thinking or tool calls
        reply = spec if isinstance(spec, ReplySpec) else ReplySpec(spec, None, None, ())
        self.reply, self.thinking, self.calling = reply, reply.thinking, reply.calling
        self._source = source_of(source, vocabulary) if isinstance(source, str) else source
        self._backend = backend  # once compiled; a reply has several, in its planner
        self._planners: dict[int, BudgetPlanner] = {}
        options = reply.answer.options if isinstance(reply.answer, specs.ChoiceSpec) else ()
        self._planner().check_spelling(options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, *self.settings, self.source)

    @property
    def settings(self) -> tuple[Vocabulary, str, Stops, int | None]:
        """The arguments after the spec, to compile another spec in the same way."""
        return self.vocabulary, self.engine, self.stops, self.width

    @cached_property
    def backend_name(self) -> str:
        """What runs the answer: `engine`, or "earley" where our own parser stands in for it."""
        if not isinstance(self.reply.answer, specs.LarkSpec | specs.GbnfSpec):
            return self.engine
        grammar = self._backend or compile_grammar(self.vocabulary, self.reply.answer, self.engine)
        return "earley" if isinstance(grammar, EarleyGrammar) else self.engine

    @property
    def source(self) -> str | None:
        """The text that quotes come from."""
        return self._source.text if self._source else None

    @property
    def has_quotes(self) -> bool:
        return bool(self._source or self._schemas_with_quotes)

    @property
    def needs_source(self) -> bool:
        """Whether it has quotes and no source. Until it gets one, a quote is any string."""
        return self._source is None and self.has_quotes

    def with_source(self, text: str) -> CompiledConstraint:
        """The same constraint, with quotes from `text`. The schema's compiled work is shared.

        Raises `ValueError` if it has no quotes or the text is too long, and `UnsupportedSchema` if
        the text lacks a quote that the schema requires.
        """
        if not isinstance(text, str):
            raise TypeError(f"source takes the text to quote from, got {type(text).__name__}.")
        if not self.has_quotes:
            raise ValueError(
                'source= is the text that quotes come from, and there is no cg.Quote or "x-quote" '
                "in the constraint. Add one, or leave source= out."
            )
        if isinstance(self.reply.answer, specs.ParserSpec):
            raise UnsupportedSchema(
                "Cannot enforce 'x-quote' beside a tree of parser objects. Pass the schema alone.",
                "x-quote",
            )
        return type(self)(self.spec, *self.settings, text, self._backend)

    def check_quotes(self) -> None:
        """Raises `UnsupportedSchema` for a quote that no source could make enforceable."""
        for spec in self._schemas_with_quotes:
            if not spec.source_optional:
                json_language(self.vocabulary, spec).check_quotes()

    def check_source(self, decoding: bool = True) -> None:
        """Without a source, decoding a quote raises `ConstraintError`. Other uses only warn."""
        if not self.needs_source:
            return
        remedy = "Pass source= to json_schema() or tool_call(), with the text to quote from."
        if decoding and not all(spec.source_optional for spec in self._schemas_with_quotes):
            raise ConstraintError(f"The constraint has a cg.Quote and no source. {remedy}")
        # One place for all callers, so that a program sees it once.
        warnings.warn(f"With no source, 'x-quote' admits any string. {remedy}", stacklevel=1)

    @cached_property
    def _schemas_with_quotes(self) -> list[specs.JsonSpec]:
        tools = self.calling.offered if self.calling else ()
        schemas = *_schemas(self.reply.answer), *(tool.arguments for tool in tools)
        return [one for one in schemas if has_quotes(one, self.vocabulary)]

    @cached_property
    def tools(self) -> list[dict[str, Any]] | None:
        """As chat templates take them."""
        return [tool.listing() for tool in self.calling.offered] if self.calling else None

    @cached_property
    def outputs(self) -> Outputs:
        """Parses what was written under the constraint."""
        assert not isinstance(self.spec, ReplySpec)
        return AnswerOutputs(self.spec, self._planner(), self.stops.eos)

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
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | None,
        width: int | None = None,
        ends_repetition: bool = False,
    ) -> list[GrammarState]:
        """A state at the start of each prompt's reply, for scores of that width.

        With `ends_repetition`, a row that only repeats itself is closed early.
        """
        self.check_source()
        planners = [self._planner(width).for_prompt(prompt) for prompt in prompts]
        if (limit := max_new_tokens) is None:
            return [planner.new_state(None) for planner in planners]
        cap = (self.thinking and self.thinking.max_tokens) or 0
        budgets = {
            one: RepetitionBudget(one.budget, limit, cap) if ends_repetition else one.budget(limit)
            for one in set(planners)
        }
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
        return type(self)(self.spec, vocabulary, self.engine, stops, width, self._source, backend)

    def _planner(self, width: int | None = None) -> BudgetPlanner:
        width = width or self.width or max(len(self.vocabulary), max(self.stops.eos) + 1)
        if planner := self._planners.get(width):
            return planner
        try:
            planner = self._new_planner(width)
        except RecursionError:  # within our limits too, if the caller's own stack is deep
            raise ConstraintError("The constraint is nested too deeply. Flatten it.") from None
        if len(self._planners) >= _WIDTHS:
            self._planners = {}
        return self._planners.setdefault(width, planner)

    def _new_planner(self, width: int) -> BudgetPlanner:
        spec, vocabulary = self.spec, self.vocabulary
        assert not isinstance(spec, ReplySpec)
        self._backend = self._backend or compile_grammar(vocabulary, spec, self.engine)
        ids = token_classes(vocabulary, self.stops, width)
        return planner_for(self._backend, ids, self._source)


def _schemas(part: object) -> Iterator[specs.JsonSpec]:
    if isinstance(part, specs.JsonSpec):
        yield part
    elif isinstance(part, specs.ParserSpec):
        yield from _schemas(part.root)
    elif isinstance(part, specs.Combination):
        for inner in part.parts:
            yield from _schemas(inner)
