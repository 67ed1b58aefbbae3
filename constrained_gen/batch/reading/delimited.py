"""CSV and TSV."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from constrained_gen.batch.reading import grid
from constrained_gen.batch.reading.header import SEARCHED_LINES, Line, find_header
from constrained_gen.batch.reading.records import Record
from constrained_gen.batch.reading.source import ReadOptions
from constrained_gen.batch.reading.text import ROW_CHARACTERS, TextFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


def records(file: TextFile, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    top = list(islice(file.lines(), options.header_line or SEARCHED_LINES))
    trims = not options.as_version_1
    lines = [line for delimiter in _DELIMITERS for line in _readings(top, delimiter, trims)]
    header = find_header(file.path, lines, wanted, options)
    if len(header.cells) == 1:  # then a comma can only be part of the text
        header = header._replace(delimiter=_NO_DELIMITER)
    return grid.records(file.path, header, _split(file, header, trims), wanted)


class _Reader:
    """`csv.reader`, which keeps the lines of the row in hand. If it `trims`, spaces around a quoted
    cell are dropped; `skipinitialspace` would drop those that begin any other cell too."""

    def __init__(self, lines: Iterable[str], delimiter: str, trims: bool, **options: bool):
        self.taken: list[str] = []
        self._quoted = _quoted_cell(delimiter) if trims else None
        self._reader = csv.reader(map(self._take, lines), delimiter=delimiter, **options)  # type: ignore[arg-type]

    @property
    def end(self) -> int:
        return self._reader.line_num

    def read(self) -> list[str] | None:
        self.taken.clear()
        return next(self._reader, None)

    def _take(self, line: str) -> str:
        if self._quoted and '"' in line:
            opening = '"' * bool(self.taken)  # a row goes on only inside quotes
            line = self._quoted.sub(r"\1\2", opening + line)[len(opening) :]
        self.taken.append(line)
        return line


@cache
def _quoted_cell(delimiter: str) -> re.Pattern[str]:
    """One that closes before a delimiter or the line's end, or goes on in the next line."""
    mark, spaces = re.escape(delimiter), " *" if delimiter == "\t" else "[ \t]*"
    return re.compile(rf'(?<![^{mark}]){spaces}("[^"]*(?:""[^"]*)*)(?:("){spaces}(?={mark}|$)|\Z)')


def _readings(lines: list[str], delimiter: str, trims: bool) -> list[Line]:
    def rows(reader: _Reader) -> Iterator[tuple[int, list[str]]]:
        with suppress(csv.Error):  # reading the rows reports it, with the line
            while (cells := reader.read()) is not None:
                yield reader.end, cells

    spaced = {
        end
        for end, cells in rows(_Reader(lines, delimiter, trims=False))
        if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    }
    found = rows(_Reader(lines, delimiter, trims))
    return [Line(end, delimiter, cells, end in spaced) for end, cells in found]


def _split(file: TextFile, header: Line, trims: bool) -> Iterator[grid.GridRow]:
    below = islice(file.lines(), header.end, None)
    reader = _Reader(below, header.delimiter, trims, skipinitialspace=header.spaced, strict=True)
    taken = reader.taken
    while True:
        number, fault = header.end + reader.end + 1, None
        try:
            if (cells := reader.read()) is None:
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
        yield number, cells, fault or file.damage("".join(cells), number)
