"""The characters and lines of a text file."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from constrained_gen import text_files
from constrained_gen.batch.reading.source import ReadOptions, Source

ROW_CHARACTERS = 2**24

# What `surrogateescape` makes of a byte that the encoding lacks.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(self, source: Source, options: ReadOptions):
        self.path, self._source = source.path, source
        self._is_guess = not (options.encoding or options.is_old)
        self.encoding = options.encoding or options.known_encoding or self._detected()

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
        if self._is_guess and text_files.is_garbled(text, self.encoding):
            return f"Line {number} is UTF-8, and others are {self.encoding}. Save all as UTF-8."
        return None

    def _detected(self) -> str:
        try:
            with self._source.open() as raw:
                return text_files.encoding_of(raw)
        except UnicodeError as error:
            raise ValueError(
                f"Cannot read {self.path}: {error}. Correct it; or pass --encoding utf-8 to "
                "batch, and only the damaged rows fail."
            ) from None
