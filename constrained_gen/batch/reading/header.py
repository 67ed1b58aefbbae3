"""Finding a table's header and delimiter.

The header is the first line that names the columns that the prompt needs, so nothing is inferred
from the look of the cells.
"""

from __future__ import annotations

import csv
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from constrained_gen.batch.reading.prompts import folded, no_such_column
from constrained_gen.batch.reading.text import TextFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SEARCHED_LINES = 100
_TITLE_LINES = 5  # how far below a lone word a wider header still makes it look like a title


class Header(NamedTuple):
    end: int  # the number of its last line
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def spaced(self) -> bool:
        """Whether the file was typed with a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def names(self) -> list[str]:
        # After a space, the csv module takes quotes for text.
        return [cell.strip().strip('"') if self.spaced else cell.strip() for cell in self.cells]

    def has(self, wanted: Sequence[str]) -> bool:
        return {*map(folded, wanted)} <= {*map(folded, self.names)}


def find_header(file: TextFile, wanted: Sequence[str]) -> Header:
    lines = list(islice(file.lines(), _SEARCHED_LINES))
    readings = [one for delimiter in _DELIMITERS for one in _readings(lines, delimiter)]
    readings.sort(key=lambda one: (one.end, -len(one.cells)))
    found = [one for one in readings if one.has(wanted)]
    if not found:
        widest = max(readings, key=lambda one: (min(one.width, 2), -one.end), default=None)
        if widest is None or not widest.width:
            raise ValueError(f"{file.path} has no rows. Give a file with prompts.")
        missing = next(name for name in wanted if not widest.has([name]))
        raise no_such_column(file.path, missing, widest.names)
    header = found[0]
    for rival in found[1:]:
        same_line = rival.end == header.end and rival.width > 1
        if same_line and rival.cells != header.cells:
            raise ValueError(
                f"{file.path}, line {header.end}, can be split at {header.delimiter!r} or at "
                f"{rival.delimiter!r}. Rename the columns that hold one of them."
            )
        if header.width == 1 < rival.width and rival.end <= header.end + _TITLE_LINES:
            raise ValueError(
                f"{file.path}: both line {header.end} and line {rival.end} could be the header. "
                "Remove the title, or put the row in quotes."
            )
    # With a single column, a comma can only be part of the text.
    return header if len(header.cells) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _readings(lines: list[str], delimiter: str) -> list[Header]:
    reader = csv.reader(lines, delimiter=delimiter)
    readings = []
    try:
        for cells in reader:
            readings.append(Header(reader.line_num, delimiter, cells))
    except csv.Error:
        pass  # reading the rows reports it, with the line
    return readings
