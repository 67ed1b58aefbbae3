"""Where a value stands in a text."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property
from itertools import accumulate

import regex

from constrained_gen.tasks.extraction.conversion import dates, numbers
from constrained_gen.tasks.extraction.conversion.notation import (
    LETTER,
    Notation,
    Words,
    fold,
    occurrences,
)
from constrained_gen.tasks.extraction.conversion.numbers import Expression

Span = tuple[int, int]

_INSIDE_A_WORD = regex.compile(rf"(?<={LETTER}|\d)(?:{LETTER}|\d)")
# All hyphens in a word are skipped: one at a line break may or may not belong to it.
_UNITS = regex.compile(r"(?P<skipped>(?<=[\p{L}\p{M}])[-‐](?=\s*\p{L})|[\s\xad\u200b]+)|\X")
_HYPHEN = re.compile(r"-(?<=[a-z]-)(?=\s*[a-z])")
_MARKS = dict(zip(map(ord, "‘’‚ʼ“”„‐"), "''''\"\"\"-", strict=True))
_SKIPPED = b"-" + bytes(code for code in range(128) if chr(code).isspace())
_BLOCK = re.compile(r"(?s).{1,64}\S*")
_SIGN = regex.compile(r"\p{Sc}")
_SIGN_BEFORE = regex.compile(r"(?r)(?:\b[A-Z]{1,3})?\p{Sc}")
_MARGINS = {"date": 32, "time": 32, "date-time": 64}


class Finder:
    """Finds values in one text. Each index is built on first use."""

    def __init__(self, text: str, notation: Notation) -> None:
        self.text = text
        self.notation = notation
        self._dates: dict[str, list[Span]] = {}
        self._numbers: dict[str, dict[Decimal, dict[Span, Expression]]] = {}

    def strings(self, value: str) -> list[Span]:
        """All places of the best kind of match that there is."""
        if not value.strip():
            return []
        exact = list(occurrences(self.text, value))
        return (
            list(filter(self._is_whole, exact))
            or list(filter(self._is_whole, self._loose(value)))
            or exact
        )

    def numbers(self, json: str) -> list[Span]:
        """All expressions that may mean this number."""
        with suppress(InvalidOperation):
            value = Decimal(json)
            digits = "".join(map(str, value.as_tuple().digits)).strip("0")
            found = self._by_value("*").get(value, {}) | self._by_value(digits).get(value, {})
            credible = [span for span, one in found.items() if one.is_credible(self.notation)]
            return sorted(credible or [span for span in found if span[1] - span[0] > 2])
        return []

    def dates(self, json: str, format: str) -> list[Span]:
        """All expressions that may mean this date, time or date-time."""
        if format not in self._dates:
            windows = dates.windows(self._words, format)
            self._dates[format] = [one for a, b in windows for one in self._dates_in(a, b, format)]
        wanted = json.upper().replace('Z"', '+00:00"')
        day = "" if format == "time" else wanted[9:11].lstrip("0")
        return [
            (start, end)
            for start, end in self._dates[format]
            if day in self._folded[start:end]
            if any(
                r.json == wanted for r in dates.read(self.text[start:end], format, self.notation)
            )
        ]

    def around(self, span: Span, kind: str = "number") -> Span:
        """The span, extended over the expressions of that kind that it overlaps."""
        found = self._overlapping(span, kind)
        return (min(span[0], found[0][0]), max(span[1], found[-1][1])) if found else span

    def within(self, span: Span, kind: str) -> Span:
        """The span's only expression of that kind, with its currency sign; or else the span."""
        found = self._overlapping(span, kind)
        if len(found) != 1 or found[0][0] < span[0] or found[0][1] > span[1]:
            return span
        start, end = found[0]
        if kind == "number" and (sign := _SIGN_BEFORE.match(self.text, span[0], start)):
            return sign.start(), end
        return start, end + bool(kind == "number" and _SIGN.match(self.text, end, span[1]))

    def _overlapping(self, span: Span, kind: str) -> list[Span]:
        if kind == "number":
            near = numbers.scan(self.text, self._folded, span)
            return [one[:2] for one in near if one.is_credible(self.notation)]
        found = self._dates_in(max(span[0] - _MARGINS[kind], 0), span[1] + _MARGINS[kind], kind)
        return [(start, end) for start, end in found if start < span[1] and end > span[0]]

    def _dates_in(self, start: int, end: int, format: str) -> list[Span]:
        return [(start + a, start + b) for a, b in dates.expressions(self.text[start:end], format)]

    def _by_value(self, key: str) -> dict[Decimal, dict[Span, Expression]]:
        if key not in self._numbers:
            found = self._numbers[key] = {}
            done = 0
            for start, end in sorted(self._places.get(key, ())):
                span = max(start, done), end
                for one in numbers.scan(self.text, self._folded, span) if end > done else ():
                    done = one.end
                    for reading in numbers.readings(self.text, one, self.notation):
                        found.setdefault(Decimal(reading.json), {})[one.start, one.end] = one
        return self._numbers[key]

    @cached_property
    def _folded(self) -> str:
        return fold(self.text)

    @cached_property
    def _words(self) -> Words:
        return Words(self._folded)

    @cached_property
    def _places(self) -> dict[str, list[Span]]:
        locale = self.notation.locale
        return numbers.places(self._words, locale.language if locale else "")

    @cached_property
    def _bare(self) -> str:
        return _bare(self.text)

    @cached_property
    def _blocks(self) -> tuple[list[int], list[int]]:
        """Where each block of a few words starts, in the text and in its bare copy."""
        blocks = _BLOCK.findall(self.text)
        return [0, *accumulate(map(len, blocks))], [0, *accumulate(map(len, map(_bare, blocks)))]

    def _loose(self, value: str) -> list[Span]:
        """Offsets are costly, so only the blocks in which the bare copy has the value get them."""
        stretches, found = set(), set[Span]()
        for start, end in occurrences(self._bare, _bare(value)):
            in_text, in_bare = self._blocks
            first, last = bisect(in_bare, start) - 1, bisect(in_bare, end - 1, hi=len(in_bare) - 1)
            stretches.add((max(in_text[first] - 8, 0), in_text[last] + 8))  # for hyphens
        wanted = _normalised(value)[0] if stretches else ""
        for at, stop in stretches:
            text, starts, ends = _normalised(self.text[at:stop])
            found |= {(at + starts[a], at + ends[b - 1]) for a, b in occurrences(text, wanted)}
        return sorted(found)

    def _is_whole(self, span: Span) -> bool:
        start, end = span
        return not (_INSIDE_A_WORD.match(self.text, start) or _INSIDE_A_WORD.match(self.text, end))


def _normalised(text: str) -> tuple[str, list[int], list[int]]:
    """Without what a copy may differ in, and where each character of that starts and ends."""
    if text.isascii():
        text = _HYPHEN.sub(" ", text.lower())
        starts = [at for at, char in enumerate(text) if not char.isspace()]
        return "".join(text.split()), starts, [at + 1 for at in starts]
    parts, starts, ends = [], [], []
    for unit in _UNITS.finditer(text):
        if not unit["skipped"]:
            parts.append(unicodedata.normalize("NFKC", unit[0]).casefold().translate(_MARKS))
            starts += [unit.start()] * len(parts[-1])
            ends += [unit.end()] * len(parts[-1])
    return "".join(parts), starts, ends


def _bare(text: str) -> str:
    """As `_normalised`, but with no hyphens and no offsets."""
    if text.isascii():
        return text.lower().encode().translate(None, _SKIPPED).decode()
    text = unicodedata.normalize("NFKC", text)
    for mark, plain in (*_MARKS.items(), (0xAD, ""), (0x200B, "")):
        text = text.replace(chr(mark), plain)
    return "".join(text.casefold().replace("-", "").split())
