"""CSV and TSV: finding a file's dialect, and refusing the rows that it could misread."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from constrained_gen.tables import grid
from constrained_gen.tables.records import Record, folded
from constrained_gen.tables.source import ROW_CHARACTERS, ReadOptions, TextFile

# Decoded text never holds these surrogates, so they stand in for what `csv` must not see: escapes,
# since its `escapechar` would drop every other backslash, and NUL, which Python 3.10 refuses.
_QUOTE, _BACKSLASH, _NUL = "\ud800", "\ud801", "\ud802"

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
# Text that begins with a quotation, such as `"Hello," she said`, and so is not a cell in quotes.
_QUOTATION = re.compile(r'"[^"]*[^"\s\\]"[^\w"][^"]*(?:"[^"]*"[^"]*)*', re.ASCII)


class RawRow(NamedTuple):
    number: int  # of its first line
    lines: list[str]  # as `csv` saw them
    cells: list[str] | None  # None if there is an error
    error: str = ""

    @property
    def end(self) -> int:
        return self.number + len(self.lines) - 1


class Dialect(NamedTuple):
    """`csv.reader`, for the dialects that it lacks, and with the lines of each row."""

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


class Delimited:
    def __init__(self, file: TextFile, wanted: Sequence[str], options: ReadOptions):
        csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
        self._file, self._wanted, self._options = file, wanted, options
        self._is_strict = options.refuses_doubtful_rows
        self._find_header(escapes=False)
        if options.undoes_escapes and self._has_escapes():
            self._find_header(escapes=True)
        self._used = [folded(name) in map(folded, wanted) for name in self._header.names]
        # Some programs end every row with a delimiter, but not the header.
        first = islice(self._rows(self._dialect), grid.SEARCHED_LINES)
        widths = (len(row.cells) for row in first if row.cells and any(row.cells))
        self._width = max(len(self._header.cells), min(widths, default=0))

    def records(self) -> Iterator[Record]:
        rows = map(self._checked, self._rows(self._dialect))
        return grid.records(self._file.path, self._header, rows, self._wanted)

    def _find_header(self, escapes: bool) -> None:
        options = self._options
        top = list(islice(self._file.lines(), options.header_line or grid.SEARCHED_LINES))
        dialects = {one: Dialect(one, options.trims_quoted_cells, escapes) for one in _DELIMITERS}
        lines = [line for dialect in dialects.values() for line in _readings(top, dialect)]
        header = grid.find_header(self._file.path, lines, self._wanted, options)
        # With one column, a comma can only be part of the text.
        delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
        self._header = header._replace(delimiter=delimiter)
        self._dialect = dialects[header.delimiter]._replace(delimiter=delimiter)

    def _has_escapes(self) -> bool:
        """Whether more lines are well formed if `\\"` is a quote, than if it is two characters."""

        def malformed(dialect: Dialect) -> int:
            rows = dialect.rows(self._file.lines(), skipinitialspace=self._header.spaced)
            return sum(len(row.lines) for row in rows if not dialect.is_well_formed(row))

        if not any('\\"' in line for line in self._file.lines()):
            return False
        return malformed(self._dialect._replace(escapes=True)) < malformed(self._dialect)

    def _rows(self, dialect: Dialect) -> Iterator[RawRow]:
        below = islice(self._file.lines(), self._header.end, None)
        return dialect.rows(below, self._header.end + 1, skipinitialspace=self._header.spaced)

    def _checked(self, row: RawRow) -> grid.GridRow:
        path, number, cells, fault = self._file.path, row.number, row.cells, None
        if cells is None and (len(row.lines) > 1 or "expected after" not in row.error):
            raise ValueError(
                f"{path}, line {number}: a quote opens and is not closed at the end of a cell, so "
                f'the rows cannot be told apart ({row.error}). Close it; write "" for a quote '
                "inside quotes."
            )
        if cells is None:  # whoever wrote this line may not have quoted cells
            cells = self._dialect.split(row.lines[0])
            if any(map(self._has_stray_quote, cells)):
                fault = f'Line {number} has a stray quote. Write "" for a quote inside quotes.'
        elif len(row.lines) > 1 and self._is_strict and self._could_be_rows(row):
            raise ValueError(
                f"{path}, lines {number} to {row.end}, could be one row or several. If several, "
                'put a cell that holds a quote in quotes, and write "" for that quote. If one, '
                "put all its cells in quotes."
            )
        if self._has_too_many(cells):
            fault = (
                f"Line {number} has {len(cells)} cells, and the header names {self._header.width}. "
                f"Put text that holds {self._header.delimiter!r} in double quotes, or name every "
                "column."
            )
        return number, cells, fault or self._file.damage("".join(cells), number)

    def _has_stray_quote(self, cell: str) -> bool:
        if not self._is_strict:
            return cell.startswith('"') and cell.count('"') == 1
        return cell.startswith('"') and not _QUOTATION.fullmatch(cell)

    def _could_be_rows(self, row: RawRow) -> bool:
        """Two stray quotes swallow the rows between them, and the result is a well-formed cell."""
        if sum(line.count('"') for line in row.lines) >= 2 * len(self._header.cells):  # all quoted
            return False
        # In prose, a comma has a space after it.
        mark, is_tight = re.escape(self._header.delimiter), not self._header.spaced
        between = rf"{mark}(?! )|(?<=\d){mark}" if is_tight and mark in ",;" else mark
        lines = [self._header._replace(cells=re.split(between, one)) for one in row.lines]
        lines = [one for one in lines if one.width]
        if len(lines) < 2 or any(len(one.cells) < len(self._header.cells) for one in lines):
            return False
        if len(lines[0].cells) > self._width:
            return False
        # A column that has numbers in some lines and words in others is no column.
        numbers = set().union(*(one.numbers for one in lines))
        cells = [(at, cell, one) for one in lines for at, cell in enumerate(one.names) if cell]
        quoted = {at for at, cell, _ in cells if '"' in cell}
        return all(at in one.numbers for at, _, one in cells if at in numbers - quoted)

    def _has_too_many(self, cells: list[str]) -> bool:
        """A delimiter in text that is not quoted cuts that text, and shifts the cells after it."""
        names = self._header.names
        named = len(names)
        while not names[named - 1] and self._is_strict:
            named -= 1
        if any(cell.strip() for cell in cells[named:]):
            return True
        # The cells that are left over are empty, but those may have been shifted too.
        after = cells[self._used.index(True) + 1 : named]
        if len(cells) <= named or not self._is_strict or not any(map(str.strip, after)):
            return False
        is_spaced = [cell.startswith(" ") for cell in cells[1:named] if cell.strip()]
        return len(cells) > self._width or (any(is_spaced) and not all(is_spaced))


def _readings(lines: list[str], dialect: Dialect) -> list[grid.Line]:
    def rows(dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
        # Reading the rows reports an error, with its line.
        return ((row.end, row.cells or []) for row in dialect.rows(lines, strict=False))

    spaced = {
        end
        for end, cells in rows(dialect._replace(trims=False))
        if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    }
    return [grid.Line(end, dialect.delimiter, cells, end in spaced) for end, cells in rows(dialect)]
