"""Writes small PDF and DOCX files."""

import zipfile

from PIL import Image
from reportlab.pdfgen.canvas import Canvas

NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def scan(canvas):
    canvas.drawInlineImage(Image.new("L", (8, 8)), 0, 0, 595, 842)


def write_pdf(path, *pages, **keywords):
    """A page is a text, or a function that draws it."""
    canvas = Canvas(str(path), **keywords)
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            for number, line in enumerate(page.split("\n")):
                canvas.drawString(72, 780 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return path


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def write_docx(path, body, **parts):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            tag = "w:" + name.rstrip("0123456789")
            archive.writestr(f"word/{name}.xml", f"<{tag} {NAMESPACES}>{xml}</{tag}>")
    return path
