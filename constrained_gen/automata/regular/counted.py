"""Hard intersections of patterns, as a minimal DFA beside a count of characters.

A lexer that works on derivatives needs a state for each pair of a pattern's state and a length, and
must prove of each that it has a match. Here a table by state and remaining length says so.

Regular parts go through Glushkov's automaton and the subset construction, and intersections and
complements through products. Minimising after each step keeps the products small.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.memo import memoized, memoized_by_key
from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.shortest import byte_classes, is_prefix_free
from constrained_gen.automata.regular.strings import KEY_TEXT, QUOTE
from constrained_gen.automata.regular.terms import ANY_TEXT, NOTHING, Both, Cat, Repeat, Term
from constrained_gen.concurrency import checkpoint

_POSITIONS = 50_000
_HARD = 12  # matches that may be under way at once; from here llguidance's masks get slow
_STATES, _FEW_STATES = 30_000, 2000  # where the DFA is needed, and where it only saves time
_SHORT = 8  # a minimum length with few enough states to do without
_CELLS = 20_000_000  # states times the minimum length
_TEXT_BYTES = 20_000_000
_NEVER = 1 << 30
_ACCEPTS, _WHOLE = 1, 2  # marks of a state; the second is that it is between characters


class _NoDfa(Exception):
    """It would be too large, or the term is of an unknown kind."""


class Dfa(NamedTuple):
    """A DFA over classes of bytes. It starts in state 0."""

    table: NDArray[np.int32]  # by state and class
    marks: NDArray[Any]  # by state: nonzero if it accepts. States with other marks stay apart


def is_hard(ways: Sequence[Term]) -> bool:
    """Whether these alternatives intersect many patterns that can match anywhere."""
    return sum(_threads(term, False) for term in ways if not term.simple) >= _HARD


@memoized_by_key
def _threads(term: Term, anywhere: bool) -> int:
    """About how many matches can begin at any point of the text."""
    if isinstance(term, Cat):
        count = 0
        for part in term.parts:
            count += _threads(part, anywhere)
            anywhere = _is_wide_loop(part) or (anywhere and part.nullable)
        return count
    if term.parts:
        return 0 if _is_wide_loop(term) else sum(_threads(part, anywhere) for part in term.parts)
    return anywhere * (len(term.texts) if isinstance(term, terms.Words) else 1)


def _is_wide_loop(term: Term) -> bool:
    is_loop = isinstance(term, Repeat) and term.high is None
    return is_loop and all(term.parts[0].after(byte).nullable for byte in b"aZ0 ")


def determinized_string(ways: Sequence[Term], most: int = _STATES) -> Term | None:
    """`determinized` for terms of JSON strings, which have their quotes."""
    inside = determinized([terms.cat(*term.parts[1:-1]) for term in ways], KEY_TEXT, most)
    return inside and terms.cat(QUOTE, inside, QUOTE)


def is_string(term: Term) -> bool:
    return isinstance(term, Cat) and term.parts[0] is QUOTE and term.parts[-1] is QUOTE


@memoized
def tabulated_string(term: Term) -> Term:
    """The same JSON strings, as a small DFA if that makes endings cheaper to find."""
    return (determinized_string([term], _FEW_STATES) if is_slow_string(term) else None) or term


@memoized
def tabulated_text(term: Term) -> Term:
    return (determinized([term], ANY_TEXT, _FEW_STATES) if is_slow(term) else None) or term


def is_slow_string(term: Term) -> bool:
    return is_string(term) and is_slow(terms.cat(*term.parts[1:-1]))


def is_slow(term: Term) -> bool:
    """Whether its endings take a search at every step."""
    is_long = isinstance(term, Repeat) and term.low > _SHORT and is_prefix_free(term.parts[0])
    return is_long or not (term.simple or holds_counted(term))


def determinized(ways: Sequence[Term], text: Term = ANY_TEXT, most: int = _STATES) -> Term | None:
    """The alternatives as `Counted` terms, if they get a DFA. `text` is any run of characters."""
    by_length: dict[Repeat, list[Term]] = {}
    assert isinstance(text, Repeat)
    for term in ways:
        parts = term.parts if isinstance(term, Both) else (term,)
        runs = [p for p in parts if isinstance(p, Repeat) and is_prefix_free(p.parts[0])]
        run = max(runs, key=lambda run: max(run.low, run.high or 0), default=text)
        rest = terms.both(*(part for part in parts if part is not run))
        by_length.setdefault(run, []).append(rest)
    try:
        found = [(Endings(terms.alt(*rests), run, most), run) for run, rests in by_length.items()]
    except (_NoDfa, RecursionError):
        return None
    return terms.alt(*(endings.term(0, run.low, run.high) for endings, run in found))


class Endings:
    """The DFA of a pattern over whole characters, and the shortest way to finish from each state.

    A `level` is how many characters are still required.
    """

    def __init__(self, pattern: Term, run: Repeat, most: int):
        self.is_free = pattern is terms.both()  # whether only the length is limited
        (self.unit,), every_byte = run.parts, (1 << 256) - 1
        classes = byte_classes(terms.byte_sets(pattern) | terms.byte_sets(self.unit) | {every_byte})
        dfa_of = _determinizer(classes, most)
        dfa = _product(dfa_of(pattern), dfa_of(terms.repeat(self.unit)), _marks, most)
        if len(dfa.table) * run.low > _CELLS:
            raise _NoDfa
        self.heads = frozenset(sum(1 << byte for byte in group) for group in classes)
        self.table = np.zeros((len(dfa.table), 256), np.int32)  # by state and byte
        for column, group in zip(dfa.table.T, classes, strict=True):
            self.table[:, np.frombuffer(group, np.uint8)] = column[:, None]
        self.accepts = dfa.marks & _ACCEPTS > 0
        self.counts = (dfa.marks & _WHOLE > 0).astype(np.int32)  # the characters that end on entry
        # By level and state: characters beyond the level, the next byte, and an id of the ending.
        self.extra, self._byte, self.kind = _solve(dfa, bytes(c[0] for c in classes), run.low)
        self._texts: dict[tuple[int, int], bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def can_end(self, state: Any, low: Any, high: Any) -> Any:
        """Whether `low` to `high` more characters can make a match. It takes arrays too."""
        return self.extra[low, state] <= (_NEVER - 1 if high is None else high - low)

    def term(self, state: int, low: int, high: int | None) -> Term:
        if not self.can_end(state, low, high):
            return NOTHING
        key = "counted", id(self), state, low, high
        return terms.shared(key, Counted, self, state, low, high)

    def text(self, state: int, level: int) -> bytes:
        with self._lock:
            if self._size > _TEXT_BYTES:
                self._texts, self._size = {}, 0
            path = []
            while (key := (level, self.kind.item(level, state))) not in self._texts:
                if not level and self.accepts[state]:
                    self._texts[key] = b""
                    break
                path.append((key, byte := self._byte.item(level, state)))
                state = self.table.item(state, byte)
                level = max(0, level - self.counts.item(state))
            text = self._texts[key]
            for key, byte in reversed(path):
                text = self._texts[key] = bytes([byte]) + text
                self._size += len(text) + 100
            return text


def _marks(matches: NDArray[np.bool_], whole: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.where(whole, _WHOLE + matches * _ACCEPTS, 0)


def _solve(
    dfa: Dfa, examples: bytes, levels: int
) -> tuple[NDArray[np.int32], NDArray[np.uint8], NDArray[np.int32]]:
    """Dynamic programming, a level at a time. A cost is 256 * characters + bytes."""
    table, states = dfa.table, np.arange(len(dfa.table))
    whole, accepts = dfa.marks & _WHOLE > 0, dfa.marks & _ACCEPTS > 0
    by_class, never = np.frombuffer(examples, np.uint8), _NEVER << 8
    shape = levels + 1, len(table)
    extra, kind = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    byte = np.zeros(shape, np.uint8)
    below = hashes = np.zeros(len(table), np.int64)
    is_stable = False
    for level in range(levels + 1):
        if not is_stable:
            # Bytes count only up to the end of a character, and break ties in favour of short ones.
            cost, before = np.full(len(table), never), None
            while before is None or (cost != before).any():
                entering = np.where(whole, (below if level else cost + 256) & ~255, cost) + 1
                before, cost = cost, np.minimum(entering[table].min(axis=1), never)
                cost[accepts & (level == 0)] = 0
            choice = entering[table].argmin(axis=1)
            is_stable, below = level > 0 and bool((cost == below).all()), cost
        extra[level], byte[level], target = cost >> 8, by_class[choice], table[states, choice]
        # Equal hashes mean equal texts. They settle once the longest chain has been followed.
        live, lower, hashes = cost < never, hashes, np.zeros(len(table), np.int64)
        moves, before = live & ~(accepts & (level == 0)), None
        while before is None or (hashes != before).any():
            rest = (
                np.where(whole[target], lower[target], hashes[target]) if level else hashes[target]
            )
            before, hashes = hashes, (rest * 0x2545F4914F6CDD1D + byte[level] + 1) * moves
        kind[level] = np.unique(hashes, return_inverse=True)[1]
    return extra, byte, kind


class Counted(Term):
    """From `low` to `high` more characters that lead the DFA from `state` to acceptance."""

    simple = False

    def __init__(self, endings: Endings, state: int, low: int, high: int | None):
        super().__init__()
        self.endings, self.state, self.low, self.high = endings, state, low, high
        self.nullable = not low and bool(endings.accepts[state])
        self.least, self.heads = low, endings.heads

    @property
    def spelling(self) -> Term:
        """Any text of its length, for a backend to allow while a check enforces the DFA."""
        return terms.repeat(self.endings.unit, self.low, self.high)

    def unbounded(self) -> Term:
        """Without its maximum, if that changes no ending."""
        return self.endings.term(self.state, self.low, None) if self.endings.is_free else self

    def find(self) -> bytes:
        return self.endings.text(self.state, self.low)

    def _derive(self, byte: int) -> Term:
        state = self.endings.table.item(self.state, byte)
        count = self.endings.counts.item(state)
        high = None if self.high is None else self.high - count
        return self.endings.term(state, max(0, self.low - count), high)


def holds_counted(term: Term) -> bool:
    is_leaf = term.simple or not isinstance(term, Cat | terms.Alt)
    return isinstance(term, Counted) if is_leaf else any(map(holds_counted, term.parts))


def _product(first: Dfa, second: Dfa, mark: Callable[[Any, Any], Any], most: int) -> Dfa:
    size, numbers, pairs, rows = len(second.table), {0: 0}, [0], []
    for pair in pairs:
        row = (first.table[pair // size] * np.int64(size) + second.table[pair % size]).tolist()
        for new in set(row).difference(numbers):
            numbers[new] = len(pairs)
            pairs.append(new)
        rows.append([numbers[one] for one in row])
        if len(pairs) > most:
            raise _NoDfa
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


def _determinizer(classes: tuple[bytes, ...], most: int) -> Callable[[Term], Dfa]:
    """`classes` must keep apart all bytes that the terms do. Past `most` states it gives up."""

    @cache
    def dfa_of(term: Term) -> Dfa:
        if isinstance(term, terms.Not):
            table, marks = dfa_of(term.parts[0])
            return Dfa(table, ~marks)
        if isinstance(term, Both) or (isinstance(term, terms.Alt) and not term.simple):
            mark = np.logical_and if isinstance(term, Both) else np.logical_or
            return reduce(partial(_product, mark=mark, most=most), map(dfa_of, term.parts))
        return _Glushkov(classes, dfa_of).determinized(term, most)

    return dfa_of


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
            checkpoint()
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
                raise _NoDfa
        return _minimal(np.array(rows, np.int32), np.array([bool(state & 1) for state in states]))

    def _fragment(self, term: Term) -> _Fragment:
        if isinstance(term, terms.Byte):
            return self._position(term.mask)
        if isinstance(term, Both | terms.Not):
            return self._embedded(self._dfa(term))
        if isinstance(term, Repeat):
            return self._repeat(term)
        if isinstance(term, Cat):
            return reduce(self._join, map(self._fragment, term.parts))
        if isinstance(term, terms.Words):
            texts = ([self._position(1 << byte) for byte in text] for text in term.texts)
            ways = [reduce(self._join, text, _Fragment(0, 0, True)) for text in texts]
        elif isinstance(term, terms.Alt | terms.Chars) or term is NOTHING:
            ways = [self._fragment(part) for part in term.inner]
        else:  # another module's own automaton, which shows no parts
            raise _NoDfa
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
            raise _NoDfa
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
