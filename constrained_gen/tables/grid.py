"""A grid of cells, from delimited text or a sheet: finding its header, and the records below it.

The header is the first line that names the columns that the prompt needs. What the cells hold only
serves to notice a second such line, which may be the real header below a block of notes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.tables.records import NoSuchColumn, Record, folded, listed, named_twice
from constrained_gen.tables.source import ReadOptions

SEARCHED_LINES = 100

_TITLE_LINES = 5  # how far below a lone word a wider header still makes it look like a title
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_NAME = re.compile(r"[\w.-]+")

# The number of a row's first line, its cells, and any fault.
GridRow = tuple[int, list[Any], str | None]


class Line(NamedTuple):
    """One way to split one of a table's first rows."""

    end: int  # the number of its last line
    delimiter: str
    cells: list[str]
    spaced: bool = False  # whether it was typed with a space after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip('"') if self.spaced else cell.strip() for cell in self.cells]

    @property
    def numbers(self) -> set[int]:
        """The columns that hold a number or a date."""
        return {index for index, name in enumerate(self.names) if _NUMBER.fullmatch(name)}

    def has(self, wanted: Sequence[str]) -> bool:
        return {*map(folded, wanted)} <= {*map(folded, self.names)}


def find_header(
    path: Path | str, lines: list[Line], wanted: Sequence[str], options: ReadOptions
) -> Line:
    lines = sorted(lines, key=lambda one: (one.end, -len(one.cells)))
    if options.header_line:
        lines = [one for one in lines if one.end == options.header_line]
        if not any(one.width for one in lines):
            raise ValueError(f"{path} has no header on line {options.header_line}.")
    found = [one for one in lines if one.has(wanted)]
    if not found:
        widest = max(lines, key=lambda one: (min(one.width, 2), -one.end), default=None)
        if widest is None or not widest.width:
            raise ValueError(f"{path} has no rows. Give a file with prompts.")
        missing = next(name for name in wanted if not widest.has([name]))
        raise NoSuchColumn(path, missing, widest.names)
    header = found[0]
    for rival in found[1:] if options.refuses_two_headers else ():
        if rival.end == header.end and rival.width > 1 and rival.cells != header.cells:
            raise ValueError(
                f"{path}, line {header.end}, can be split at {header.delimiter!r} or at "
                f"{rival.delimiter!r}. Rename the columns that hold one of them."
            )
        if rival.end > header.end and _could_be_header(rival, header, lines, wanted):
            raise ValueError(
                f"{path}: both line {header.end} and line {rival.end} could be the header, with "
                f"the columns {listed(header.names)} or {listed(rival.names)}. Pass "
                f"--header-line {header.end} or --header-line {rival.end}."
            )
    return header


def _could_be_header(rival: Line, first: Line, lines: list[Line], wanted: Sequence[str]) -> bool:
    """Otherwise it is a row in which a cell happens to hold a column's name."""
    alike = [one for one in lines if one.delimiter == rival.delimiter]
    between = [one for one in alike if first.end < one.end < rival.end]
    after = [one for one in alike if one.end > rival.end]
    below = [one for one in after if one.width][:_TITLE_LINES]
    if not below or {*map(folded, rival.names), ""} == {*map(folded, first.names), ""}:
        return False
    if rival.width > 1 and 2 * sum(len(one.cells) > 1 for one in below) < len(below):
        return False  # a sentence with a comma, among sentences without
    if first.width == 1 and rival.end <= first.end + _TITLE_LINES:
        return True
    if rival.numbers and rival.numbers <= below[0].numbers and rival.width <= first.width:
        return False
    is_double_spaced = bool(between) and not between[0].width and not after[0].width
    is_set_apart = bool(between) and not between[-1].width and not is_double_spaced
    begins_numbers = below[0].numbers.difference(rival.numbers, *(one.numbers for one in between))
    is_wider = rival.width > max(one.width for one in (first, *between)) and not rival.numbers
    return bool(
        is_set_apart
        or begins_numbers
        or (first.width > 1 and (is_wider or _is_note(first, rival, wanted)))
    )


def _is_note(first: Line, rival: Line, wanted: Sequence[str]) -> bool:
    """Such as `Prompt,Is it positive?`: a label and its text."""
    label, *rest = filter(None, first.names)
    if len(rest) != 1 or [folded(label)] != list(map(folded, wanted)):
        return False
    return not _NAME.fullmatch(rest[0]) or (label not in wanted and wanted[0] in rival.names)


def records(
    path: Path | str, header: Line, rows: Iterable[GridRow], wanted: Sequence[str]
) -> Iterator[Record]:
    names = _distinct(header.names)
    for name, count in Counter(header.names).items():
        if count > 1 and folded(name) in map(folded, wanted):
            raise named_twice(path, [name, name])
    folded_names, can_repeat = list(map(folded, header.names)), header.width > 1
    for number, cells, error in rows:
        texts = list(map(str, cells))
        if not any(text.strip(" \t\n\xa0\x1a") for text in texts):
            continue
        if can_repeat and _is_header(texts, header, folded_names, path, number):
            continue
        named = {
            name or _unnamed(index, names): cell
            for index, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""))
            if name or cell != ""
        }
        yield Record(named, error, number)


def _is_header(
    cells: list[str], header: Line, names: list[str], path: Path | str, number: int
) -> bool:
    """Exports that were joined repeat their header."""
    if len(cells) != len(names) or sum(map(len, cells)) > 2 * sum(map(len, header.cells)):
        return False
    found = list(map(folded, header._replace(cells=cells).names))
    if found != names and sorted(found) == sorted(names):
        raise ValueError(
            f"{path}, line {number}, is a second header with the columns in another order. "
            "Split the file there."
        )
    return found == names


def _unnamed(index: int, names: list[str]) -> str:
    name = f"column {index + 1}"
    while name in names:
        name += "'"
    return name


def _distinct(names: list[str]) -> list[str]:
    """Repeated names get a number, so that no cell is lost."""
    distinct: list[str] = []
    for name in names:
        free, count = name, 1
        while free and (free in distinct or (count > 1 and free in names)):
            count += 1
            free = f"{name} {count}"
        distinct.append(free)
    return distinct
