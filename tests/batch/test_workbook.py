import datetime
import zipfile

import openpyxl
import pytest

from constrained_gen.batch.old_jobs import FORMATS
from constrained_gen.tables import workbook
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table


@pytest.fixture
def save(tmp_path):
    def write(edits=(), **sheets):
        """`edits` change the XML to what other programs write."""
        book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title == "Hidden" else "visible"
            for row in rows:
                sheet.append(row)
        book.save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        for old, new in edits:
            assert any(old in data for data in parts.values())
            parts = {name: data.replace(old, new) for name, data in parts.items()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
        return path

    return write


def read(path, **options):
    return list(Table(path, Prompter(), ReadOptions(**options)).rows())


def test_cells_keep_their_types(save):
    header = [None, "id", " Prompt", "day", "ok"]
    day = datetime.date(2024, 2, 1)
    rows = [["Reviews"], [], header, [None, "007", "a_x000D_\nb", day, False], [], header]
    path = save([(b'ref="A1:F7"', b'ref="A1:A1"')], Data=[*rows, [None, 0, 2.5, None, None, "x"]])
    first, second = read(path)
    assert first.cells == {"id": "007", "Prompt": "a\nb", "day": "2024-02-01", "ok": False}
    assert second.cells == {"id": 0, "Prompt": 2.5, "day": None, "ok": None, "column 6": "x"}
    assert (second.prompt, second.error) == ("2.5", None)


def test_escaped_characters(save):
    texts = {"ok _xD83D__xDE00_": "ok 😀", "😀": "😀"}
    path = save(Data=[["prompt", "_xD83D__xDE00_"], *([one, one] for one in texts)])
    assert [row.cells for row in read(path)] == [{"prompt": t, "😀": t} for t in texts.values()]
    # A stored job keeps its columns, and its rows that failed can now be made.
    first = read(path, **FORMATS[2].reading._asdict())[0]
    assert first.cells == {"prompt": "ok 😀", "\ud83d\ude00": "ok \ud83d\ude00"}


def test_escapes_in_shared_strings(save):
    """Excel keeps its texts there, and openpyxl writes them into the cells."""
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    part = b'<Override PartName="/xl/sharedStrings.xml" ContentType="%s"/></Types>' % kind
    path = save([(b"</Types>", part), (b't="n"', b't="s"')], Data=[["prompt"], [0], [1]])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(
            "xl/sharedStrings.xml",
            '<sst xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main">'
            "<si><t>_x005F_x0041_</t></si>"
            "<si><r><t>a </t></r><r><t>_xD83D__xDE00_</t></r></si></sst>",
        )
    assert [row.prompt for row in read(path)] == ["_x0041_", "a 😀"]


def test_formulas_give_their_saved_results(save):
    rows = [["prompt", "n"], ["a", "=1+1"], ["=2+2"], ["b"], ["=3+3"], ["#N/A"]]
    path = save([(b"<f>3+3</f><v", b"<f>3+3</f><v>6</v><v")], Data=rows)
    found = read(path)
    assert [row.prompt for row in found] == ["a", None, "b", "6", None]
    assert found[0].cells["n"] == "=1+1"
    assert "A3 holds a formula without its result" in found[1].error
    assert "A6 holds the error #N/A" in found[4].error


def test_the_sheet_is_the_one_with_the_column(save):
    sheets = {"Notes": [["Read me"]], "Hidden": [["prompt"], ["h"]], "May": [["prompt"], ["m"]]}
    assert [row.prompt for row in read(save(**sheets))] == ["m"]
    path = save(**sheets, June=[["prompt"], ["j"]])
    with pytest.raises(ValueError, match="in the sheets 'May', 'June'"):
        read(path)
    assert [row.prompt for row in read(path, sheet="june")] == ["j"]
    with pytest.raises(ValueError, match="has the sheets 'Notes', 'Hidden', 'May', 'June'"):
        read(path, sheet="July")
    with pytest.raises(ValueError, match="sheet 'Notes' has no column 'prompt'"):
        read(path, sheet="Notes")


def test_notes_above_the_header(save):
    rows = [["Prompt", "Is it positive?"], ["Model", "tiny"], [], ["id", "prompt"], [1, "Good"]]
    with pytest.raises(ValueError, match="both line 1 and line 4"):
        read(save(Data=rows))
    (row,) = read(save(Data=rows), header_line=4)
    assert row.cells == {"id": 1, "prompt": "Good"}


def test_a_damaged_or_huge_workbook_is_refused(save, monkeypatch):
    with pytest.raises(ValueError, match=r"cannot be read as \.xlsx"):
        read(save([(b"</sheetData>", b"<")], Data=[["prompt"], ["a"]]))
    monkeypatch.setattr(workbook, "UNPACKED_BYTES", 1000)
    with pytest.raises(ValueError, match="over the limit of 1,000 bytes"):
        read(save(Data=[["prompt"], ["a"]]))
