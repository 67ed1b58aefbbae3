"""Files to text, and what `extract` takes as its texts."""

import sys
from concurrent.futures import ThreadPoolExecutor
from email.message import EmailMessage

import numpy
import pyarrow
import pytest
from PIL import Image

from constrained_gen import limits
from constrained_gen.documents import read_document
from constrained_gen.tasks.extraction.texts import read_texts
from tests.documents import paragraph, scan, write_docx, write_pdf

ROWS = [("Item", "Qty", "Price"), ("Blue widget", "2", "10.00"), ("Gear", "13", "1,250.50")]
TABLE = "\n".join(map("\t".join, ROWS))


def written(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("angle", [0, 90])
def test_a_pdf_table_drawn_by_columns_is_read_by_rows(tmp_path, angle):
    def draw(canvas):
        canvas.translate(300, 300)
        canvas.rotate(angle)
        for column in range(3):
            for number, row in enumerate(ROWS):
                canvas.drawString(100 * column, -20 * number, row[column])

    path = write_pdf(tmp_path / "a.PDF", draw, "", "Zürich is hyphen-\nated")
    assert read_document(path) == f"{TABLE}\n\nZürich is hyphen-\nated"


def test_columns_of_prose_are_read_one_after_the_other(tmp_path):
    lines = [f"This is line {number} of the running prose" for number in range(10)]

    def draw(canvas):
        for number, line in enumerate(lines):
            canvas.drawString(72 + 250 * (number // 5), 700 - 14 * (number % 5), line)

    assert read_document(write_pdf(tmp_path / "a.pdf", draw)).split("\n") == lines


def test_filled_fields_stand_beside_their_labels(tmp_path):
    def draw(canvas):
        for number, label in enumerate(["Name", "Smoker", "Driver"]):
            canvas.drawString(72, 700 - 40 * number, label)
        canvas.acroForm.textfield(name="f1", value="Ada Løv", x=130, y=695, height=18)
        canvas.acroForm.checkbox(name="f2", checked=True, x=130, y=655)
        canvas.acroForm.checkbox(name="f3", x=130, y=615)
        canvas.acroForm.textfield(name="f4", tooltip="City", value="Oslo", x=130, y=500)
        canvas.freeTextAnnotation("Paid", "/Helv 12 Tf", Rect=(72, 400, 200, 420))

    text = read_document(write_pdf(tmp_path / "a.pdf", draw))
    assert text == "Name\tAda Løv\nSmoker\t☒\nDriver\t☐\nCity: Oslo\nPaid"


def test_scanned_pages_are_named(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", "One", scan, "Three", scan)
    with pytest.warns(UserWarning, match=r"a.pdf: page 2, 4 .* not read. Run OCR"):
        assert read_document(path) == "One\n\nThree\n\n[Not read: page 2, 4 (no text layer)]"


def test_pdfs_are_read_from_several_threads(tmp_path):
    paths = [write_pdf(tmp_path / f"{n}.pdf", *[f"File {n}"] * 5) for n in range(8)] * 5
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(read_document, paths))
    assert texts == ["\n\n".join([f"File {path.stem}"] * 5) for path in paths]


def test_docx(tmp_path):
    rows = ("".join(f"<w:tc>{''.join(map(paragraph, c.split()))}</w:tc>" for c in r) for r in ROWS)
    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    body = f"""
        <w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r><w:t>In</w:t></w:r>
          <w:ins><w:r><w:t>voice</w:t><w:tab/><w:t>A</w:t><w:noBreakHyphen/><w:t>7</w:t></w:r></w:ins>
          <w:del><w:r><w:delText>8</w:delText></w:r></w:del>
          <w:r><w:instrText>PAGE</w:instrText><w:footnoteReference w:id="1"/></w:r></w:p>
        <w:tbl>{"".join(f"<w:tr>{row}</w:tr>" for row in rows)}</w:tbl>
        <w:p><w:r><mc:AlternateContent><mc:Choice>{box}</mc:Choice>
          <mc:Fallback>{box}</mc:Fallback></mc:AlternateContent></w:r></w:p>
        <w:sdt><w:sdtContent>{paragraph("Signed")}</w:sdtContent></w:sdt>"""
    note = "<w:p><w:r><w:footnoteRef/><w:t> Net</w:t></w:r></w:p>"
    path = write_docx(
        tmp_path / "a.Docx",
        body,
        footer1=paragraph("IBAN"),
        footnotes=f'<w:footnote w:id="1">{note}</w:footnote>',
        header1=paragraph("Acme"),
        header2=paragraph("Acme"),
    )
    expected = f"Acme\n\nInvoice\tA-7[1]\n{TABLE}\nBoxed\nSigned\n\n[1] Net\n\nIBAN"
    assert read_document(path) == expected


def tags(**values):
    return "".join(f'<w:{tag} w:val="{value}"/>' for tag, value in values.items())


def test_the_clauses_of_a_docx_have_their_numbers(tmp_path):
    def clause(properties):
        return f"<w:p><w:pPr>{properties}</w:pPr><w:r><w:t>x</w:t></w:r></w:p>"

    def listed(level, key=1):
        return f"<w:numPr>{tags(ilvl=level, numId=key)}</w:numPr>"

    formats = [("upperRoman", "Article %1"), ("decimal", "%1.%2"), ("lowerLetter", "(%3)")]
    levels = "".join(
        f'<w:lvl w:ilvl="{at}">{tags(start=1 if at else 4, numFmt=style, lvlText=text)}</w:lvl>'
        for at, (style, text) in enumerate(formats)
    )
    numbering = f"""
        <w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>
        <w:num w:numId="1">{tags(abstractNumId=0)}</w:num>
        <w:num w:numId="2">{tags(abstractNumId=0)}
          <w:lvlOverride w:ilvl="0">{tags(startOverride=1)}</w:lvlOverride></w:num>"""
    styles = f'<w:style w:styleId="H"><w:pPr>{listed(0)}</w:pPr></w:style>'
    heading = tags(pStyle="H")
    body = [heading, *map(listed, [1, 2, 2, 1, 2]), heading, heading + listed(0, 0)]
    body = "".join(map(clause, [*body, listed(0, 2), listed(0, 2)]))
    text = read_document(write_docx(tmp_path / "a.docx", body, numbering=numbering, styles=styles))
    assert text.replace("\n", " ") == (
        "Article IV x IV.1 x (a) x (b) x IV.2 x (a) x Article V x x Article I x Article II x"
    )


def test_a_raised_digit_is_no_part_of_a_number(tmp_path):
    raised = f"<w:r><w:rPr>{tags(vertAlign='superscript')}</w:rPr><w:t>1</w:t></w:r>"
    path = write_docx(tmp_path / "a.docx", f"<w:p><w:r><w:t>$500</w:t></w:r>{raised}</w:p>")
    assert read_document(path) == "$500 1"


def test_the_form_fields_of_a_docx(tmp_path):
    fields = [
        f"<w:checkBox>{tags(default=0)}<w:checked/></w:checkBox>",
        f"<w:checkBox>{tags(default=0)}</w:checkBox>",
        f"<w:ddList>{tags(result=1, listEntry='No')}{tags(listEntry='Yes')}</w:ddList>",
    ]
    runs = "".join(
        f"<w:r><w:fldChar><w:ffData>{one}</w:ffData></w:fldChar></w:r>" for one in fields
    )
    assert read_document(write_docx(tmp_path / "a.docx", f"<w:p>{runs}</w:p>")) == "☒☐Yes"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<style>p{}</style><script>a<b</script><!-- c --><p><b>In</b>voice\n 7", "Invoice 7"),
        ("<table><tr><th>a<th>b<tr><td><p>1<p>2<td>3<br>4<tr><td><td>5", "a\tb\n1 2\t3 4\n\t5"),
        ("<table><tr><td><p>Hi<p>Bo<table><tr><td>a<td>b<tr><td>c<td>d", "Hi\nBo\na\tb\nc\td"),
        ("<input value=Bo><input type=checkbox checked>Yes", "Bo ☒ Yes"),
        ("<select><option>A<option selected>B</select><pre>a\nb</pre>", "B\na\nb"),
        ("<html><body>a</body></html><p>b", "a\nb"),
        ("<font>" * 5000 + "deep<p>on", "deep\non"),
    ],
    ids=range(7),
)
def test_html(tmp_path, html, text):
    assert read_document(written(tmp_path / "a.HTM", html.encode())) == text


@pytest.mark.parametrize(
    ("declared", "actual", "text"),
    [
        ("iso-8859-7", "iso-8859-7", "Ναι"),
        ("ISO-8859-1", "cp1252", "5 €"),
        ("iso-8859-1", "utf-8", "café"),
        ("utf-8", "utf-16", "café"),
    ],
)
def test_the_charset_of_html(tmp_path, declared, actual, text):
    data = f'<meta charset="{declared}"><p>{text}'.encode(actual)
    assert read_document(written(tmp_path / "a.html", data)) == text


def test_email(tmp_path):
    message, forwarded = EmailMessage(), EmailMessage()
    message["From"], message["To"], message["Subject"] = "Åse <a@x.no>", "b@x.no", "Faktura på 5 €"
    message["Date"] = "Sun, 04 May 2025 10:00:00 +0200"
    message.set_content("View this in a browser")
    message.add_alternative("<p>Blåbær</p>", subtype="html", charset="iso-8859-1")
    pdf = write_pdf(tmp_path / "a.pdf", "Total 5").read_bytes()
    message.add_attachment(pdf, "application", "octet-stream", filename="a.pdf")
    message.add_attachment(b"\x89PNG\0\0", "image", "png", filename="b.png")
    forwarded["Subject"] = "Earlier"
    forwarded.set_content("Hello")
    message.add_attachment(forwarded)
    with pytest.warns(UserWarning, match="the attachment b.png was not read"):
        text = read_document(written(tmp_path / "a.eml", bytes(message)))
    assert text.split("\n\n") == [
        "Subject: Faktura på 5 €\nFrom: Åse <a@x.no>\nTo: b@x.no\n"
        "Date: Sun, 04 May 2025 10:00:00 +0200",
        "Blåbær",
        "Attachment: a.pdf\nTotal 5",
        "[Not read: the attachment b.png]",
        "Subject: Earlier",
        "Hello",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_text(tmp_path, encoding):
    assert read_document(written(tmp_path / "a.md", "é\r\nb".encode(encoding))) == "é\nb"


def stamped_scan(canvas):
    scan(canvas)
    canvas.drawString(72, 20, "Scanned with a phone")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.pdf", lambda path: write_pdf(path, scan, ""), "no text layer.*OCR"),
        ("a.pdf", lambda path: write_pdf(path, stamped_scan), "no text layer.*OCR"),
        ("a.pdf", lambda path: write_pdf(path, "a", encrypt="key"), "encrypted.*password"),
        ("a.pdf", b"%PDF-1.4 cut", "damaged.*again"),
        ("a.docx", b"PK\3\4 cut", "damaged.*again"),
        ("a.docx", lambda path: write_docx(path, "<w:p>"), "damaged.*again"),
        ("a.docx", b"\xd0\xcf\x11\xe0", "password"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\0", "is not PDF, DOCX.*Save it"),
        ("a.xlsx", lambda path: write_docx(path, ""), "is not PDF"),
        ("a.jpg", lambda path: Image.new("L", (8, 8)).save(path), "image needs OCR"),
        ("a.rtf", rb"{\rtf1 a}", "is not PDF"),
        ("a.eml", b"Hello there", "no email headers"),
        ("a.eml", b"Content-Type: application/pkcs7-mime\n\nabc", "encrypted"),
        ("a.txt", b"", "has no text"),
        ("a.html", b"<script>a</script>", "has no text"),
        ("a.txt", lambda path: None, "does not exist"),
        ("a", lambda path: path.mkdir(), "is a folder. Pass its files"),
    ],
)
def test_an_unreadable_file_says_why(tmp_path, name, write, message):
    path = tmp_path / name
    write(path) if callable(write) else path.write_bytes(write)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read_document(path)


def test_limits(tmp_path, monkeypatch):
    for name, value in {"DOCUMENT_BYTES": 5000, "DOCUMENT_PAGES": 2, "SOURCE_LENGTH": 9}.items():
        monkeypatch.setattr(limits, name, value)
    for path, message in {
        written(tmp_path / "a.txt", b"a" * 5001): "has over 5,000 bytes",
        written(tmp_path / "b.txt", b"a" * 10): "has over 9 characters",
        write_docx(tmp_path / "a.docx", "<w:p/>" * 1000): "unpacks to over 5,000 bytes",
        write_pdf(tmp_path / "a.pdf", *"abc"): "has over 2 pages",
    }.items():
        with pytest.raises(ValueError, match=message):
            read_document(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lxml", None)
    with pytest.raises(ValueError, match=r"needs lxml .* '\.\[documents\]'"):
        read_document(written(tmp_path / "a.html", b"a"))


def test_one_text(tmp_path):
    path = written(tmp_path / "a.txt", b"Hello")
    assert read_texts(path) == (["Hello"], True)
    assert read_texts(str(path)) == ([str(path)], True)
    (failure,), is_one = read_texts(None)
    assert is_one and failure.code == "bad_text"
    assert read_texts([]) == ([], False)


@pytest.mark.parametrize("column", [tuple, iter, numpy.array, pyarrow.array, "Series"])
def test_many_texts(column):
    column = pytest.importorskip("pandas").Series if column == "Series" else column
    (first, missing, last), is_one = read_texts(column(["a", None, "b"]))
    assert (first, last, is_one) == ("a", "b", False)
    assert missing.message.startswith("The text is missing")


def test_a_bad_text_fails_alone(tmp_path):
    bad = [float("nan"), " \n", "a\ud83d", 7, b"a", {"a": 1}, tmp_path / "a.pdf"]
    causes = ["missing", "empty", "half a character", "int", "bytes", "dict", "does not exist"]
    (good, *failures), _ = read_texts(["a", *bad])
    assert good == "a"
    for failure, cause in zip(failures, causes, strict=True):
        assert failure.code == "bad_text" and cause in failure.message


def test_what_is_no_column_is_refused():
    table, chat = pyarrow.table({"text": ["a"]}), [{"role": "user", "content": "a"}]
    pytest.importorskip("pandas")
    for given in (table, table.to_pandas(), {"text": ["a"]}, {"a"}, numpy.array([["a"]])):
        with pytest.raises(TypeError, match="one column"):
            read_texts(given)
    for given in (chat, [chat], chat[0]):
        with pytest.raises(TypeError, match=r"use generate\(\)"):
            read_texts(given)
    for given in (7, b"a", numpy.int64(7)):
        with pytest.raises(TypeError, match=r"pathlib\.Path"):
            read_texts(given)
