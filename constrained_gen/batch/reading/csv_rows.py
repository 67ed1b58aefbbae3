"""`csv.reader`, for the dialects that it lacks, and with the lines of each row."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

# Decoded text never holds these surrogates, so they stand in for what `csv` must not see: escapes,
# since its `escapechar` would drop every other backslash, and NUL, which Python 3.10 refuses.
_QUOTE, _BACKSLASH, _NUL = "\ud800", "\ud801", "\ud802"


class RawRow(NamedTuple):
    number: int  # of its first line
    lines: list[str]  # as `csv` saw them
    cells: list[str] | None  # None if there is an error
    error: str = ""

    @property
    def end(self) -> int:
        return self.number + len(self.lines) - 1


class Dialect(NamedTuple):
    delimiter: str
    # Whether spaces around a quoted cell are dropped. `skipinitialspace` would drop those that
    # begin any other cell too.
    trims: bool
    escapes: bool  # whether \" is a quote, and \\ a backslash

    def rows(
        self, lines: Iterable[str], start: int = 1, strict: bool = True, **options: bool
    ) -> Iterator[RawRow]:
        taken: list[str] = []

        def take(line: str) -> str:
            line = line.replace("\0", _NUL)
            if self.escapes:
                line = line.replace("\\\\", _BACKSLASH).replace('\\"', _QUOTE)
            if self.trims and '"' in line:
                opening = '"' * bool(taken)  # a row goes on only inside quotes
                line = _quoted_cell(self.delimiter).sub(r"\1\2", opening + line)[len(opening) :]
            taken.append(line)
            return line

        reader = csv.reader(map(take, lines), delimiter=self.delimiter, strict=strict, **options)  # type: ignore[arg-type]
        while True:
            number, taken = start + reader.line_num, []
            try:
                row = RawRow(number, taken, list(map(_restored, next(reader))))
            except StopIteration:
                return
            except csv.Error as error:
                row = RawRow(number, taken, None, str(error))
            yield row

    def split(self, line: str) -> list[str]:
        """One of a row's lines, with its quotes as text."""
        return list(map(_restored, line.rstrip("\n").split(self.delimiter)))

    def is_well_formed(self, row: RawRow) -> bool:
        """Whether it has no quote outside of quoted cells."""
        outside = _quoted_cell(self.delimiter).sub("", "".join(row.lines))
        return row.cells is not None and '"' not in outside


@cache
def _quoted_cell(delimiter: str) -> re.Pattern[str]:
    """One that closes before a delimiter or the line's end, or goes on in the next line."""
    mark, spaces = re.escape(delimiter), " *" if delimiter == "\t" else "[ \t]*"
    return re.compile(rf'(?<![^{mark}]){spaces}("[^"]*(?:""[^"]*)*)(?:("){spaces}(?={mark}|$)|\Z)')


def _restored(cell: str) -> str:
    if cell.isascii():
        return cell
    # A lone backslash, as in \\server\share, shows that its writer escapes only quotes.
    backslash = "\\\\" if "\\" in cell else "\\"
    return cell.replace(_BACKSLASH, backslash).replace(_QUOTE, '"').replace(_NUL, "\0")
