"""From the rows below a header to records, for delimited text and sheets alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from constrained_gen.batch.reading.header import Line
from constrained_gen.batch.reading.prompts import folded, named_twice
from constrained_gen.batch.reading.records import Record

# The number of a row's first line, its cells, and any fault.
GridRow = tuple[int, list[Any], str | None]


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
        yield Record(named, error)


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
