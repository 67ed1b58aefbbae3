"""A PDF's text and form fields, from PDFium, put into lines by their places on the page."""

from __future__ import annotations

import ctypes
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import pypdfium2
from pypdfium2 import raw

from constrained_gen import limits
from constrained_gen.documents.problems import Unreadable, joined, omitted

_LOCK = threading.Lock()  # PDFium is not thread-safe, even with separate documents
_OCR = "Run OCR on the file first, as with ocrmypdf."
# PDFium marks a hyphen at the end of a line with U+0002, and drops the line break.
_WORD = re.compile(r"[^\s\x02]+\x02?|\x02")
_STAMP_CHARACTERS = 80  # a scan may have a line of real text, such as a fax header
_PROSE_WIDTH = 10  # in line heights; most cells of a table are narrower


@dataclass
class _Cell:
    """Words on one line with no wide gap, measured along their own direction."""

    text: str
    angle: int
    left: float
    right: float
    middle: float
    height: float
    order: int = 0

    def is_level_with(self, other: _Cell) -> bool:
        near = abs(self.middle - other.middle) < min(self.height, other.height) / 2
        return near and self.angle == other.angle


def read(data: bytes, name: str) -> str:
    with _LOCK, closing(_opened(data, name)) as document:
        if len(document) > limits.DOCUMENT_PAGES:
            raise Unreadable(name, f"has over {limits.DOCUMENT_PAGES:,} pages. Split it.")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise Unreadable(name, "is an XFA form. Print it to a PDF from Adobe Reader.")
        document.init_forms()
        return joined(_pages(document, name), name)


def _opened(data: bytes, name: str) -> Any:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable(name, "is encrypted. Save a copy without the password.") from None
        raise


def _pages(document: Any, name: str) -> Iterator[str]:
    scans, has_text = [], False
    for index in range(len(document)):
        with closing(document[index]) as page, closing(page.get_textpage()) as characters:
            cells = _cells(characters.raw)
            text = _lines([*(cells or ()), *_annotations(document.formenv, page)])
            if cells is None or _is_scan(page, cells):
                scans.append(str(index + 1))
            else:
                has_text |= bool(text)
        yield text
    if scans and not has_text:
        raise Unreadable(name, f"has no text layer that can be read. {_OCR}")
    if scans:
        yield omitted(name, f"page {', '.join(scans)} (no text layer)", _OCR)
    for index in range(document.count_attachments()):
        label = document.get_attachment(index).get_name()
        yield omitted(name, f"the attachment {label}", "Save it as a file of its own.")


def _is_scan(page: Any, cells: list[_Cell]) -> bool:
    if sum(len(cell.text) for cell in cells) > _STAMP_CHARACTERS:
        return False
    objects = list(page.get_objects())
    images = [one.get_bounds() for one in objects if one.type == raw.FPDF_PAGEOBJ_IMAGE]
    if not cells:  # many shapes are letters drawn as outlines, and a few are a blank page
        return bool(images) or len(objects) > 20
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
    return bool(area > math.prod(page.get_size()) / 2)


def _cells(characters: Any) -> list[_Cell] | None:
    """In the order of drawing. None if the fonts do not say which letters their glyphs are."""
    codes = map(
        partial(raw.FPDFText_GetUnicode, characters), range(raw.FPDFText_CountChars(characters))
    )
    words = list(_WORD.finditer("".join(chr(min(code, 0x10FFFF)) for code in codes)))
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(characters, one.start()) for one in words)
    if unmapped > len(words) / 2:
        return None
    cells: list[_Cell] = []
    matrix, boxes = raw.FS_MATRIX(), (raw.FS_RECTF(), raw.FS_RECTF())
    for word in words:
        raw.FPDFText_GetMatrix(characters, word.start(), matrix)
        raw.FPDFText_GetLooseCharBox(characters, word.start(), boxes[0])
        raw.FPDFText_GetLooseCharBox(characters, word.end() - 1, boxes[1])
        new = _placed(word[0].replace("\x02", "-"), math.atan2(matrix.b, matrix.a), *boxes)
        last = cells[-1] if cells else None
        # The gap is on either side, for scripts that run from right to left.
        if (
            last
            and last.is_level_with(new)
            and max(new.left - last.right, last.left - new.right) < new.height
        ):
            last.text += " " + new.text
            last.left, last.right = min(last.left, new.left), max(last.right, new.right)
        else:
            cells.append(new)
    return cells


def _placed(text: str, angle: float, *boxes: Any) -> _Cell:
    cos, sin = math.cos(angle), math.sin(angle)
    corners = [at for box in boxes for at in ((box.left, box.bottom), (box.right, box.top))]
    along, across = [x * cos + y * sin for x, y in corners], [y * cos - x * sin for x, y in corners]
    turn = round(angle / math.pi * 2) % 4
    if abs(angle - round(angle / math.pi * 2) * math.pi / 2) > 0.2:
        turn = 4  # such as a watermark
    low, high = min(across[:2]), max(across[:2])
    return _Cell(text, turn, min(along), max(along), (low + high) / 2, max(high - low, 1))


def _annotations(form: Any, page: Any) -> Iterator[_Cell]:
    """Filled fields, and notes or text typed over the page."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, box = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        subtype, text = raw.FPDFAnnot_GetSubtype(annotation), ""
        if subtype == raw.FPDF_ANNOT_WIDGET:
            text = _field(form, annotation)
        elif subtype not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        raw.FPDFAnnot_GetRect(annotation, box)
        raw.FPDFPage_CloseAnnot(annotation)
        if text:
            yield _placed(text, 0, box)


def _field(form: Any, annotation: Any) -> str:
    if not form:  # some programs that merge PDFs keep the fields, and drop the form
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"V")
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        value = "☒" if raw.FPDFAnnot_IsChecked(form, annotation) else "☐"
    else:
        value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
    return f"{label}: {value}" if label and value else value


def _string(function: Callable[..., int], *arguments: Any) -> str:
    buffer = (ctypes.c_ushort * (function(*arguments, None, 0) // 2))()
    function(*arguments, buffer, ctypes.sizeof(buffer))
    return " ".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").split())


def _lines(cells: list[_Cell]) -> str:
    """From top to bottom, since a table may be drawn a column at a time, or its values last."""
    for order, cell in enumerate(cells):
        cell.order = order
    rows = _rows(sorted(cells, key=lambda cell: (cell.angle, -cell.middle)))
    if sum(map(_spans_columns, rows)) > max(2, len(rows) / 5):
        rows = _rows(cells)  # columns of prose are drawn in reading order
    text = "\n".join("\t".join(cell.text for cell in row) for row in rows)
    # PDFium gives a character beyond U+FFFF as two surrogates.
    return (
        text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "\ufffd")
    )


def _rows(cells: list[_Cell]) -> list[list[_Cell]]:
    rows: list[list[_Cell]] = []
    for cell in cells:
        if not (rows and rows[-1][0].is_level_with(cell)):
            rows.append([])
        rows[-1].append(cell)
    return [sorted(row, key=lambda cell: cell.left) for row in rows]


def _spans_columns(row: list[_Cell]) -> bool:
    """Whether it has two lines of prose side by side, which were not drawn one after the other."""
    return any(
        abs(one.order - other.order) > 2
        and all(cell.right - cell.left > _PROSE_WIDTH * cell.height for cell in (one, other))
        for one, other in pairwise(row)
    )
