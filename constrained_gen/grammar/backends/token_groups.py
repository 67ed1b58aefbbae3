"""Grouping a whole vocabulary by where each token leads, inside one string, number or quote."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.memo import memoized, memoized_by_key
from constrained_gen.automata.regular.counted import Endings
from constrained_gen.automata.regular.shortest import byte_classes, shortest_after
from constrained_gen.automata.regular.substrings import Source, Substring
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term
from constrained_gen.concurrency import cached_property
from constrained_gen.vocabulary import TokenIndex
from constrained_gen.vocabulary.index import Groups, Ids, Offsets

Terms = tuple[Term, ...]

_MARK = ord('"')
_SPACES = re.compile(rb"[ \t\r\n]+")
_DIGITS = re.compile(rb"( ?-?[0-9])([0-9]*)")


class DfaGroups(NamedTuple):
    labels: NDArray[Any]  # per id
    states: Ids  # for each label from 1 up: where it leads, after how many characters
    counts: Ids


class TokenGroups:
    """What JSON and regexes need to know of the tokens of an index.

    With `in_json`, groups leave out the tokens that could end a string.
    """

    def __init__(self, index: TokenIndex):
        self.index = index
        self.most_brackets = int(index.counts(b"[{").max())
        self.quoted = index.counts(b'"') > 0  # by id, whether it could end a JSON string
        self.quoted_ids = np.flatnonzero(self.quoted)
        self.by_terms = lru_cache(maxsize=128)(self._by_terms)
        self.by_dfa = lru_cache(maxsize=128)(self._by_dfa)
        self._steps = lru_cache(maxsize=4096)(_steps)

    @cached_property
    def same_but_for_spaces(self) -> Ids:
        """By id, one that JSON reads alike outside a string, where any run of whitespace is one."""
        examples, first = np.arange(self.index.width), dict[bytes, int]()
        for token, data in enumerate(self.index.data):
            if data[-1:].isspace() and b'"' not in data:
                examples[token] = first.setdefault(_SPACES.sub(b" ", data), token)
        return examples

    @cached_property
    def numbers(self) -> NumberTokens:
        return NumberTokens(self.index.data, self.index.width)

    def _by_terms(self, terms: Terms, in_json: bool) -> Groups:
        return self.index.group_by_state(terms, self._steps, self.quoted if in_json else None)

    def _by_dfa(self, endings: Endings, start: int, in_json: bool) -> DfaGroups:
        by_length, columns = self.index.columns
        table, size = endings.table.ravel(), len(endings.table)
        states = np.full(len(by_length), start, np.int32)
        counts = np.zeros_like(states)
        for column in columns:
            reached = states[: len(column)] = table.take(states[: len(column)] << 8 | column)
            counts[: len(column)] += endings.counts.take(reached)
        pairs = counts * size + states
        found = np.flatnonzero(np.bincount(pairs))
        labels = self.index.labels(by_length, pairs, found)
        if in_json:
            labels[self.quoted_ids] = 0
        return DfaGroups(labels, found % size, found // size)

    def ending_quote(self, quote: Substring) -> Iterator[int]:
        """The tokens that end the quote, whatever they hold after it."""
        stack = [(quote, self._up_to_marks)]
        while stack:
            term, node = stack.pop()
            for byte in term.next_bytes & node.keys():
                following = term.after(byte)
                if following is EMPTY:
                    yield from node[byte][-1]
                elif isinstance(following, Substring):
                    stack.append((following, node[byte]))

    @cached_property
    def _up_to_marks(self) -> dict[int, Any]:
        """A trie of the tokens' texts up to and with a quotation mark. Key -1 holds their ids."""
        root: dict[int, Any] = {}
        for token, data in self.index.containing(b'"'):
            node = root
            for byte in data[: data.rindex(_MARK) + 1]:
                node = node.setdefault(byte, {})
                if byte == _MARK:
                    node.setdefault(-1, []).append(token)
        return root


token_groups = memoized(TokenGroups)


