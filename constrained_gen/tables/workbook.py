"""Excel's .xlsx."""

from __future__ import annotations

import datetime
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml import constants, functions

from constrained_gen.tables import grid
from constrained_gen.tables.grid import SEARCHED_LINES, Line, find_header
from constrained_gen.tables.records import Record, folded, json_value, listed, matching
from constrained_gen.tables.source import ReadOptions

UNPACKED_BYTES = 2**31  # a workbook's texts are held in memory


class Sheet:
    """The one that is named, or else the only visible one that has the prompt's columns."""

    def __init__(self, path: Path, wanted: Sequence[str], options: ReadOptions):
        self._path, self._wanted, self._undoes_escapes = path, wanted, options.undoes_escapes
        tops = _tops(path, options)
        fitting = [title for title, top in tops.items() if any(one.has(wanted) for one in top)]
        if len(fitting) > 1:
            raise ValueError(
                f"{path} has the column {wanted[0]!r} in the sheets {listed(fitting)}. "
                "Choose one with --sheet."
            )
        self._title = fitting[0] if fitting else max(tops, key=lambda title: len(tops[title]))
        self._where = f"{path}, sheet {self._title!r}"
        self._header = find_header(self._where, tops[self._title], wanted, options)

    def records(self) -> Iterator[Record]:
        for record in grid.records(self._where, self._header, self._rows(), self._wanted):
            cells = {name: None if one == "" else one for name, one in record.cells.items()}
            yield record._replace(cells=cells)

    def _rows(self) -> Iterator[grid.GridRow]:
        """openpyxl gives either formulas or their results, so a sheet with any is read twice."""
        names, wanted = self._header.names, set(map(folded, self._wanted))
        used = {index for index, name in enumerate(names) if folded(name) in wanted}
        results = self._cells(results=True)
        for number, row in self._cells(results=False):
            saved = row
            if any(cell.data_type == "f" for cell in row):
                saved = next(cells for other, cells in results if other == number)
            values, fault = [""] * len(names), None
            for index, (cell, result) in enumerate(zip(row, saved, strict=True)):
                is_unsaved = cell.data_type == "f" and result.value is None
                is_unsaved &= result.data_type == "n"  # otherwise its result is empty text
                joins = self._undoes_escapes or index in used  # half a character fails a prompt
                if (value := _value(cell if is_unsaved else result, joins)) != "":
                    values += [""] * (index + 1 - len(values))
                    values[index] = value
                if index in used and is_unsaved:
                    fault = (
                        f"Cell {cell.coordinate} holds a formula without its result. Open the "
                        "workbook in a spreadsheet program and save it."
                    )
                elif index in used and result.data_type == "e":
                    fault = f"Cell {cell.coordinate} holds the error {result.value}."
            yield number, values, fault

    def _cells(self, results: bool) -> Iterator[tuple[int, Any]]:
        with _opened(self._path, results, self._undoes_escapes) as book:
            yield from islice(_numbered(book[self._title]), self._header.end, None)


def _tops(path: Path, options: ReadOptions) -> dict[str, list[Line]]:
    """The first rows of each sheet that may be meant."""
    named, count = options.sheet, options.header_line or SEARCHED_LINES

    def line(number: int, row: Any) -> Line:
        cells = [str(_value(cell, options.undoes_escapes)) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        return Line(number, "", cells)

    with _opened(path, results=True, undoes_escapes=options.undoes_escapes) as book:
        titles = [sheet.title for sheet in book.worksheets]
        visible = [title for title in titles if book[title].sheet_state == "visible"]
        tops = {
            title: [line(*row) for row in islice(_numbered(book[title]), count)]
            for title in (visible if named is None else matching(titles, named))
        }
    if not tops:
        raise ValueError(f"{path} has the sheets {listed(titles)}. Choose one with --sheet.")
    return tops


@contextmanager
def _opened(path: Path, results: bool, undoes_escapes: bool) -> Iterator[Any]:
    try:
        # As an open file, since openpyxl would go by the suffix.
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:
                if sum(one.file_size for one in archive.infolist()) > UNPACKED_BYTES:
                    raise ValueError(f"unpacked, it is over the limit of {UNPACKED_BYTES:,} bytes")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they are about styles and other unread parts
                reader = (_Reader if undoes_escapes else ExcelReader)(file, True, data_only=results)
                reader.read()
            with closing(reader.wb) as book:
                yield book
    except Exception as error:  # it passes on whatever zipfile and the XML parser raise
        raise ValueError(
            f"{path} is a workbook or a zip archive that cannot be read as .xlsx: "
            f"{str(error).rstrip('.')}. Unpack it, or save it as .xlsx or CSV."
        ) from None


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """With their escapes. openpyxl drops that of "_", so a typed "_x0041_" would become "A"."""
        if (part := self.package.find(constants.SHARED_STRINGS)) is not None:  # type: ignore[no-untyped-call]
            with self.archive.open(part.PartName[1:]) as file:
                for _, node in functions.iterparse(file):
                    if node.tag == f"{{{constants.SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)  # type: ignore[union-attr]
                        node.clear()


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state too few rows
    return enumerate(sheet.iter_rows(), 1)


def _value(cell: Any, joins: bool) -> Any:
    """An emoji is escaped as the two halves of its UTF-16. With `joins`, they become one again."""
    value = getattr(cell.value, "text", cell.value)  # an array formula is an object
    if isinstance(value, str):
        text = unescape(value).replace("\r\n", "\n")
        units = text.encode("utf-16", "surrogatepass")
        return units.decode("utf-16", "surrogatepass") if joins else text
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        value = value.date() if value.time() == datetime.time() else value
    return "" if value is None else json_value(value)
