"""HTML and DOCX, streamed through lxml's parsers: a paragraph or a table's row on each line."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from constrained_gen import limits
from constrained_gen.documents.numbering import Numbering
from constrained_gen.documents.problems import Unreadable, omitted

_HTML_BLOCKS = """
    address article aside blockquote br caption center dd details div dl dt fieldset figcaption
    figure footer form h1 h2 h3 h4 h5 h6 header hr legend li main nav ol p pre section summary table
    textarea title ul
"""
# In reading order. The main part is document2.xml in files from Word for the web.
_DOCX_PARTS = ("header", "document", "footnotes", "endnotes", "footer", "comments", "diagrams/data")
_DOCX_PART = re.compile(rf"word/({'|'.join(_DOCX_PARTS)})\d*\.xml")
_DOCX_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_WINGDINGS = {"F0FE": "☒", "F0FD": "☒", "F078": "☒", "F0A8": "☐", "F06F": "☐", "F0FC": "✓"}
_CELL_END = "\0"  # no parser lets it through


class _Lines:
    """A parser's target. Subclasses say what each tag means."""

    blocks: frozenset[str]
    cells: frozenset[str]

    def __init__(self) -> None:
        self.open: list[tuple[str, bool]] = []  # each tag, and whether its text is skipped
        self._texts: list[list[str]] = [[]]  # of the document, and of each open row

    def skips(self, tag: str, attributes: Mapping[str, str]) -> bool:
        raise NotImplementedError

    def text_of(self, tag: str, attributes: Mapping[str, str]) -> str:
        raise NotImplementedError

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        tag = tag.rpartition("}")[2]
        self.open.append((tag, self._is_skipping() or self.skips(tag, attributes)))
        if tag == "tr":
            self._texts.append([])
        if not self._is_skipping():
            self.write("\n" if tag in self.blocks else self.text_of(tag, attributes))

    def end(self, _: str) -> None:
        tag = self.open[-1][0]
        if tag == "tr":
            cells = "".join(self._texts.pop()).split(_CELL_END)
            # A row around one cell or around a table is only there for the layout.
            if sum(bool(cell.strip()) for cell in cells) < 2 and "\n" in "".join(cells).strip():
                self.write("\n".join(["", *cells, ""]))
            else:
                cells = [_tidy(cell) if "\t" in cell else " ".join(cell.split()) for cell in cells]
                self.write("\n" + "\t".join(cells) + "\n")
        self.write(_CELL_END if tag in self.cells else "\n" * (tag in self.blocks))
        self.open.pop()

    def write(self, text: str) -> None:
        if text and not self._is_skipping():
            self._texts[-1].append(text)

    def close(self) -> str:
        return _tidy("".join(map("".join, self._texts)).replace(_CELL_END, "\t"))

    def _is_skipping(self) -> bool:
        return bool(self.open) and self.open[-1][1]


def _tidy(text: str) -> str:
    """A leading tab stays: it is an empty first cell."""
    lines = (line.rstrip().lstrip(" ") for line in text.replace("\xad", "").split("\n"))
    return "\n".join(filter(None, lines))


class _Html(_Lines):
    blocks, cells = frozenset(_HTML_BLOCKS.split()), frozenset(["td", "th"])
    _open_pres = 0

    def skips(self, tag: str, attributes: Mapping[str, str]) -> bool:
        is_unchosen = tag == "option" and "selected" not in attributes
        return is_unchosen or tag in ("script", "style", "template", "xml")

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._open_pres += tag in ("pre", "textarea")
        super().start(tag, attributes)

    def end(self, tag: str) -> None:
        self._open_pres -= tag in ("pre", "textarea")
        super().end(tag)

    def text_of(self, tag: str, attributes: Mapping[str, str]) -> str:
        kind = attributes.get("type", "").lower()
        if tag == "input" and kind in ("checkbox", "radio"):
            return "☒ " if "checked" in attributes else "☐ "
        if tag == "input" and kind not in ("hidden", "password"):
            return f" {attributes.get('value', '')} "
        if tag == "img" and attributes.get("alt"):
            return f" {attributes['alt']} "
        return " " * (tag in ("sup", "option", "button"))  # or $19<sup>99</sup> is $1999

    def data(self, text: str) -> None:
        self.write(text if self._open_pres else re.sub(r"[ \t\r\n]+", " ", text))


