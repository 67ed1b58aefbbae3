"""Matching a context-free grammar token by token."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TypeVar

from constrained_gen.automata.context_free.boundaries import Boundaries
from constrained_gen.automata.context_free.earley import Parser, State
from constrained_gen.automata.context_free.rules import Rules
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.earley.token_tree import TokenTree
from constrained_gen.vocabulary import Vocabulary

# Past these, the caches start afresh.
_PARSER_SIZE = 200_000
_TREE_BYTES = 128 << 20
_MASKS = 512
# A row of an ambiguous grammar earns work with each byte and each mask, and saves up to the most.
_BYTE_WORK, _MASK_WORK, _MOST_WORK = 250, 10_000, 1_500_000

T = TypeVar("T")


class EarleyGrammar(Grammar):
    def __init__(self, rules: Rules, vocabulary: Vocabulary):
        self._rules, self._vocabulary = rules, vocabulary
        self._boundaries = Boundaries(rules)
        texts = (shortest(terminal.term) or b"" for terminal in rules.terminals)
        self.literals = [text for text in texts if len(text) > 1][:200]
        self.lock = threading.Lock()  # for its parsers and its caches
        self.first_fault: str | None = None  # why the first mask failed, as it would for every row
        self.renew()

    def renew(self) -> None:
        self._parser = Parser(self._rules, self._boundaries)
        self._tree: TokenTree | None = None
        self._masks: dict[State, TokenBitmask] = {}

    def matcher(self) -> Matcher:
        return EarleyMatcher(self, self._vocabulary.table, [self._parser.start], _MOST_WORK)

    def bitmask(self, state: State) -> TokenBitmask:
        masks = self._masks
        if (row := masks.pop(state, None)) is None:
            if self._tree is None or self._tree.size > _TREE_BYTES:
                self._tree = TokenTree(self._rules, self._vocabulary)
            row = self._tree.bitmask(state)
            if len(masks) >= _MASKS:
                del masks[next(iter(masks))]
        masks[state] = row  # the most recently used come last
        return row


class EarleyMatcher(Matcher):
    def __init__(
        self, grammar: EarleyGrammar, table: list[bytes], states: list[State], credit: float
    ):
        self._grammar, self._table, self._states, self._credit = grammar, table, states, credit

    def accept_token(self, token: int) -> bool:
        data = self._table[token]
        if state := self._paying(_BYTE_WORK * len(data), lambda state: state.after(data)):
            self._states.append(state)
        return state is not None

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def fork(self) -> Matcher:
        return EarleyMatcher(self._grammar, self._table, self._states.copy(), self._credit)

    def fill_bitmask(self, row: TokenBitmask) -> None:
        grammar = self._grammar
        is_first = len(self._states) == 1 and self._credit == _MOST_WORK
        if is_first and grammar.first_fault:
            raise ConstraintError(grammar.first_fault)
        try:
            row[:] = self._paying(_MASK_WORK, grammar.bitmask)
        except ConstraintError as error:
            if is_first:
                grammar.first_fault = str(error)
            raise

    @property
    def accepting(self) -> bool:
        return self._states[-1].accepting

    @property
    def ending(self) -> bytes | None:
        return self._paying(0, lambda state: state.completion)

    def _paying(self, earned: int, work: Callable[[State], T]) -> T:
        state = self._states[-1]
        with self._grammar.lock:
            if state.parser.size > _PARSER_SIZE:
                state.parser.forget()
            state.parser.credit = min(self._credit + earned, _MOST_WORK)
            try:
                found = work(state)
            except ConstraintError:
                # Cached work is free, so with it the same text would get further at each try.
                self._credit = -math.inf
                self._grammar.renew()
                raise
            self._credit = state.parser.credit
            return found
