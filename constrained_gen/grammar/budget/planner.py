"""The shortest output of a grammar, the tokens that it takes, and budgets that hold to it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular.substrings import Source
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import BudgetTooSmall, ConstraintError
from constrained_gen.grammar.backends.base import Grammar
from constrained_gen.grammar.backends.checked import with_source
from constrained_gen.grammar.budget import endings
from constrained_gen.grammar.state import Budget, GrammarState
from constrained_gen.grammar.tokens import TokenClasses, TokenGrammar
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

Prompt = Sequence[int] | NDArray[np.int64]
_NO_OUTPUT = "No complete output was found for this grammar"


class BudgetPlanner:
    """Makes the states and budgets of one grammar's rows. Threads may share it."""

    def __init__(self, grammar: Grammar, ids: TokenClasses):
        self.grammar, self.ids = TokenGrammar(grammar, ids), ids
        self._language, self._counter = grammar.language, ids.counter
        self._options_checked = False

    def for_prompt(self, prompt: Prompt) -> BudgetPlanner:
        """The planner of the rows that follow this prompt."""
        return self

    def new_state(self, budget: Budget | None) -> GrammarState:
        return GrammarState(self.grammar, budget)

    def budget(self, limit: float, output: bytes | None = None) -> Budget:
        """`output` is a whole text to hold at the start, in place of our own."""
        output = self.output if output is None else output
        if self.language is not None:
            return endings.ExactBudget(self.grammar, limit, output, self.language)
        return endings.SearchedBudget(self.grammar, limit, output)

    def check_spelling(self, options: Sequence[str]) -> None:
        """Refuse a constraint that the tokenizer has no tokens for."""
        for option in () if self._options_checked else options:
            if not self._spells(option.encode()):
                raise self._unspellable(option.encode(), f"the option {option!r}")
        self._options_checked = True  # they are the grammar's own, so once is enough
        if (text := self.output) is not None and not self._spells(text):
            example = text.decode(errors="replace")
            raise self._unspellable(text, f"any output, such as {example!r:.60}")

    def check_budget(self, limit: int) -> None:
        if not self._has_output:
            warnings.warn(f"{_NO_OUTPUT}, so max_new_tokens may cut its output off.", stacklevel=5)
        elif limit < self.enough() and limit < self.min_tokens():
            raise BudgetTooSmall(
                f"max_new_tokens={limit} is too few for a complete output. "
                f"{self.min_tokens()} is enough."
            )

    def enough(self) -> int:
        """A budget that is enough, found without counting tokens where that can be done."""
        if self.output is None:
            return 1
        return len(self.output) + 2 if self._counter.has_bytes(self.output) else self.min_tokens()

    def min_tokens(self) -> int:
        if not self._has_output or self._least == math.inf:
            raise ConstraintError(f"{_NO_OUTPUT}, so its min_tokens is unknown.")
        return int(self._least)

    @property
    def _has_output(self) -> bool:
        return self.output is not None

    @cached_property
    def language(self) -> Language | None:
        """The language, where endings can be read from it."""
        known = self._language is not None and self.output is self._language.root.text
        return self._language if known else None

    @cached_property
    def _least(self) -> float:
        return self.budget(math.inf).least()

    @cached_property
    def output(self) -> bytes | None:
        """A short whole output; one that the tokenizer can spell, if such a one is found."""
        known = self._language.root.text if self._language else None
        if known is not None and self._spells(known):
            return known
        longest = endings.LONGEST if known is None else len(known) + 32
        found = endings.search_ending(self.grammar.backend.matcher(), self.grammar, longest)
        return found if found is not None and (known is None or self._spells(found)) else known

    def _spells(self, text: bytes) -> bool:
        if self._counter.can_spell(text):
            return True
        return bool(self.ids.openings) and self._counter.count(b" " + text) < math.inf

    def _unspellable(self, text: bytes, what: str) -> ConstraintError:
        chars = text.decode(errors="ignore")
        missing = next((char for char in chars if not self._spells(char.encode())), chars)
        return ConstraintError(
            f"The tokenizer cannot spell {what}: apart from EOS and special tokens, it has none "
            f"for {missing!r}. Use another model, or a constraint that does without it."
        )


def planner_for(grammar: Grammar, ids: TokenClasses, source: Source | None) -> BudgetPlanner:
    """With a `source`, the grammar's quotes are held to it."""
    shared = _shared_planner(ids.vocabulary, grammar, ids)
    if source is None:
        return shared
    planner = BudgetPlanner(with_source(grammar, source, ids.vocabulary), ids)
    planner.grammar.guesses = shared.grammar.guesses  # keys and punctuation are the same
    return planner


@per_vocabulary(64)
def _shared_planner(vocabulary: Vocabulary, grammar: Grammar, ids: TokenClasses) -> BudgetPlanner:
    return BudgetPlanner(grammar, ids)
