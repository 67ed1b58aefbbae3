"""A grammar inside a reply. A tool's is compiled only when the model calls that tool."""

from __future__ import annotations

from functools import cached_property

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends import compile_grammar
from constrained_gen.grammar.backends.languages import has_quotes
from constrained_gen.grammar.budget.planner import BudgetPlanner, planner_for
from constrained_gen.grammar.budget.searched import SearchedBudget
from constrained_gen.grammar.state import Budget, GrammarState
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.simple_instance import plain_output
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.schema.tools import Tool, blaming
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_LARGE = 20_000  # characters; llguidance compiles every schema below this that we can read


class InnerGrammar:
    """The answer's grammar."""

    tool: str | None = None

    def __init__(self, spec: Spec, engine: str, ids: TokenClasses, source: Source | None):
        self._spec, self._engine, self._ids = spec, engine, ids
        quotes = source and isinstance(spec, JsonSpec) and has_quotes(spec, ids.vocabulary)
        self._source = source if quotes else None

    @cached_property
    def planner(self) -> BudgetPlanner:
        grammar = compile_grammar(self._ids.vocabulary, self._spec, self._engine)
        planner = planner_for(self._ids.vocabulary, grammar, self._ids)
        return planner.with_source(self._source) if self._source else planner

    @cached_property
    def output(self) -> bytes | None:
        """A short whole text, if one is known."""
        return self.planner.output

    @cached_property
    def starts(self) -> bytes:
        """The bytes that may come first."""
        matcher, found = self.planner.grammar.backend.matcher(), bytearray()
        for byte, step in enumerate(self._ids.vocabulary.byte_ids(bytes(range(256)))):
            if matcher.accept_token(step):
                found.append(byte)
                matcher.rollback(1)
        return bytes(found)

    @cached_property
    def may_be_empty(self) -> bool:
        return self.planner.grammar.backend.matcher().accepting

    @cached_property
    def term(self) -> Term | None:
        """The whole language, for a regex or a choice."""
        language = self.planner.language
        term = language.root.options[0] if language and language.whitespace is None else None
        return term if isinstance(term, Term) else None

    @cached_property
    def cost(self) -> float:
        """The tokens that a whole text takes."""
        return 0 if self.may_be_empty else self._ids.speller.count(self.output or b"")

    def budget(self, limit: float) -> Budget:
        """Its first planned ending is the text that `cost` counted."""
        return self.planner.budget(limit, self.output)

    def cost_after(self, state: GrammarState) -> float:
        """The tokens that are enough to finish a text that has just begun."""
        if (language := self.planner.language) is None:
            return self.cost + SearchedBudget.MARGIN + len(self.output or b"")
        position = language.start().feed(self._ids.vocabulary.decode(state.tokens))
        ending = position.finish() if position else None
        return float("inf") if ending is None else self._ids.speller.count(ending)


class ArgumentsGrammar(InnerGrammar):
    """A tool's grammar. What a budget needs to know of it takes no engine."""

    def __init__(self, tool: Tool, engine: str, ids: TokenClasses, source: Source | None):
        super().__init__(tool.arguments, engine, ids, source)
        self.tool = tool.name
        self.starts, self.may_be_empty, self.term = b"{", False, None
        with blaming(tool.name):
            lazy = engine == "llguidance" and len(tool.arguments.schema) < _LARGE
            lazy = lazy and not self._source
            self.output = _shortest(ids.vocabulary, tool.arguments) if lazy else self.planner.output
            if not ids.speller.has_bytes(self.output or b"") and self.cost == float("inf"):
                raise ConstraintError(
                    f"The tokenizer cannot spell {self.output!r:.60}. Use another model."
                )


@per_vocabulary(4096)
def _shortest(vocabulary: Vocabulary, spec: JsonSpec) -> bytes | None:
    return plain_output(spec) or schema_language(spec).root.text
