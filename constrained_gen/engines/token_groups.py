"""Sorting a whole vocabulary by where each token leads, inside one string or pattern."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.schema.regular.shortest import byte_classes
from constrained_gen.schema.regular.terms import NOTHING, Term
from constrained_gen.vocabulary import Vocabulary

Terms = tuple[Term, ...]


class Groups(NamedTuple):
    labels: NDArray[Any]  # per id; 0 for those that do not stay inside
    examples: list[int]  # an id for each label from 1 up


class Spellings:
    """The bytes of every id of `Vocabulary.table`, as the first token or as a later one."""

    def __init__(self, vocabulary: Vocabulary, first: bool):
        self.data = list(vocabulary.table)
        for token, data in vocabulary.openings.items() if first else ():
            self.data[token] = data
        self.width = vocabulary.words * 32
        self.most_brackets = max(data.count(b"[") + data.count(b"{") for data in self.data)
        self.groups = lru_cache(maxsize=128)(self._groups)

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        return self._flags([bool(data) for data in self.data])

    @cached_property
    def quoted(self) -> NDArray[np.bool_]:
        """The ids that could end a JSON string."""
        return self._flags([b'"' in data for data in self.data])

    def prefixes_of(self, text: bytes) -> Iterator[int]:
        for end in range(1, min(len(text), self._longest) + 1):
            yield from self._by_data.get(text[:end], ())

    def _groups(self, terms: Terms, in_json: bool) -> Groups:
        """Step all tokens at once, a byte at a time, through the terms' automaton."""
        flat, starts, lengths = self._bytes
        states: dict[Terms, int] = {(): 0, terms: 1}
        known = [(), terms]
        table = np.zeros((64, 256), np.int32)
        filled = np.zeros(len(table), bool)
        ends = np.zeros(self.width, np.int32)
        ids = np.flatnonzero(self.real & ~self.quoted if in_json else self.real)
        current = np.ones(len(ids), np.int32)
        for offset in range(self._longest):
            for state in np.flatnonzero(np.bincount(current, minlength=len(filled)) * ~filled):
                for group, after in _steps(known[state]):
                    if after not in states:
                        states[after] = len(known)
                        known.append(after)
                    table[state, group] = states[after]
                filled[state] = True
            if len(known) > len(table):
                table = np.pad(table, ((0, len(known)), (0, 0)))
                filled = np.pad(filled, (0, len(known)))
            current = table[current, flat[starts[ids] + offset]]
            done = lengths[ids] == offset + 1
            ends[ids[done]] = current[done]
            going = ~done & (current != 0)
            ids, current = ids[going], current[going]
            if not len(ids):
                break
        example = np.zeros(len(known), np.int64) - 1
        example[ends[::-1]] = np.arange(self.width)[::-1]
        reached = np.flatnonzero(example[1:] >= 0) + 1
        label = np.zeros(len(known), np.uint16 if len(reached) < 2**16 else np.uint32)
        label[reached] = np.arange(1, len(reached) + 1)
        return Groups(label[ends], example[reached].tolist())

    def _flags(self, values: Sequence[bool]) -> NDArray[np.bool_]:
        return np.pad(np.array(values), (0, self.width - len(values)))

    @cached_property
    def _bytes(self) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
        lengths = np.fromiter(map(len, self.data), np.int64)
        return np.frombuffer(b"".join(self.data), np.uint8), lengths.cumsum() - lengths, lengths

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.data))

    @cached_property
    def _by_data(self) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        for token, data in enumerate(self.data):
            found.setdefault(data, []).append(token)
        return found


@lru_cache(maxsize=4096)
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


_spellings = lru_cache(maxsize=4)(Spellings)
