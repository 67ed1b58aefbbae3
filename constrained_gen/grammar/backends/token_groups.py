"""Sorting a whole vocabulary by where each token leads, inside one string or pattern."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.counted import Endings
from constrained_gen.automata.regular.shortest import byte_classes, shortest_after
from constrained_gen.automata.regular.terms import NOTHING, Term
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

Terms = tuple[Term, ...]
Steps = Callable[[Any], Iterable[tuple[NDArray[np.uint8], Hashable]]]
"""For a state: groups of bytes, and the state that each leads to."""

_SPACES = re.compile(rb"[ \t\r\n]+")
_DIGITS = re.compile(rb"( ?-?[0-9])([0-9]*)")


class Groups(NamedTuple):
    labels: NDArray[Any]  # per id; 0 for those that do not stay inside
    examples: list[int]  # an id for each label from 1 up


class DfaGroups(NamedTuple):
    labels: NDArray[Any]  # per id
    states: NDArray[np.intp]  # for each label from 1 up: where it leads, after how many characters
    counts: NDArray[np.intp]


class Spellings:
    """The bytes of every id of `Vocabulary.table`, as the first token or as a later one."""

    def __init__(self, vocabulary: Vocabulary, first: bool):
        self.vocabulary = vocabulary
        self.data = list(vocabulary.table)
        for token, data in vocabulary.openings.items() if first else ():
            self.data[token] = data
        self.width = vocabulary.words * 32
        self.most_brackets = max(data.count(b"[") + data.count(b"{") for data in self.data)
        self.groups = lru_cache(maxsize=128)(self._groups)
        self.dfa_groups = lru_cache(maxsize=128)(self._dfa_groups)
        self._steps = lru_cache(maxsize=4096)(_steps)

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        return self._flags([bool(data) for data in self.data])

    @cached_property
    def has_text(self) -> NDArray[np.bool_]:
        return self._flags([bool(data) for data in self.vocabulary.table])

    @cached_property
    def blank(self) -> NDArray[np.bool_]:
        """Text ids that spell nothing: a lone space, which SentencePiece drops at the start."""
        return self.has_text & ~self.real

    @cached_property
    def blank_ids(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.blank)

    @cached_property
    def quoted(self) -> NDArray[np.bool_]:
        """The ids that could end a JSON string."""
        return self._flags([b'"' in data for data in self.data])

    @cached_property
    def quoted_ids(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.quoted)

    @cached_property
    def same_but_for_spaces(self) -> NDArray[np.intp]:
        """By id, one that JSON reads alike outside a string, where any run of whitespace is one."""
        examples, first = np.arange(self.width), dict[bytes, int]()
        for token, data in enumerate(self.data):
            if data.isspace() or (data[-1:].isspace() and b'"' not in data):
                examples[token] = first.setdefault(_SPACES.sub(b" ", data), token)
        return examples

    @cached_property
    def numbers(self) -> NumberTokens:
        return NumberTokens(self.data, self.width)

    def prefixes_of(self, text: bytes) -> Iterator[int]:
        for end in range(1, min(len(text), len(self.columns[1])) + 1):
            yield from self._by_data.get(text[:end], ())

    def _groups(self, terms: Terms, in_json: bool) -> Groups:
        return self.sort(terms, self._steps, in_json)

    def _dfa_groups(self, endings: Endings, start: int, in_json: bool) -> DfaGroups:
        by_length, columns = self.columns
        table, size = endings.table.ravel(), len(endings.table)
        states, counts = (
            np.full(len(by_length), start, np.int32),
            np.zeros(len(by_length), np.int32),
        )
        for column in columns:
            reached = states[: len(column)] = table.take(states[: len(column)] << 8 | column)
            counts[: len(column)] += endings.counts.take(reached)
        pairs = counts * size + states
        found = np.flatnonzero(np.bincount(pairs))
        label = np.zeros(found[-1] + 1, np.uint16 if len(found) < 2**16 - 1 else np.uint32)
        label[found] = np.arange(1, len(found) + 1)
        labels = np.zeros(self.width, label.dtype)
        labels[by_length] = label.take(pairs)
        if in_json:
            labels[self.quoted_ids] = 0
        return DfaGroups(labels, found % size, found // size)

    def sort(self, start: Hashable, steps: Steps, in_json: bool = False) -> Groups:
        """Step all tokens at once, a byte at a time, through an automaton."""
        automaton = _Automaton(start, steps)
        by_length, columns = self.columns
        current = automaton.step(np.ones(len(columns[0]), np.int32), columns[0])
        if in_json:
            current[self.quoted[by_length]] = 0
        ranks = np.flatnonzero(current)
        current = current[ranks]
        for column in columns[1:]:
            # The longest come first, so those that still have bytes are a leading slice.
            count = np.searchsorted(ranks, len(column))
            if not current[:count].any():
                break
            current[:count] = automaton.step(current[:count], column[ranks[:count]])
        ids = by_length[ranks]
        example = np.full(len(automaton.states), -1)
        example[current] = ids
        reached = np.flatnonzero(example[1:] >= 0) + 1
        label = np.zeros(len(example), np.uint16 if len(reached) < 2**16 else np.uint32)
        label[reached] = np.arange(1, len(reached) + 1)
        labels = np.zeros(self.width, label.dtype)
        labels[ids] = label[current]
        return Groups(labels, example[reached].tolist())

    def _flags(self, values: Sequence[bool]) -> NDArray[np.bool_]:
        return np.pad(np.array(values), (0, self.width - len(values)))

    @cached_property
    def columns(self) -> tuple[NDArray[np.intp], list[NDArray[np.uint8]]]:
        """The ids with bytes, longest first; and their first bytes, their second, and so on."""
        lengths = np.fromiter(map(len, self.data), np.int64)
        flat, starts = np.frombuffer(b"".join(self.data), np.uint8), lengths.cumsum() - lengths
        ids = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        counts = np.searchsorted(-lengths[ids], -np.arange(lengths.max()))
        return ids, [flat[starts[ids[:count]] + offset] for offset, count in enumerate(counts)]

    @cached_property
    def _by_data(self) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        for token, data in enumerate(self.data):
            found.setdefault(data, []).append(token)
        return found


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

    def _groups(
        self, head: int, terms: Terms
    ) -> list[tuple[NDArray[np.intp], bool, tuple[bytes | None, ...]]]:
        """Ids, whether digits follow their head, and the shortest rest of each term after them."""
        found: dict[tuple[bool, tuple[bytes | None, ...]], list[int]] = {}
        tails = self._tails[head]
        rests = [shortest_after(term, tails.values()) for term in terms]
        for (token, tail), *row in zip(tails.items(), *rests, strict=True):
            found.setdefault((bool(tail), tuple(row)), []).append(token)
        return [(np.array(ids, np.intp), *key) for key, ids in found.items()]


class _Automaton:
    """A table of transitions that fills in as it is used. State 0 is dead, and 1 is the start."""

    def __init__(self, start: Hashable, steps: Steps):
        self._steps = steps
        self.states = [(), start]
        self._numbers = {(): 0, start: 1}
        self._table = np.full((64, 256), -1, np.int32)
        self._table[0] = 0

    def step(self, current: NDArray[np.int32], data: NDArray[np.uint8]) -> NDArray[np.int32]:
        cells = (current << 8) | data
        following = self._table.take(cells)
        if following.min() < 0:
            for state in np.flatnonzero(np.bincount(current[following < 0])).tolist():
                self._fill(state)
            following = self._table.take(cells)
        return following

    def _fill(self, state: int) -> None:
        self._table[state] = 0
        for group, after in self._steps(self.states[state]):
            if after not in self._numbers:
                self._numbers[after] = len(self.states)
                self.states.append(after)
            self._table[state, group] = self._numbers[after]
        if len(self.states) > len(self._table):
            self._table = np.pad(self._table, ((0, len(self.states)), (0, 0)), constant_values=-1)


def _steps(terms: Terms) -> list[tuple[NDArray[np.uint8], Terms]]:
    heads = frozenset().union(*(term.heads for term in terms))
    steps = []
    for group in byte_classes(heads):
        after = tuple(term.after(group[0]) for term in terms)
        if any(term is not NOTHING for term in after):
            steps.append((np.frombuffer(group, np.uint8), after))
    return steps


def spellings(vocabulary: Vocabulary, first: bool = False) -> Spellings:
    return _spellings(vocabulary, first and bool(vocabulary.openings))


_spellings = per_vocabulary(4)(Spellings)
