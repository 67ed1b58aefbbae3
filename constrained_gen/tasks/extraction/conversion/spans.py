"""Where a value stands in a text."""

from __future__ import annotations

import unicodedata
from bisect import bisect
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

    def around(self, span: Span) -> Span:
        """The span, extended over the number expressions that it overlaps."""
        start, end = span
        first = bisect(self._numbers, start, key=lambda one: one.end)
        last = bisect(self._numbers, end - 1, key=lambda one: one.start)
        found = [one for one in self._numbers[first:last] if one.is_credible(self.notation)]
        return (min(start, found[0].start), max(end, found[-1].end)) if found else span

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