class NumberTokens:
    """Tokens that are a run of digits, by their head: the text up to and with the first digit."""

    def __init__(self, data: list[bytes], width: int):
        found: dict[bytes, dict[int, bytes]] = {}
        for token, text in enumerate(data):
            if text[-1:].isdigit() and (match := _DIGITS.fullmatch(text)):
                found.setdefault(match[1], {})[token] = match[2]
        self.heads, self._tails = list(found), list(found.values())
        self.ids = [np.array(list(tails), np.intp) for tails in self._tails]
        self.head = np.zeros(width, np.intp)  # by id: 1 + the index of its head, or 0
        for index, ids in enumerate(self.ids):
            self.head[ids] = index + 1
        self.groups = lru_cache(maxsize=4096)(self._groups)

    def _groups(self, head: int, terms: Terms) -> list[tuple[Ids, bool, tuple[bytes | None, ...]]]:
        """Ids, whether digits follow their head, and the shortest rest of each term after them."""
        found: dict[tuple[bool, tuple[bytes | None, ...]], list[int]] = {}
        tails = self._tails[head]
        rests = [shortest_after(term, tails.values()) for term in terms]
        for (token, tail), *row in zip(tails.items(), *rests, strict=True):
            found.setdefault((bool(tail), tuple(row)), []).append(token)
        return [(np.array(ids, np.intp), *key) for key, ids in found.items()]


def _steps(terms: Terms) -> list[tuple[NDArray[np.uint8], Terms]]:
    heads = frozenset().union(*(term.heads for term in terms))
    steps = []
    for group in byte_classes(heads):
        following = tuple(term.after(group[0]) for term in terms)
        if any(term is not NOTHING for term in following):
            steps.append((np.frombuffer(group, np.uint8), following))
    return steps


def inside_quote(quote: Substring, index: TokenIndex) -> dict[int, int]:
    """The tokens after which the quote is still open, each with its first occurrence in the source.

    They are looked up from the source, which allows far fewer tokens than the vocabulary has.
    """
    offsets = quote.occurrences.starts[quote.live] + quote.length
    nodes = _deepest_nodes(quote.occurrences.source, index)[offsets]
    return index.trie.tokens_above(nodes, quote.occurrences.lasts[quote.live] - offsets, quote.live)


@memoized_by_key
def _deepest_nodes(source: Source, index: TokenIndex) -> Offsets:
    return index.trie.deepest(source.bytes)


def _quote_endings(quote: Substring, index: TokenIndex) -> dict[int, bytes]:
    """For each token that stays inside the quote, the shortest rest of the quote after it."""
    data, pattern, ending = index.data, quote.pattern, quote.occurrences.ending
    return {
        token: ending(
            occurrence, quote.length + len(data[token]), pattern and pattern.after_text(data[token])
        )
        for token, occurrence in inside_quote(quote, index).items()
    }


class QuoteGroups:
    """As `TokenGroups.by_terms`, for terms that have a quote among them.

    Inside a quote each token leads to a term of its own, so tokens are grouped by their ending.
    """

    def __init__(self, terms: Terms, index: TokenIndex):
        self._tokens = token_groups(index)
        self._others = tuple(term for term in terms if not isinstance(term, Substring))
        endings = [_quote_endings(term, index) for term in terms if isinstance(term, Substring)]
        ids = [token for token in set().union(*endings) if not self._tokens.quoted[token]]
        others = self._other_groups().labels[ids].tolist()
        numbers: dict[Hashable, int] = {}
        self.rests: list[tuple[bytes | None, ...]] = []  # of each quote, by group
        self._examples: list[int] = []
        found = []
        for token, other in zip(ids, others, strict=True):
            rests = tuple([one.get(token) for one in endings])
            found.append(numbers.setdefault((other, rests), len(numbers)))
            if found[-1] == len(self.rests):
                self.rests.append(rests)
                self._examples.append(token)
        self._ids, self._numbers = np.array(ids, np.intp), np.array(found, np.uint32)

    def __call__(self) -> Groups:
        """Made anew each time, since a label for every id is too much to keep for every state."""
        labels, examples = self._other_groups()
        if examples:  # the other groups lose the tokens that continue a quote, perhaps all
            labels = labels.astype(np.uint32)
            labels[self._ids] = 0
            left = np.full(len(examples) + 1, -1)
            left[labels] = np.arange(len(labels))
            kept = np.flatnonzero(left[1:] >= 0) + 1
            renumbered = np.zeros(len(left), np.uint32)
            renumbered[kept] = np.arange(1, len(kept) + 1)
            labels, examples = renumbered[labels], left[kept].tolist()
        labels[self._ids] = self._numbers + (len(examples) + 1)
        return Groups(labels, examples + self._examples)

    def _other_groups(self) -> Groups:
        found = self._tokens.by_terms(self._others, True) if self._others else None
        if found and found.examples:
            return found
        return Groups(np.zeros(self._tokens.index.width, np.uint32), [])
