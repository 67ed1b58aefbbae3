"""Going on with a row after llguidance has reached one of its limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask

T = TypeVar("T")


class RetryingGrammar(Grammar):
    """`fallback` builds a slower grammar for the same texts, which asks little of the lexer."""

    def __init__(self, inner: Grammar, fallback: Callable[[], Grammar]):
        self.language = inner.language
        self._inner, self._build, self._has_failed = inner, fallback, False

    def matcher(self) -> Matcher:
        return (
            self._fallback.matcher()
            if self._has_failed
            else RetryingMatcher(self, self._inner.matcher(), [])
        )

    def replacements(self) -> list[Callable[[], Matcher]]:
        """A fresh lexer may do: the one that failed held the states of earlier rows too."""
        return [self._inner.matcher, self._give_up]

    def _give_up(self) -> Matcher:
        self._has_failed = True
        return self._fallback.matcher()

    @cached_property
    def _fallback(self) -> Grammar:
        return self._build()


class RetryingMatcher(Matcher):
    def __init__(self, grammar: RetryingGrammar, inner: Matcher, taken: list[int]):
        self._grammar, self._inner, self._taken = grammar, inner, taken

    def accept_token(self, token: int) -> bool:
        return self.accept_tokens((token,))

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        accepted = self._retry(lambda inner: inner.accept_tokens(tokens))
        self._taken += tokens if accepted else ()
        return accepted

    def rollback(self, count: int) -> None:
        self._retry(lambda inner: inner.rollback(count))
        del self._taken[len(self._taken) - count :]

    def fork(self) -> Matcher:
        return RetryingMatcher(self._grammar, self._inner.fork(), self._taken.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._retry(lambda inner: inner.fill_bitmask(row))

    @property
    def accepting(self) -> bool:
        return self._retry(lambda inner: inner.accepting)

    @property
    def native(self) -> Any:
        return self._inner.native

    def _retry(self, call: Callable[[Matcher], T]) -> T:
        try:
            return call(self._inner)
        except ConstraintError as error:
            failure = error
        for replacement in self._grammar.replacements():
            try:
                self._inner = replacement()
                if self._inner.accept_tokens(self._taken):
                    return call(self._inner)
            except ConstraintError as error:
                failure = error
        raise failure
