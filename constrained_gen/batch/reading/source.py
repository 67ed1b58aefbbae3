"""An input file, and what the user has said about reading it."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast


class ReadOptions(NamedTuple):
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    # A job of format version 1 must find the rows that it began with. So its header is the first
    # line that fits, and a quote after a space is text.
    as_version_1: bool = False


class Source:
    """Its bytes, unpacked on the way if it is gzip."""

    def __init__(self, path: Path):
        self.path = path
        with path.open("rb") as file:
            self.is_gzip = file.read(2) == b"\x1f\x8b"
        is_wrapped = path.suffix.lower() in (".gz", ".gzip")
        self.suffix = Path(path.stem if is_wrapped else path.name).suffix.lower()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with gzip.open(self.path) if self.is_gzip else self.path.open("rb") as file:
                yield cast(BinaryIO, file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(
                f"{self.path} is a damaged gzip file: {error}. Copy or compress it again."
            ) from None