def html_text(html: str) -> str:
    from lxml import etree

    parser = etree.HTMLParser(target=_Html(), encoding="utf-8", huge_tree=True)
    parser.feed(html.replace("\0", "").encode() or b" ")
    return str(parser.close())


class _Docx(_Lines):
    blocks, cells = frozenset(["p"]), frozenset(["tc"])

    def __init__(self, numbering: Numbering):
        super().__init__()
        self._numbering = numbering
        self._values: dict[str, str] = {}  # by tag, since the last paragraph or field began
        self._options: list[str] = []
        self._note = ""

    def skips(self, tag: str, attributes: Mapping[str, str]) -> bool:
        # A text box is there twice, the second time as a fallback.
        return tag in ("Fallback", "del", "moveFrom", "tabs", "pPrChange", "rPrChange")

    def text_of(self, tag: str, attributes: Mapping[str, str]) -> str:
        named = {key.rpartition("}")[2]: value for key, value in attributes.items()}
        if tag in ("pPr", "ffData"):
            self._values, self._options = {}, []
        self._values[tag] = value = named.get("val", "1")
        if tag == "r":
            self._values.pop("vertAlign", "")
        if tag == "listEntry":
            self._options.append(value)
        if tag in ("footnote", "endnote"):
            self._note = named.get("id", "")
        if tag in ("footnoteReference", "endnoteReference", "footnoteRef", "endnoteRef"):
            return f"[{named.get('id', self._note)}]"
        if tag == "sym":
            return _WINGDINGS.get(named.get("char", "").upper(), "\ufffd")
        return _DOCX_CHARACTERS.get(tag, "")

    def end(self, tag: str) -> None:
        (name, is_skipped), values = self.open[-1], self._values
        if name == "pPr" and not is_skipped:
            self.write(self._numbering.next(values))
        elif name == "checkBox":
            is_on = values.get("checked", values.get("default")) in ("1", "true", "on")
            self.write("☒" if is_on else "☐")
        elif name == "ddList":
            self.write("".join(self._options[int(values.get("result", 0)) :][:1]))
        super().end(tag)

    def data(self, text: str) -> None:
        if self.open[-1][0] == "t":
            is_raised = self._values.pop("vertAlign", "") == "superscript"
            self.write(" " * (is_raised and text[:1].isdigit()) + text)  # or 10² is 102


def _root(archive: zipfile.ZipFile, name: str) -> Any:
    from lxml import etree

    if name not in archive.namelist():
        return None
    with archive.open(name) as file:
        return etree.parse(file, etree.XMLParser(resolve_entities=False)).getroot()


def docx_parts(data: bytes, name: str) -> Iterator[str]:
    from lxml import etree

    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable(name, "has a password, or is an old .doc. Save it as a plain DOCX.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        found = [(_DOCX_PART.fullmatch(one.filename), one) for one in archive.infolist()]
        parts = [(match[1], one) for match, one in found if match]
        if "document" not in dict(parts):
            raise Unreadable(name, "is not a Word document. Save it as DOCX.")
        # zipfile never unpacks more than the declared size.
        sizes = (one.file_size for _, one in found if one.filename.endswith(".xml"))
        if sum(sizes) > limits.DOCUMENT_BYTES:
            raise Unreadable(name, f"unpacks to over {limits.DOCUMENT_BYTES:,} bytes. Split it.")
        numbering = Numbering(
            *(_root(archive, f"word/{one}.xml") for one in ("numbering", "styles"))
        )
        seen = set()  # the first page's header is often the same as the others'
        for _, part in sorted(parts, key=lambda pair: _DOCX_PARTS.index(pair[0])):
            parser = etree.XMLParser(target=_Docx(numbering), resolve_entities=False)
            with archive.open(part) as file:
                while chunk := file.read(2**16):
                    parser.feed(chunk)
            if (text := parser.close()) not in seen:
                seen.add(text)
                yield text
        for one in archive.namelist():
            if re.fullmatch(r"word/(embeddings/.+|[^/]+\.(html?|mht|rtf|docx|dat))", one):
                yield omitted(name, f"the embedded file {one}", "Save it as a file of its own.")
