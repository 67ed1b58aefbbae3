"""The substrings of a source text, as a term over their JSON spelling.

There is no index to build. A term holds the offsets at which the text so far occurs, and each byte
keeps those that go on with it, as a suffix tree would if it were expanded only where text goes.
"""

from __future__ import annotations

import itertools
import json
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen import limits
from constrained_gen.automata.memo import memoized_by_key
from constrained_gen.automata.regular.patterns import PatternError
from constrained_gen.automata.regular.strings import QUOTE, spell
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term, cat
from constrained_gen.concurrency import cached_property

Offsets = NDArray[np.int32]

_MARK = ord('"')
_NO_BYTE = 0xFF  # UTF-8 never holds it
_ASCII_WIDTHS = [len(spell(chr(point))) - 2 for point in range(0x80)]
# The bytes of a character in JSON, by the first code point that has as many.
_WIDTH_FROM = np.array([*range(0x80), 0x80, 0x800, 0x10000], np.uint32)
_WIDTHS = np.array([*_ASCII_WIDTHS, 2, 3, 4], np.int32)
_KEPT_BYTES, _TERM_BYTES = 64 << 20, 1000  # of the terms that one rule remembers
_PATTERN_STATES, _PATTERN_CELLS = 20_000, 30_000_000


class QuoteRule(NamedTuple):
    """What a quote must meet, besides being in the source. Lengths are in characters."""

    low: int = 0
    high: int | None = None
    pattern: Term | None = None  # for the rest of the JSON string, after its opening mark
    values: tuple[str, ...] | None = None  # if given, these have met all else


class Source:
    """A text to quote from. No quote holds a character that `unwritable` matches."""

    def __init__(self, text: str, unwritable: re.Pattern[str]):
        if len(text) > limits.SOURCE_LENGTH:
            raise ValueError(
                f"The source has {len(text):,} characters, and the limit is "
                f"{limits.SOURCE_LENGTH:,}. Split it up."
            )
        self.text, self._unwritable = text, unwritable
        spelt = json.dumps(text, ensure_ascii=False).encode(errors="surrogatepass")
        self.data = spelt[1:-1] + bytes([_NO_BYTE])
        self.bytes = np.frombuffer(self.data, np.uint8)
        self.points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        self.offsets: Offsets = np.zeros(len(text) + 1, np.int32)  # in `data`, by character
        widths = _WIDTHS[_WIDTH_FROM.searchsorted(self.points, "right") - 1]
        widths.cumsum(out=self.offsets[1:])
        between = np.zeros(len(self.data), np.uint8)
        between[self.offsets] = 1
        self.is_boundary = between.tobytes()  # by offset: whether a character begins there

    @memoized_by_key
    def term(self, rule: QuoteRule) -> Term:
        """The quotes that meet the rule, as JSON strings. Raises `PatternError`."""
        occurrences = Occurrences(self, rule)
        return cat(QUOTE, occurrences.root) if len(occurrences.starts) else NOTHING

    def furthest(self, high: int | None) -> Offsets:
        """For each character, the index at which a quote that begins there ends at the latest."""
        size = len(self.text)
        ends = np.full(size + 1, size, np.int32)
        if barred := [found.start() for found in self._unwritable.finditer(self.text)]:
            ends[barred] = barred
            ends = np.minimum.accumulate(ends[::-1])[::-1]
        if high is None or high >= size:
            return ends
        return np.minimum(ends, np.arange(high, high + size + 1, dtype=np.int32))


class Occurrences:
    """Where quotes that meet a rule begin in `Source.data`, and each one's first and last end.

    The shortest come first. An ending always follows the first occurrence that is left, so it
    stays the same while it is being written.
    """

    def __init__(self, source: Source, rule: QuoteRule):
        self.source, self.pattern = source, rule.pattern
        found = _spans(source, rule)
        self.starts, self.firsts, self.lasts = (source.offsets[indices] for indices in found)
        if (lengths := self.firsts - self.starts).any():
            order = lengths.argsort(kind="stable")
            self.starts, self.firsts = self.starts[order], self.firsts[order]
            self.lasts = self.lasts[order]
        self._kept = 0

    @cached_property
    def root(self) -> Substring:
        return Substring(self, np.arange(len(self.starts), dtype=np.int32), 0, self.pattern)

    @property
    def longest_ending(self) -> int:
        """No quote that has begun needs more bytes than this to finish."""
        ends = self.firsts if self.pattern is None else self.lasts
        return max(int((ends - self.starts).max()), *_ASCII_WIDTHS) + 1

    def ending(self, index: int, length: int, pattern: Term | None) -> bytes:
        """The rest of an occurrence after `length` bytes, which have led to `pattern`."""
        data, is_boundary = self.source.data, self.source.is_boundary
        start = self.starts.item(index) + length
        end = is_boundary.index(1, max(start, self.firsts.item(index)))
        if pattern is not None:
            pattern = pattern.after_text(data[start:end])
            while not pattern.after(_MARK).nullable:
                following = is_boundary.index(1, end + 1)
                pattern, end = pattern.after_text(data[end:following]), following
        return data[start:end] + b'"'

    def count(self, size: int) -> None:
        """Counts the memory of a new term. Past a bound, the cached terms are dropped."""
        self._kept += size
        if self._kept > _KEPT_BYTES:
            self._kept = 0
            self.root.forget()


