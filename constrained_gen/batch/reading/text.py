"""The characters and lines of a text file."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, filterfalse, islice
from typing import TextIO

import chardet

from constrained_gen.batch.reading.source import Source

ROW_CHARACTERS = 2**24

_ENCODINGS = ["utf-8", "utf-8-sig", "cp1252"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_MARKED_OR_WIDE = re.compile(rb"\A(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)|\0.\0.\0", re.DOTALL)
# One character, whichever of UTF-8 and Windows-1252 it is in.
_NOT_ASCII = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|[\x80-\xff]"
)
_SAMPLED_CHARACTERS = 2**16
# What `surrogateescape` makes of a byte that the encoding lacks.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(self, source: Source, encoding: str | None):
        self.path, self._source = source.path, source
        self.encoding = encoding or _encoding_of(source)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Every kind of line end comes as "\\n", inside quotes too."""
        try:
            with self._source.open() as raw:
                yield io.TextIOWrapper(raw, self.encoding, "surrogateescape")
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"Cannot read {self.path} as {self.encoding}: {error}. Pass its --encoding."
            ) from None

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, ROW_CHARACTERS), ""), 1):
                if len(line) == ROW_CHARACTERS:
                    raise self.too_long(number)
                # Files that were joined have a mark at each seam.
                yield line.lstrip("\ufeff")

    def too_long(self, number: int) -> ValueError:
        return ValueError(
            f"{self.path}, line {number}, is over the limit of {ROW_CHARACTERS:,} characters. "
            "Shorten or remove it."
        )

    def damage(self, text: str, number: int) -> str | None:
        if _STRAY_BYTE.search(text):
            return f"Line {number} is not valid {self.encoding}. Correct it, or pass --encoding."
        return None


def _encoding_of(source: Source) -> str:
    found = chardet.detect(_sample(source), include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def _sample(source: Source) -> bytes:
    """The start of a file with a byte order mark or wide characters; else one typical character.

    chardet rules out UTF-8 for a single damaged byte, which would garble all the other accents.
    """
    with source.open() as file:
        if marked := _MARKED_OR_WIDE.search(start := file.read(4096)):
            return start[: marked.start() // 4 * 4 + 64]  # whole characters of any width
        file.seek(0)
        chunks = filterfalse(bytes.isascii, iter(partial(file.read, 2**16), b""))
        found = chain.from_iterable(map(_NOT_ASCII.findall, chunks))
        characters = sorted(islice(found, _SAMPLED_CHARACTERS), key=len)
    return characters[len(characters) // 2] + b" " if characters else b""
