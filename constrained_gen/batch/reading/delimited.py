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
    folded_names = list(map(folded, header.names))
    for number, cells, error in _split(file, header):
        if not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue
        if header.width > 1 and _is_header(cells, header, folded_names, file, number):
            continue
        named = {
            name or _unnamed(index, names): cell or ""
            for index, (name, cell) in enumerate(zip_longest(names, cells))
            if name or cell
        }
        error = error or file.damage("".join(cells), number)
        if any(cell.strip() for cell in cells[len(names) :]):
            error = (
                f"Line {number} has {len(cells)} cells, and the header has {len(names)}. "
                f"Put text that holds {header.delimiter!r} in double quotes."
            )
        yield Record(named, error)


def _is_header(
    cells: list[str], header: Header, names: list[str], file: TextFile, number: int
) -> bool:
    """Exports that were joined repeat their header."""
    if len(cells) != len(names) or sum(map(len, cells)) > 2 * sum(map(len, header.cells)):
        return False
    found = list(map(folded, header._replace(cells=cells).names))
    if found != names and sorted(found) == sorted(names):
        raise ValueError(
            f"{file.path}, line {number}, is a second header with the columns in another order. "
            "Split the file there."
        )
    return found == names


def _unnamed(index: int, names: list[str]) -> str:
    name = f"column {index + 1}"
    while name in names:
        name += "'"
    return name


def _split(file: TextFile, header: Header) -> Iterator[tuple[int, list[str], str | None]]:
    """For each row below the header: the number of its first line, its cells, and any fault."""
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
        fault = None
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
            if any(cell.startswith('"') and cell.count('"') == 1 for cell in cells):
                fault = f'Line {number} has a stray quote. Write "" for a quote inside quotes.'
        # Many writers of TSV never quote, so two stray quotes could swallow the rows between them.
        tabs = {line.count("\t") for line in taken} if header.delimiter == "\t" else None
        if len(taken) > 1 and tabs == {len(header.cells) - 1}:
            raise ValueError(
                f"{file.path}, lines {number} to {number + len(taken) - 1}, could be one row or "
                'several. Put a cell that holds a quote in quotes, and write "" for that quote.'
            )
        yield number, cells, fault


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
