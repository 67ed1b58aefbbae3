"""From a term to a minimal DFA over classes of bytes.

Regular parts go through Glushkov's automaton and the subset construction, and intersections and
complements through products. Minimising after each step keeps the products small.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.terms import (
    NOTHING,
    Alt,
    Both,
    Byte,
    Cat,
    Chars,
    Not,
    Repeat,
    Term,
    Words,
)

_POSITIONS = 50_000


class NoDfa(Exception):
    """It would be too large, or the term is of an unknown kind."""


class Dfa(NamedTuple):
    """It starts in state 0."""

    table: NDArray[np.int32]  # by state and class
    marks: NDArray[Any]  # by state: nonzero if it accepts. States with other marks stay apart


def product(first: Dfa, second: Dfa, mark: Callable[[Any, Any], Any], most: int) -> Dfa:
    size, numbers, pairs, rows = len(second.table), {0: 0}, [0], []
    for pair in pairs:
        row = (first.table[pair // size] * np.int64(size) + second.table[pair % size]).tolist()
        for new in set(row).difference(numbers):
            numbers[new] = len(pairs)
            pairs.append(new)
        rows.append([numbers[one] for one in row])
        if len(pairs) > most:
            raise NoDfa
    left, right = np.divmod(pairs, size)
    return _minimal(np.array(rows, np.int32), mark(first.marks[left], second.marks[right]))


def _minimal(table: NDArray[np.int32], marks: NDArray[Any]) -> Dfa:
    """Moore's algorithm, with rows compared by a random hash."""
    weights = np.random.default_rng(0).integers(2**62, size=table.shape[1] + 1)
    blocks, count = marks.astype(np.int64), 0
    while True:
        hashes = blocks[table] @ weights[1:] + blocks * weights[0]
        _, firsts, blocks = np.unique(hashes, return_index=True, return_inverse=True)
        if len(firsts) == count:
            break
        count = len(firsts)
    order = firsts.argsort()  # so that state 0 stays first
    renumbered = order.argsort().astype(np.int32)
    return Dfa(renumbered[blocks[table[firsts[order]]]], marks[firsts[order]])


class Determinizer:
    """`classes` must keep apart all bytes that the terms do. Past `most` states it gives up."""

    def __init__(self, classes: tuple[bytes, ...], most: int):
        self._classes, self._most = classes, most
        self._done: dict[Term, Dfa] = {}

    def dfa(self, term: Term) -> Dfa:
        if term not in self._done:
            if isinstance(term, Not):
                table, marks = self.dfa(term.parts[0])
                self._done[term] = Dfa(table, ~marks)
            elif isinstance(term, Both) or (isinstance(term, Alt) and not term.simple):
                mark = np.logical_and if isinstance(term, Both) else np.logical_or
                parts = map(self.dfa, term.parts)
                self._done[term] = reduce(
                    lambda one, other: product(one, other, mark, self._most), parts
                )
            else:
                self._done[term] = _Glushkov(self._classes, self.dfa).determinized(term, self._most)
        return self._done[term]


class _Fragment(NamedTuple):
    first: int  # sets of positions, as bit masks
    last: int
    nullable: bool


class _Glushkov:
    """A position is one byte of the pattern. Position 0 stands for the end."""

    def __init__(self, classes: tuple[bytes, ...], dfa: Callable[[Term], Dfa]):
        self._examples, self._dfa = [group[0] for group in classes], dfa
        self._follow = [0]
        self._positions: dict[int, int] = {}  # by the bytes that they read, as a bit mask

    def determinized(self, term: Term, most: int) -> Dfa:
        start = self._join(self._fragment(term), _Fragment(1, 0, False)).first
        reading = [
            sum(positions for mask, positions in self._positions.items() if mask >> byte & 1)
            for byte in self._examples
        ]
        states, numbers, rows = [start], {start: 0}, []
        targets: dict[int, int] = {}
        for state in states:
            row = []
            for read in (state & positions for positions in reading):
                if read not in targets:
                    after = 0
                    for position in _bits(read):
                        after |= self._follow[position]
                    targets[read] = numbers.setdefault(after, len(states))
                    states += [after] * (targets[read] == len(states))
                row.append(targets[read])
            rows.append(row)
            if len(states) > most:
                raise NoDfa
        return _minimal(np.array(rows, np.int32), np.array([bool(state & 1) for state in states]))

    def _fragment(self, term: Term) -> _Fragment:
        if isinstance(term, Byte):
            return self._position(term.mask)
        if isinstance(term, Both | Not):
            return self._embedded(self._dfa(term))
        if isinstance(term, Repeat):
            return self._repeat(term)
        if isinstance(term, Cat):
            return reduce(self._join, map(self._fragment, term.parts))
        if isinstance(term, Words):
            texts = ([self._position(1 << byte) for byte in text] for text in term.texts)
            ways = [reduce(self._join, text, _Fragment(0, 0, True)) for text in texts]
        elif isinstance(term, Alt | Chars) or term is NOTHING:
            ways = [self._fragment(part) for part in term.inner]
        else:  # another module's own automaton, which shows no parts
            raise NoDfa
        firsts, lasts = sum(way.first for way in ways), sum(way.last for way in ways)
        return _Fragment(firsts, lasts, any(way.nullable for way in ways))

    def _repeat(self, term: Repeat) -> _Fragment:
        tail = _Fragment(0, 0, True)
        if term.high is None:
            loop = self._fragment(term.parts[0])
            tail = self._join(loop, loop)._replace(nullable=True)
        for _ in range(0 if term.high is None else term.high - term.low):
            tail = self._join(self._fragment(term.parts[0]), tail)._replace(nullable=True)
        for _ in range(term.low):
            tail = self._join(self._fragment(term.parts[0]), tail)
        return tail

    def _embedded(self, dfa: Dfa) -> _Fragment:
        """A position for each pair of states that a byte joins."""
        leaving, targets = [], {}
        for row in dfa.table.tolist():
            masks: dict[int, int] = {}
            for byte, target in zip(self._examples, row, strict=True):
                masks[target] = masks.get(target, 0) | 1 << byte
            edges = {self._position(mask).first: target for target, mask in masks.items()}
            leaving.append(sum(edges))
            targets.update(edges)
        for position, target in targets.items():
            self._follow[position.bit_length() - 1] = leaving[target]
        last = sum(position for position, target in targets.items() if dfa.marks[target])
        return _Fragment(leaving[0], last, bool(dfa.marks[0]))

    def _position(self, mask: int) -> _Fragment:
        if len(self._follow) > _POSITIONS:
            raise NoDfa
        bit = 1 << len(self._follow)
        self._follow.append(0)
        self._positions[mask] = self._positions.get(mask, 0) | bit
        return _Fragment(bit, bit, False)

    def _join(self, left: _Fragment, right: _Fragment) -> _Fragment:
        for position in _bits(left.last):
            self._follow[position] |= right.first
        first = left.first | right.first * left.nullable
        last = right.last | left.last * right.nullable
        return _Fragment(first, last, left.nullable and right.nullable)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index
