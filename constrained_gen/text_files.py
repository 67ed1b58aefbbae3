"""From the bytes of a file, or of standard input, to text."""

from __future__ import annotations

import io
import re
import warnings
from contextlib import suppress
from typing import BinaryIO

import chardet

# What today's programs save. With rarer ones too, chardet takes a lone € for Hebrew.
_ENCODINGS = """
    ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be
    cp874 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258
    cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r koi8-u cp866 iso8859-2 mac-roman
"""
_SAMPLE_BYTES = 2**16
# chardet weighs only the first 16 KB that it is given, so long runs of ASCII lose their middle.
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{32})[\x01-\x7f]+([\x01-\x7f]{32})")


def encoding_of(file: BinaryIO) -> str:
    """Raises UnicodeError for UTF-8 with a few other bytes, which any other encoding garbles."""
    sample = b""
    while len(sample) < _SAMPLE_BYTES and (chunk := file.read(_SAMPLE_BYTES)):
        sample = _LONG_ASCII.sub(rb"\1\2", sample + chunk)
    sample = sample.replace(b"\r", b"\n")  # or line ends outweigh letters, in favour of mac-roman
    found = chardet.detect(sample, include_encodings=_ENCODINGS.split(), compat_names=False)
    # It has no name for text with a NUL, and ASCII is UTF-8.
    encoding = (found["encoding"] or "utf-8").replace("ascii", "utf-8")
    text = sample.decode(errors="replace")
    bad = text.count("\ufffd")
    if not encoding.startswith("utf") and len(re.findall(r"[^\0-\x7f\ufffd]", text)) > bad > 0:
        at = text.index("\ufffd")
        raise UnicodeError(f"it is UTF-8, but not at {text[max(at - 20, 0) : at + 20]!r}")
    return encoding


def is_garbled(line: str, encoding: str) -> bool:
    """Such as "cafÃ©": a line of UTF-8, in a file that is otherwise in a one-byte code page."""
    with suppress(UnicodeError):
        data = line.encode(encoding)
        return len(line) == len(data) > len(data.decode().encode(encoding))
    return False


def decode(data: bytes, name: str) -> str:
    """Without a byte order mark, and with every kind of line end as "\\n"."""
    try:
        encoding = encoding_of(io.BytesIO(data))
        lines = io.TextIOWrapper(io.BytesIO(data), encoding).readlines()
        for number, line in enumerate(lines, 1):
            if is_garbled(line, encoding):
                raise UnicodeError(f"line {number} is UTF-8, and others are {encoding}")
    except UnicodeError as error:
        raise ValueError(f"Cannot read {name} as text: {error}. Save it as UTF-8.") from None
    if not encoding.startswith("utf"):  # a few words may fit several
        warnings.warn(f"Reading {name} as {encoding}. If that is wrong, use UTF-8.", stacklevel=2)
    return "".join(lines).lstrip("\ufeff")
