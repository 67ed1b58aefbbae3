"""Refusing what no grammar can: repeats, counts, multiples, hard patterns and deep nesting."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.regular.strings import plain, remainders, spell
from constrained_gen.grammar.backends.base import (
    Grammar,
    Matcher,
    TokenBitmask,
    WrappingGrammar,
    WrappingMatcher,
)
from constrained_gen.grammar.backends.lookahead import Lookahead, look_ahead, near_depth_limit
from constrained_gen.grammar.backends.token_groups import token_groups
from constrained_gen.vocabulary import Vocabulary, per_vocabulary, token_index

_TWO_KEYS = re.compile(rb'".*:.*,.*".*"', re.S)
_TWO_ITEMS = re.compile(rb'".*,.*".*"', re.S)


def checked(
    grammar: Grammar, language: Language, vocabulary: Vocabulary, counts_lengths: bool = False
) -> Grammar:
    """The grammar itself where it is exact, so that such schemas pay nothing.

    `counts_lengths`: the grammar enforces maximum lengths, so the check need not.
    """
    has_repeats = language.unique_strings or language.free_keys
    if not (language.needs_check or has_repeats or language.nests_freely):
        return grammar
    relaxed = counts_lengths and language.is_deterministic
    return CheckedGrammar(grammar, language, vocabulary, relaxed, language.needs_check)


class CheckedGrammar(WrappingGrammar):
    """Most schemas need only a scan for keys and depth. With `exact`, every step looks ahead."""

    def __init__(
        self, inner: Grammar, language: Language, vocabulary: Vocabulary, relaxed: bool, exact: bool
    ):
        super().__init__(inner, language, vocabulary)
        self.relaxed, self.exact = relaxed, exact

    def matcher(self) -> Matcher:
        return CheckedMatcher(self)


class CheckedMatcher(WrappingMatcher[int]):
    def __init__(self, grammar: CheckedGrammar):
        super().__init__(grammar.inner.matcher(), [])
        self._language, self._exact = grammar.language, grammar.exact
        self._groups, self._data = token_groups(grammar.vocabulary), grammar.vocabulary.table
        self._string_ends = _string_ends(grammar.vocabulary)
        self._scans = [Scan(items=False)]
        self._positions = [grammar.language.start(grammar.relaxed)]  # caught up only when needed
        self.lookahead: Lookahead | None = None  # for this position, if `fill_bitmask` has made one

    @property
    def depth(self) -> int:
        return self._scans[-1].depth

    def accept_token(self, token: int) -> bool:
        return self.accept_tokens((token,))

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        if not self._inner.accept_tokens(tokens):
            return False
        before, self.lookahead = len(self._stack), None
        exact = self._is_exact() or self._language.unique_strings
        is_json = self._language.whitespace is not None
        for token in tokens:
            scan, _ = self._scans[-1].feed(self._data[token] if is_json else b"")
            if scan is None or scan.depth > self._language.depth_limit:
                break
            self._stack.append(token)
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
        self._truncate(len(self._stack) - count)
        self.lookahead = None

    def fork(self) -> CheckedMatcher:
        other = super().fork()
        other._scans, other._positions = self._scans.copy(), self._positions.copy()
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.fill_bitmask(row)
        self.lookahead = None
        if self._is_exact():
            here = self._position()
            assert here is not None
            self.lookahead = look_ahead(self._language, here, self._groups, row)
            self.lookahead.restrict(row)
            return
        words = row.view("u4")
        for token in self._repeats(words):
            words[token >> 5] &= 0xFFFFFFFF ^ 1 << (token & 31)

    def _repeats(self, words: NDArray[np.uint32]) -> Iterator[int]:
        """The tokens that would end a key, or a string in a set, that is there already."""
        data, scan = self._data, self._scans[-1]
        for token in self._string_ends.for_keys(scan) if self._language.free_keys else ():
            if scan.feed(data[token])[0] is None:
                yield token
        here = self._position() if self._language.unique_strings else None
        if here and here.scan:
            for token in self._string_ends.for_items(here.scan, here.state.sensitive):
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

    def _is_deep(self) -> bool:
        return near_depth_limit(self._language, self.depth, self._groups)

    def _is_exact(self) -> bool:
        return self._exact or self._is_deep()

    def _position(self) -> Position | None:
        for token in self._stack[len(self._positions) - 1 :]:
            following = self._positions[-1].feed(self._data[token])
            if following is None:
                return None
            self._positions.append(following)
        return self._positions[-1]

    def _truncate(self, count: int) -> None:
        del self._stack[count:], self._scans[count + 1 :], self._positions[count + 1 :]


class StringEnds:
    """Finds the few tokens that could end a key or an item that its container already has."""

    def __init__(self, vocabulary: Vocabulary):
        self._ending: dict[bytes, list[int]] = {}  # by their text up to a quote
        self._holding: dict[bytes, list[int]] = {}  # by their text between two quotes
        self._two_keys: list[int] = []
        self._two_items: list[int] = []
        for token, data in token_index(vocabulary).containing(b'"'):
            quotes = [index for index, byte in enumerate(data) if byte == ord('"')]
            for count, end in enumerate(quotes):
                self._ending.setdefault(data[:end], []).append(token)
                for start in quotes[:count]:
                    self._holding.setdefault(plain(data[start + 1 : end]), []).append(token)
            if _TWO_KEYS.search(data):
                self._two_keys.append(token)
            if _TWO_ITEMS.search(data):
                self._two_items.append(token)

    def for_keys(self, scan: Scan) -> Iterator[int]:
        yield from self._two_keys
        inside = scan.inside
        if inside and scan.in_key:
            yield from self._closing(scan, (key for key in inside.seen if isinstance(key, bytes)))
        while inside:
            for key in self._holding.keys() & inside.seen:
                yield from self._holding[key]
            inside = inside.outer

    def for_items(self, scan: Scan, in_set: bool) -> Iterator[int]:
        yield from self._two_items
        if not (in_set and scan.inside):
            return
        items = [spell(item)[1:-1] for item in scan.inside.seen if isinstance(item, str)]
        for item in items:
            yield from self._holding.get(item, ())
        if scan.string >= 0:
            yield from self._closing(scan, items)
        elif last := scan.text[scan.inside.start :].strip():  # seen only from the comma after it
            yield from self._holding.get(plain(last[1:-1]), ())

    def _closing(self, scan: Scan, others: Iterable[bytes]) -> Iterator[int]:
        for rest in remainders(scan.text[scan.string + 1 :], others):
            yield from self._ending.get(rest, ())


_string_ends = per_vocabulary(1)(StringEnds)
