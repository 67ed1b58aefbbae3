"""Hard intersections of patterns, as a DFA beside a count of characters.

A lexer that works on derivatives needs a state for each pair of a pattern's state and a length, and
must prove of each that it has a match. Here a table by state and remaining length says so.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.determinize import Determinizer, Dfa, NoDfa, product
from constrained_gen.automata.regular.shortest import byte_classes, is_prefix_free
from constrained_gen.automata.regular.strings import KEY_TEXT
from constrained_gen.automata.regular.terms import (
    ANY_TEXT,
    NOTHING,
    Alt,
    Both,
    Cat,
    Repeat,
    Term,
    Words,
    alt,
    both,
    byte_sets,
    cat,
    literal,
    repeat,
    shared,
)

_HARD = 12  # matches that may be under way at once; from here llguidance's masks get slow
_STATES, _FEW_STATES = 30_000, 2000  # where the DFA is needed, and where it only saves time
_SHORT = 8  # a minimum length with few enough states to do without
_QUOTE = literal('"')
_CELLS = 20_000_000  # states times the minimum length
_TEXT_BYTES = 20_000_000
_NEVER = 1 << 30
_ACCEPTS, _WHOLE = 1, 2  # marks of a state; the second is that it is between characters


def is_hard(terms: Sequence[Term]) -> bool:
    """Whether these alternatives intersect many patterns that can match anywhere."""
    return sum(_threads(term, False) for term in terms if not term.simple) >= _HARD


def _threads(term: Term, anywhere: bool) -> int:
    """About how many matches can begin at any point of the text."""
    if (key := f"threads {anywhere}") not in term.notes:
        if isinstance(term, Cat):
            count = 0
            for part in term.parts:
                count += _threads(part, anywhere)
                anywhere = _is_wide_loop(part) or (anywhere and part.nullable)
        elif term.parts:
            count = 0 if _is_wide_loop(term) else sum(_threads(p, anywhere) for p in term.parts)
        else:
            count = anywhere * (len(term.texts) if isinstance(term, Words) else 1)
        term.notes[key] = count
    return int(term.notes[key])


def _is_wide_loop(term: Term) -> bool:
    is_loop = isinstance(term, Repeat) and term.high is None
    return is_loop and all(term.parts[0].after(byte).nullable for byte in b"aZ0 ")


def determinized_string(terms: Sequence[Term], most: int = _STATES) -> Term | None:
    """For JSON strings, with their quotes."""
    inside = determinized([cat(*term.parts[1:-1]) for term in terms], KEY_TEXT, most)
    return inside and cat(_QUOTE, inside, _QUOTE)


def is_string(term: Term) -> bool:
    return isinstance(term, Cat) and term.parts[0] is _QUOTE and term.parts[-1] is _QUOTE


def tabulated_string(term: Term) -> Term:
    """The same JSON strings, as a small DFA if that makes endings cheaper to find."""
    if "tabulated" not in term.notes:
        pays = is_string(term) and _is_slow(cat(*term.parts[1:-1]))
        term.notes["tabulated"] = determinized_string([term], _FEW_STATES) if pays else None
    return term.notes["tabulated"] or term


def tabulated_text(term: Term) -> Term:
    if "tabulated text" not in term.notes:
        found = determinized([term], ANY_TEXT, _FEW_STATES) if _is_slow(term) else None
        term.notes["tabulated text"] = found
    return term.notes["tabulated text"] or term


def _is_slow(term: Term) -> bool:
    is_long = isinstance(term, Repeat) and term.low > _SHORT and is_prefix_free(term.parts[0])
    return is_long or not (term.simple or holds_counted(term))


def determinized(terms: Sequence[Term], text: Term = ANY_TEXT, most: int = _STATES) -> Term | None:
    """The alternatives as `Counted` terms, if they get a DFA. `text` is any run of characters."""
    by_length: dict[Repeat, list[Term]] = {}
    assert isinstance(text, Repeat)
    for term in terms:
        parts = term.parts if isinstance(term, Both) else (term,)
        runs = [p for p in parts if isinstance(p, Repeat) and is_prefix_free(p.parts[0])]
        run = max(runs, key=lambda run: max(run.low, run.high or 0), default=text)
        by_length.setdefault(run, []).append(both(*(part for part in parts if part is not run)))
    try:
        found = [(Endings(alt(*rests), run, most), run) for run, rests in by_length.items()]
    except (NoDfa, RecursionError):
        return None
    return alt(*(endings.term(0, run.low, run.high) for endings, run in found))


class Endings:
    """The DFA of a pattern over whole characters, and the shortest way to finish from each state.

    A `level` is how many characters are still required.
    """

    def __init__(self, pattern: Term, run: Repeat, most: int):
        self.is_free = pattern is both()  # of any rule but the length
        (self.unit,), every_byte = run.parts, (1 << 256) - 1
        classes = byte_classes(byte_sets(pattern) | byte_sets(self.unit) | {every_byte})
        compiler = Determinizer(classes, most)
        dfa = product(compiler.dfa(pattern), compiler.dfa(repeat(self.unit)), _marks, most)
        if len(dfa.table) * run.low > _CELLS:
            raise NoDfa
        self.heads = frozenset(sum(1 << byte for byte in group) for group in classes)
        self.table = np.zeros((len(dfa.table), 256), np.int32)  # by state and byte
        for column, group in zip(dfa.table.T, classes, strict=True):
            self.table[:, np.frombuffer(group, np.uint8)] = column[:, None]
        self.accepts = dfa.marks & _ACCEPTS > 0
        self.counts = (dfa.marks & _WHOLE > 0).astype(np.int32)  # the characters that end on entry
        # By level and state: characters beyond the level, the next byte, and a number for the text.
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
        return shared(("counted", id(self), state, low, high), Counted, self, state, low, high)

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
    """Dynamic programming, a level at a time. A cost has characters above and bytes below."""
    table, states = dfa.table, np.arange(len(dfa.table))
    whole, accepts = dfa.marks & _WHOLE > 0, dfa.marks & _ACCEPTS > 0
    by_class, never = np.frombuffer(examples, np.uint8), _NEVER << 8
    shape = levels + 1, len(table)
    extra, byte, kind = (
        np.zeros(shape, np.int32),
        np.zeros(shape, np.uint8),
        np.zeros(shape, np.int32),
    )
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
        """At the start: what a backend may allow, if a check does the rest."""
        return repeat(self.endings.unit, self.low, self.high)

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
    is_plain = term.simple or not isinstance(term, Cat | Alt)
    return isinstance(term, Counted) if is_plain else any(map(holds_counted, term.parts))
