"""CSV and TSV."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

from constrained_gen.batch.reading.header import Header, find_header
from constrained_gen.batch.reading.prompts import folded, named_twice
from constrained_gen.batch.reading.records import Record
from constrained_gen.batch.reading.text import ROW_CHARACTERS, TextFile


def records(file: TextFile, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    header = find_header(file, wanted)
    names = _distinct(header.names)
    for name in header.names:
        if header.names.count(name) > 1 and folded(name) in map(folded, wanted):
            raise named_twice(file.path, [name, name])
    for number, cells in _split(file, header):
        if not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue
        if cells == header.cells and header.width > 1:
            continue  # exports that were joined repeat their header
        named = {
            name or f"column {index + 1}": cell or ""
            for index, (name, cell) in enumerate(zip_longest(names, cells))
            if name or cell
        }
        error = file.damage("".join(cells), number)
        if any(cell.strip() for cell in cells[len(names) :]):
            error = (
                f"Line {number} has {len(cells)} cells, and the header has {len(names)}. "
                f"Put text that holds {header.delimiter!r} in double quotes."
            )
        yield Record(named, error)


def _split(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the number of its first line."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(file.lines(), header.end, None):
            taken.append(line)
            yield line

    reader = csv.reader(
        lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        number = header.end + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "expected after" not in str(error):
                raise ValueError(
                    f"{file.path}, line {number}: a quote opens and is not closed at the end of a "
                    f'cell, so the rows cannot be told apart ({error}). Close it; write "" for a '
                    "quote inside quotes."
                ) from None
            # As in `"Hello" she said`: whoever wrote this line did not quote cells.
            cells = taken[0].rstrip("\n").split(header.delimiter)
        yield number, cells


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