class Substring(Term):
    """The rest of a quote, and its closing mark, after `length` bytes of the `live` occurrences."""

    simple = False
    least = 1

    def __init__(self, occurrences: Occurrences, live: Offsets, length: int, pattern: Term | None):
        super().__init__()
        self.occurrences, self.live, self.length, self.pattern = occurrences, live, length, pattern

    @cached_property
    def heads(self) -> frozenset[int]:
        return frozenset(1 << byte for byte in self.next_bytes)

    @cached_property
    def next_bytes(self) -> set[int]:
        found = self._following
        distinct = np.flatnonzero(np.bincount(found)) if len(found) > 256 else found
        closing = [_MARK] if self.find() == b'"' else []
        return {*distinct.tolist(), *closing} - {_NO_BYTE}

    def find(self) -> bytes:
        return self.occurrences.ending(self.live.item(0), self.length, self.pattern)

    def forget(self) -> None:
        self._next = {}

    @cached_property
    def _following(self) -> NDArray[np.uint8]:
        """The next byte of each live occurrence."""
        occurrences = self.occurrences
        offsets = occurrences.starts[self.live] + self.length
        found: NDArray[np.uint8] = occurrences.source.bytes[offsets]
        found[offsets >= occurrences.lasts[self.live]] = _NO_BYTE
        return found

    def _derive(self, byte: int) -> Term:
        occurrences, live = self.occurrences, self.live
        offset = occurrences.starts.item(first := live.item(0)) + self.length
        if byte == _MARK and occurrences.source.is_boundary[offset]:
            return EMPTY if self.find() == b'"' else NOTHING
        if len(live) == 1:  # as it mostly is after a word or two; NumPy would take far longer
            if occurrences.source.data[offset] != byte or offset >= occurrences.lasts.item(first):
                return NOTHING
        else:
            live = live[self._following == byte]
            if byte == _NO_BYTE or not len(live):
                return NOTHING
        occurrences.count(_TERM_BYTES + live.nbytes)
        pattern = self.pattern and self.pattern.after(byte)
        return Substring(occurrences, live, self.length + 1, pattern)


def _spans(source: Source, rule: QuoteRule) -> tuple[NDArray[Any], ...]:
    """Each occurrence's start, first end and last end, as indices of characters."""
    if rule.values is not None:
        found = ((source.text.find(value), len(value)) for value in rule.values)
        spans = np.array([(at, at + size) for at, size in found if at >= 0], np.intp).reshape(-1, 2)
        return spans[:, 0], spans[:, 1], spans[:, 1]
    lasts = source.furthest(rule.high)
    firsts = np.arange(rule.low, rule.low + len(lasts))
    if rule.pattern is not None:
        firsts, lasts = _matches(source, rule.pattern, rule.low, lasts)
    starts = np.flatnonzero(firsts <= lasts)
    return starts, firsts[starts], lasts[starts]


def _matches(
    source: Source, pattern: Term, low: int, furthest: Offsets
) -> tuple[NDArray[Any], Offsets]:
    """By character, the first and last end of a match from there. All starts step at once."""
    points, classes = np.unique(source.points, return_inverse=True)
    dfa = _CharacterDfa(pattern, [chr(point) for point in points.tolist()])
    firsts, lasts = np.full(len(furthest), len(furthest)), np.full(len(furthest), -1, np.int32)
    starts, states = np.arange(len(furthest)), np.ones(len(furthest), np.int32)
    for length in itertools.count():
        if length >= low:
            matched = starts[dfa.accepts[states]]
            firsts[matched[lasts[matched] < 0]] = matched[lasts[matched] < 0] + length
            lasts[matched] = matched + length
        going = (states > 0) & (starts + length < furthest[starts])
        starts, states = starts[going], states[going]
        if not len(starts):
            break
        states = dfa.step(states, classes[starts + length])
    return firsts, lasts


class _CharacterDfa:
    """A pattern's transitions on some characters, filled in as they are used. State 0 is dead."""

    def __init__(self, pattern: Term, characters: list[str]):
        self._characters = characters
        self._terms = [NOTHING, pattern]
        self._numbers = {NOTHING: 0, pattern: 1}
        self._table = np.full(2 * len(characters), -1, np.int32)
        self.accepts = np.array([False, pattern.after(_MARK).nullable])

    def step(self, states: Offsets, classes: NDArray[np.intp]) -> Offsets:
        cells = states * len(self._characters) + classes
        following: Offsets = self._table[cells]
        if following.min() < 0:
            self._fill(np.unique(cells[following < 0]).tolist())
            following = self._table[cells]
        return following

    def _fill(self, cells: list[int]) -> None:
        terms, width = self._terms, len(self._characters)
        for cell in cells:
            term = terms[cell // width].after_text(spell(self._characters[cell % width])[1:-1])
            if term not in self._numbers:
                self._numbers[term] = len(terms)
                terms.append(term)
            self._table[cell] = self._numbers[term]
            if len(terms) > _PATTERN_STATES or len(terms) * width > _PATTERN_CELLS:
                raise PatternError("its pattern takes too many states on this source; simplify it")
        new = [term.after(_MARK).nullable for term in terms[len(self.accepts) :]]
        self.accepts = np.append(self.accepts, np.array(new, bool))
        if len(terms) * width > len(self._table):
            self._table = np.append(self._table, np.full(len(terms) * width, -1, np.int32))
