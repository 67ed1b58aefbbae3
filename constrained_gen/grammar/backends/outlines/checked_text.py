"""Holding an engine to a plain text's language, where its own pattern admits more."""

from __future__ import annotations

from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.lookahead import look_ahead
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.position import Position
from constrained_gen.vocabulary import Vocabulary


class CheckedTextGrammar(Grammar):
    def __init__(self, inner: Grammar, language: Language, vocabulary: Vocabulary):
        self.language = language
        self._inner, self._vocabulary = inner, vocabulary

    def matcher(self) -> Matcher:
        assert self.language is not None
        start = self.language.start()
        return CheckedTextMatcher(self._inner.matcher(), self.language, self._vocabulary, [start])


class CheckedTextMatcher(Matcher):
    def __init__(
        self, inner: Matcher, language: Language, vocabulary: Vocabulary, trail: list[Position]
    ):
        self._inner, self._language, self._vocabulary = inner, language, vocabulary
        self._trail = trail

    def accept_token(self, token: int) -> bool:
        following = self._trail[-1].feed(self._vocabulary.table[token])
        if following is None or following.finish() is None or not self._inner.accept_token(token):
            return False
        self._trail.append(following)
        return True

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._trail[len(self._trail) - count :]

    def fork(self) -> Matcher:
        return CheckedTextMatcher(
            self._inner.fork(), self._language, self._vocabulary, self._trail.copy()
        )

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.fill_bitmask(row)
        lookahead = look_ahead(self._language, self._trail[-1], spellings(self._vocabulary), row)
        lookahead.restrict(row)

    @property
    def accepting(self) -> bool:
        return self._trail[-1].state.completion == b""
