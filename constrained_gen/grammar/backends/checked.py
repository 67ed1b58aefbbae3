"""Refusing what no grammar can: repeats, counts, multiples, hard patterns and deep nesting."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.lookahead import Lookahead, look_ahead, near_depth_limit
from constrained_gen.grammar.backends.string_ends import quoting_tokens
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.vocabulary import Vocabulary


def checked(
    grammar: Grammar, language: Language, vocabulary: Vocabulary, counts_lengths: bool = False
) -> Grammar:
    """The grammar itself where it is exact, so that such schemas pay nothing.

    `counts_lengths`: the grammar enforces maximum lengths, so the check need not.
    """
    if (
        language.needs_check
        or language.unique_strings
        or language.free_keys
        or language.nests_freely
    ):
        relaxed = counts_lengths and language.is_deterministic
        return CheckedGrammar(grammar, language, vocabulary, relaxed, language.needs_check)
    return grammar


class CheckedGrammar(Grammar):
    def __init__(
        self, inner: Grammar, language: Language, vocabulary: Vocabulary, relaxed: bool, exact: bool
    ):
        self.language = language
        self.inner, self._vocabulary = inner, vocabulary
        self._relaxed, self._exact = relaxed, exact

    def matcher(self) -> Matcher:
        assert self.language is not None
        return CheckedMatcher(
            self.inner.matcher(), self.language, self._vocabulary, self._relaxed, self._exact
        )


class CheckedMatcher(Matcher):
    """Most schemas need only a scan for keys and depth. With `exact`, every step looks ahead."""

    def __init__(
        self, inner: Matcher, language: Language, vocabulary: Vocabulary, relaxed: bool, exact: bool
    ):
        self._inner, self._language, self._exact = inner, language, exact
        self._spellings = spellings(vocabulary)
        self._quoting = quoting_tokens(vocabulary)
        self._tokens: list[int] = []
        self._scans = [Scan(items=False)]
        self._positions = [language.start(relaxed)]  # caught up only when needed
        self.lookahead: Lookahead | None = None  # for this position, if `fill_bitmask` has made one

    @property
    def depth(self) -> int:
        return self._scans[-1].depth

    def accept_token(self, token: int) -> bool:
        return self.accept_tokens((token,))

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        if not self._inner.accept_tokens(tokens):
            return False
        before, self.lookahead = len(self._tokens), None
        exact = self._is_exact() or self._language.unique_strings
        for token in tokens:
            is_json = self._language.whitespace is not None
            scan, _ = self._scans[-1].feed(self._spellings.data[token] if is_json else b"")
            if scan is None or scan.depth > self._language.depth_limit:
                break
            self._tokens.append(token)
            self._scans.append(scan)
        else:
            # Several tokens can come near the limit of depth from far away.
            exact = exact or (len(tokens) > 1 and self._is_deep())
            if not exact or (
                (here := self._position()) and here.finish(self._is_deep()) is not None
            ):
                return True
        self._inner.rollback(len(tokens))
        self._truncate(before)
        return False

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        self.lookahead = None
        self._truncate(len(self._tokens) - count)

    def fork(self) -> Matcher:
        other = copy.copy(self)
        other._inner = self._inner.fork()
        other._tokens, other._scans = self._tokens.copy(), self._scans.copy()
        other._positions = self._positions.copy()
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.fill_bitmask(row)
        self.lookahead = None
        if self._is_exact():
            here = self._position()
            assert here is not None
            self.lookahead = look_ahead(self._language, here, self._spellings, row)
            self.lookahead.restrict(row)
            return
        words = row.view("u4")
        for token in self._repeats(words):
            words[token >> 5] &= 0xFFFFFFFF ^ 1 << (token & 31)

    def _repeats(self, words: NDArray[np.uint32]) -> Iterator[int]:
        """The tokens that would end a key, or a string in a set, that is there already."""
        data, scan = self._spellings.data, self._scans[-1]
        for token in self._quoting.for_keys(scan) if self._language.free_keys else ():
            if scan.feed(data[token])[0] is None:
                yield token
        here = self._position() if self._language.unique_strings else None
        if here and here.scan:
            for token in self._quoting.for_items(here.scan, here.state.sensitive):
                if words[token >> 5] >> (token & 31) & 1:
                    after = here.feed(data[token])
                    if after is None or (
                        after.scan and after.scan.string < 0 and after.finish() is None
                    ):
                        yield token

    @property
    def accepting(self) -> bool:
        if not self._inner.accepting:
            return False
        here = self._position() if self._exact else None
        return here is None or here.state.completion == b""

    @property
    def native(self) -> Any:
        return self._inner.native

    def _is_deep(self) -> bool:
        return near_depth_limit(self._language, self.depth, self._spellings)

    def _is_exact(self) -> bool:
        return self._exact or self._is_deep()

    def _position(self) -> Position | None:
        for token in self._tokens[len(self._positions) - 1 :]:
            following = self._positions[-1].feed(self._spellings.data[token])
            if following is None:
                return None
            self._positions.append(following)
        return self._positions[-1]

    def _truncate(self, count: int) -> None:
        del self._tokens[count:], self._scans[count + 1 :], self._positions[count + 1 :]
