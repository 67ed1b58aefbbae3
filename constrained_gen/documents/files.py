"""Chooses a file's reader. Email is here too, since its attachments are files."""

from __future__ import annotations

import email.policy
import io
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from constrained_gen import limits, text_files
from constrained_gen.documents import markup
from constrained_gen.documents.problems import Unreadable, joined, omitted
from constrained_gen.errors import first_line

_HTML = (".html", ".htm", ".xhtml")
SUFFIXES = (".pdf", ".docx", ".eml", *_HTML)  # any other file is read as plain text

_KINDS = "PDF, DOCX, HTML, .eml or plain text"
_CONTROL = re.compile(r"[\0-\x06\x0e-\x19]")  # 7% of compressed data, and rare in text
_CHARSET = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=["'\s]*([\w-]+)""", re.I)
# Programs write these names for the larger encodings, and browsers read them so.
_SUPERSETS = {"iso-8859-1": "cp1252", "latin1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932"}
_HEADERS = ("Subject", "From", "To", "Cc", "Date")


def read_document(path: str | os.PathLike[str]) -> str:
    """The text of a PDF, DOCX, HTML, .eml or plain text file, as `extract` reads it.

    Raises ValueError, with the cause and the remedy, if the file cannot be read or has no text.
    A part that cannot be read, such as a scanned page, gives a warning and a line in the text.
    """
    file = Path(os.fsdecode(path))
    name = str(file).encode(errors="replace").decode()
    try:
        if file.is_dir():
            raise Unreadable(name, "is a folder. Pass its files, as in sorted(folder.iterdir()).")
        if not file.is_file():
            cause = "is not a regular file" if file.exists() else "does not exist"
            raise Unreadable(name, f"{cause}. Check the path.")
        if file.stat().st_size > limits.DOCUMENT_BYTES:
            raise Unreadable(name, f"has over {limits.DOCUMENT_BYTES:,} bytes. Split it.")
        data = file.read_bytes()
    except OSError as error:
        cause = f"cannot be opened: {error.strerror}"
        raise Unreadable(name, f"{cause}. Check the path and its permissions.") from None
    if not (text := data and _text(data, file.suffix, name)):
        raise Unreadable(name, "has no text. If it shows only pictures, run OCR on them.")
    return text


def _text(data: bytes, suffix: str, name: str, charset: str | None = None) -> str:
    suffix = suffix.lower()
    try:
        if suffix == ".pdf" or data.startswith(b"%PDF-"):
            from constrained_gen.documents import pdf

            return pdf.read(data, name)
        if suffix == ".docx":
            return joined(markup.docx_parts(data, name), name)
        if suffix == ".eml":
            return joined(_email(data, name), name)
        if suffix in _HTML:
            if not charset and (declared := _CHARSET.search(data[:8192])):
                charset = declared[1].decode()
            return joined([markup.html_text(_decoded(data, name, charset))], name)
        return joined([_decoded(data, name, charset)], name)
    except (Unreadable, Warning):
        raise
    except ImportError as error:
        remedy = "In a clone, run: pip install '.[documents]'"
        raise Unreadable(name, f"needs {error.name} to be read. {remedy}") from None
    except Exception as error:  # each parser has errors of its own for a damaged file
        cause = first_line(error).rstrip(".") or type(error).__name__
        raise Unreadable(name, f"is damaged: {cause}. Save or download it again.") from error


def _decoded(data: bytes, name: str, charset: str | None) -> str:
    start, encoding = data[:8192], "utf-8"
    with suppress(UnicodeError):
        encoding = text_files.encoding_of(io.BytesIO(start))
    controls = len(_CONTROL.findall(start.decode(encoding, "ignore")))
    if controls > max(2, len(start) / 100) or start.startswith((b"{\\rtf", b"%!PS")):
        raise Unreadable(name, f"is not {_KINDS}. Save it as one of these; an image needs OCR.")
    # Valid UTF-8 is no accident, and a program that saves a page may leave its old declaration.
    if charset and not re.match(rb"\xff\xfe|\xfe\xff", data) and "utf-16" not in charset.lower():
        declared = _SUPERSETS.get(charset.lower(), charset)
        for encoding in [declared] if data.isascii() else ["utf-8-sig", declared]:
            with suppress(UnicodeError, LookupError):
                return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    try:
        return text_files.decode(data, name)
    except ValueError as error:
        raise Unreadable(name, f"is not valid text. {error}") from None


def _email(data: bytes, name: str) -> Iterator[str]:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.SMTP)
    if not message.keys():
        raise Unreadable(name, "has no email headers. Save the message as .eml again.")
    return _message(message, name)


def _message(message: Any, name: str) -> Iterator[str]:
    headers = [(key, value) for key in _HEADERS for value in message.get_all(key, ())]
    yield "\n".join(f"{key}: {value}" for key, value in headers)
    yield from _part(message, name)


def _part(part: Any, name: str) -> Iterator[str]:
    kind = part.get_content_type()
    children = part.get_payload() if part.is_multipart() else []
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        raise Unreadable(name, "is encrypted. Save a decrypted copy from your mail program.")
    if kind == "multipart/alternative":
        # The last is the fullest: the plain one may only say "View this in a browser".
        bodies = [one for one in children[::-1] if one.get_content_type() != "text/calendar"]
        yield next(filter(None, (joined(_part(one, name), name) for one in bodies)), "")
    elif children:
        for child in children:
            is_logo = kind == "multipart/related" and child.get_content_maintype() == "image"
            if not (is_logo or child.get_content_type().endswith("-signature")):
                yield from (_message if kind == "message/rfc822" else _part)(child, name)
    else:
        yield _content(part, kind, name)


def _content(part: Any, kind: str, name: str) -> str:
    data, charset = part.get_payload(decode=True) or b"", part.get_content_charset()
    label = part.get_filename() or ""
    suffix = Path(label).suffix or mimetypes.guess_extension(kind) or ""
    if not label and kind.startswith(("text/", "multipart/")):
        return _text(data, suffix, name, charset).strip()
    label = label or kind
    try:
        if not (text := _text(data, suffix, f"{label} in {name}", charset)):
            raise Unreadable(label, "has no text.")
    except Unreadable as error:
        return omitted(name, f"the attachment {label}", str(error))
    return f"Attachment: {label}\n{text.strip()}"
