"""A grammar inside a reply. A tool's is compiled only when the model calls that tool."""

from __future__ import annotations

from functools import cached_property, lru_cache

from constrained_gen.engines import compile_grammar
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.plain import plain_output
from constrained_gen.schema.regular.terms import Term
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.schema.tools import Tool, blaming
from constrained_gen.tracking.budget import Budget
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.plan import Plan, shared_plan
from constrained_gen.tracking.rules import Emittable
from constrained_gen.tracking.searched_budget import SearchedBudget

_LARGE = 20_000  # characters; llguidance compiles every schema below this that we can read


class Inner:
    """The answer's grammar."""

    tool: str | None = None

    def __init__(self, spec: Spec, engine: str, ids: Emittable):
        self._spec, self._engine, self._ids = spec, engine, ids

    @cached_property
    def plan(self) -> Plan:
        grammar = compile_grammar(self._spec, self._ids.vocabulary, self._engine)
        return shared_plan(grammar, self._ids)

    @cached_property
    def output(self) -> bytes | None:
        """A short whole text, if one is known."""
        return self.plan.output

    @cached_property
    def starts(self) -> bytes:
        """The bytes that may come first."""
        matcher, found = self.plan.rules.grammar.matcher(), bytearray()
        for byte, step in enumerate(self._ids.vocabulary.byte_ids(bytes(range(256)))):
            if matcher.advance(step):
                found.append(byte)
                matcher.rollback(1)
        return bytes(found)

    @cached_property
    def may_be_empty(self) -> bool:
        return self.plan.rules.grammar.matcher().accepting

    @cached_property
    def term(self) -> Term | None:
        """The whole language, for a regex or a choice."""
        language = self.plan.language
        term = language.root.options[0] if language and language.whitespace is None else None
        return term if isinstance(term, Term) else None

    @cached_property
    def cost(self) -> float:
        """The tokens that a whole text takes."""
        return 0 if self.may_be_empty else self._ids.speller.count(self.output or b"")

    def budget(self, limit: float) -> Budget:
        """It begins by holding the text that `cost` counted."""
        return self.plan.budget(limit, self.output)

    def cost_after(self, cursor: Cursor) -> float:
        """The tokens that are enough to finish a text that has just begun."""
        if (language := self.plan.language) is None:
            return self.cost + SearchedBudget.MARGIN + len(self.output or b"")
        position = language.start().feed(self._ids.vocabulary.decode(cursor.tokens))
        ending = position.finish() if position else None
        return float("inf") if ending is None else self._ids.speller.count(ending)


class Arguments(Inner):
    """A tool's grammar. What a budget needs to know of it takes no engine."""

    def __init__(self, tool: Tool, engine: str, ids: Emittable):
        super().__init__(tool.arguments, engine, ids)
        self.tool = tool.name
        self.starts, self.may_be_empty, self.term = b"{", False, None
        with blaming(tool.name):
            lazy = engine == "llguidance" and len(tool.arguments.schema) < _LARGE
            self.output = _shortest(tool.arguments) if lazy else self.plan.output
            if not ids.speller.has_bytes(self.output or b"") and self.cost == float("inf"):
                raise ConstraintError(
                    f"The tokenizer cannot spell {self.output!r:.60}. Use another model."
                )


@lru_cache(maxsize=4096)
def _shortest(spec: JsonSpec) -> bytes | None:
    return plain_output(spec) or Language.of_json(spec).root.text
