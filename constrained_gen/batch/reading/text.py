"""The lines of a text file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

ROW_CHARACTERS = 2**24

# What `surrogateescape` makes of a byte that the encoding lacks.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(self, path: Path, encoding: str | None):
        self.path = path
        self.encoding = encoding or _encoding_of(path)

    def lines(self) -> Iterator[str]:
        """Every kind of line end comes as "\\n", inside quotes too."""
        try:
            with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                for number, line in enumerate(iter(partial(file.readline, ROW_CHARACTERS), ""), 1):
                    if len(line) == ROW_CHARACTERS:
                        raise ValueError(
                            f"{self.path}, line {number}, is over the limit of "
                            f"{ROW_CHARACTERS:,} characters. Shorten or remove it."
                        )
                    # Files that were joined have a mark at each seam.
                    yield line.lstrip("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"Cannot read {self.path} as {self.encoding}: {error}. Pass its --encoding."
            ) from None

    def damage(self, text: str, number: int) -> str | None:
        if _STRAY_BYTE.search(text):
            return f"Line {number} is not valid {self.encoding}. Correct it, or pass --encoding."
        return None


def _encoding_of(path: Path) -> str:
    with path.open("rb") as raw:
        start = raw.read(4096)
    if (marked := json.detect_encoding(start[:4])) != "utf-8":
        return marked
    # UTF-16 without a mark, whose first characters are not ASCII.
    if start.count(0) > len(start) // 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    # One damaged byte must not turn all the other accents of a UTF-8 file into mojibake.
    valid = stray = 0
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for chunk in iter(partial(file.read, 2**16), ""):
            bad = len(_STRAY_BYTE.findall(chunk))
            stray += bad
            valid += len(chunk) - len(chunk.encode("ascii", "ignore")) - bad
    return "cp1252" if stray > valid else "utf-8"
