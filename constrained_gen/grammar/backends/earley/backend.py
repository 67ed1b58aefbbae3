"""Matching a context-free grammar token by token."""

from __future__ import annotations

import threading

from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.earley.token_tree import TokenTree
from constrained_gen.schema.context_free.boundaries import Boundaries
from constrained_gen.schema.context_free.earley import Parser, State
from constrained_gen.schema.context_free.rules import Rules
from constrained_gen.schema.regular.shortest import shortest
from constrained_gen.vocabulary import Vocabulary

# Past these, the caches start afresh.
_PARSER_SIZE = 200_000
_TREE_BYTES = 128 << 20
_MASKS = 512


class EarleyGrammar(Grammar):
    def __init__(self, rules: Rules, vocabulary: Vocabulary):
        self._rules, self._vocabulary = rules, vocabulary
        self._boundaries = Boundaries(rules)
        texts = (shortest(terminal.term) or b"" for terminal in rules.terminals)
        self.literals = [text for text in texts if len(text) > 1][:200]
        self._parser = Parser(rules, self._boundaries)
        self._tree: TokenTree | None = None
        self._masks: dict[State, TokenBitmask] = {}
        self._lock = threading.Lock()

    def matcher(self) -> Matcher:
        if self._parser.size > _PARSER_SIZE:
            self._parser, self._masks = Parser(self._rules, self._boundaries), {}
        return EarleyMatcher(self, self._vocabulary.table, [self._parser.start])

    def bitmask(self, state: State) -> TokenBitmask:
        with self._lock:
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
    def __init__(self, grammar: EarleyGrammar, table: list[bytes], states: list[State]):
        self._grammar, self._table, self._states = grammar, table, states

    def accept_token(self, token: int) -> bool:
        state = self._states[-1]
        for byte in self._table[token]:
            if (following := state.after(byte)) is None:
                return False
            state = following
        self._states.append(state)
        return True

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def fork(self) -> Matcher:
        return EarleyMatcher(self._grammar, self._table, self._states.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        row[:] = self._grammar.bitmask(self._states[-1])

    @property
    def accepting(self) -> bool:
        return self._states[-1].accepting

    @property
    def ending(self) -> bytes | None:
        return self._states[-1].completion
