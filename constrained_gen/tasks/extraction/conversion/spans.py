"""Where a value stands in a text."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property

import regex

from constrained_gen.tasks.extraction.conversion import dates, numbers
from constrained_gen.tasks.extraction.conversion.notation import LETTER, Notation
from constrained_gen.tasks.extraction.conversion.numbers import Expression

Span = tuple[int, int]

_INSIDE_A_WORD = regex.compile(rf"(?<={LETTER}|\d)(?:{LETTER}|\d)")
# All hyphens in a word are skipped: one at a line break may or may not belong to it.
_UNITS = regex.compile(r"(?P<skipped>(?<=[\p{L}\p{M}])[-‐](?=\s*\p{L})|[\s\xad\u200b]+)|\X")
_MARKS = str.maketrans("‘’‚ʼ“”„‐", "''''\"\"\"-")
_SIGN = regex.compile(r"\p{Sc}")
_SIGN_BEFORE = regex.compile(r"(?r)(?:\b[A-Z]{1,3})?\p{Sc}")
_MARGIN = 100


class Finder:
    """Finds values in one text. Each index is built on first use."""

    def __init__(self, text: str, notation: Notation) -> None:
        self.text = text
        self.notation = notation
        self._dates: dict[str, list[tuple[Span, set[str]]]] = {}

    def strings(self, value: str) -> list[Span]:
        """All places of the best kind of match that there is."""
        if not value.strip():
            return []
        exact = list(_occurrences(self.text, value))
        return (
            list(filter(self._is_whole, exact))
            or list(filter(self._is_whole, self._loose(value)))
            or exact
        )

    def numbers(self, json: str) -> list[Span]:
        """All expressions that may mean this number."""
        with suppress(InvalidOperation):
            found = self._by_value.get(Decimal(json), [])
            credible = [one for one in found if one.is_credible(self.notation)]
            return [one[:2] for one in credible or found if credible or one.end - one.start > 2]
        return []

    def dates(self, json: str, format: str) -> list[Span]:
        """All expressions that may mean this date, time or date-time."""
        if format not in self._dates:
            self._dates[format] = [
                ((start, end), {one.json for one in readings})
                for start, end in dates.expressions(self.text, format)
                for readings in [dates.read(self.text[start:end], format, self.notation)]
            ]
        wanted = json.upper().replace('Z"', '+00:00"')
        return [span for span, values in self._dates[format] if wanted in values]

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
        at = max(span[0] - _MARGIN, 0)
        window = self.text[at : span[1] + _MARGIN]
        if kind == "number":
            found = [one[:2] for one in numbers.scan(window) if one.is_credible(self.notation)]
        else:
            found = list(dates.expressions(window, kind))
        return [(at + a, at + b) for a, b in found if at + a < span[1] and at + b > span[0]]

    @cached_property
    def _numbers(self) -> list[Expression]:
        return list(numbers.scan(self.text))

    @cached_property
    def _by_value(self) -> dict[Decimal, list[Expression]]:
        found: dict[Decimal, list[Expression]] = {}
        for one in self._numbers:
            for value in {Decimal(r.json) for r in numbers.readings(self.text, one, self.notation)}:
                found.setdefault(value, []).append(one)
        return found

    @cached_property
    def _normal(self) -> tuple[str, list[Span]]:
        return _normalised(self.text)

    def _loose(self, value: str) -> Iterator[Span]:
        text, places = self._normal
        for start, end in _occurrences(text, _normalised(value)[0]):
            yield places[start][0], places[end - 1][1]

    def _is_whole(self, span: Span) -> bool:
        return not any(_INSIDE_A_WORD.match(self.text, edge) for edge in span)


def _normalised(text: str) -> tuple[str, list[Span]]:
    """Without what a copy may differ in, and where each character of that comes from."""
    parts, places = [], []
    for unit in _UNITS.finditer(text):
        if not unit["skipped"]:
            parts.append(unicodedata.normalize("NFKC", unit[0]).casefold().translate(_MARKS))
            places += [unit.span()] * len(parts[-1])
    return "".join(parts), places


def _occurrences(text: str, value: str) -> Iterator[Span]:
    at = text.find(value) if value else -1
    while at >= 0:
        yield at, at + len(value)
        at = text.find(value, at + 1)
