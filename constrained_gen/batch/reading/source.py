"""An input file, and what the user has said about reading it."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

FORMATS = "CSV, TSV, .xlsx, JSON Lines, a JSON array or Parquet"
VERSION = 3  # of the format in which a job is stored

# Their logs say which parts count, and reading all parts would bring back rows that were deleted.
_TABLE_LOGS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}


class ReadOptions(NamedTuple):
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    # A stored job must find the rows that it began with; `old_jobs` lists what differs.
    version: int = VERSION
    known_encoding: str | None = None  # the one that it was read in

    @property
    def is_old(self) -> bool:
        return self.version < 3


class Changed(OSError):
    pass


class Stamp:
    def __init__(self, path: Path):
        self._path = path
        self._opened_as = self._now()

    def check(self) -> None:
        if self._now() != self._opened_as:
            raise Changed(
                f"{self._path} changed while the job ran. Restore it and run the same command "
                "again, or choose another --output."
            )

    def _now(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def files_of(path: Path) -> list[Path]:
    """The file itself, or a folder's parts in order: part-2 comes before part-10."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise OSError(f"{path} {cause}. Give a file of {FORMATS}.")
    if not (parts := list(_parts(path))):
        raise OSError(f"The folder {path} has no Parquet files. Give a file of {FORMATS}.")
    return parts


def _parts(folder: Path) -> Iterator[Path]:
    def order(path: Path) -> tuple[list[int | str], str]:
        pieces = re.split("([0-9]+)", path.name)
        return [int(one) if at % 2 else one for at, one in enumerate(pieces)], path.name

    for path in sorted(folder.iterdir(), key=order):
        if kind := _TABLE_LOGS.get(path.name):
            raise ValueError(f"{folder} is {kind}. Export its rows as plain Parquet.")
        if path.name.startswith((".", "_")) and not (path.is_dir() and "=" in path.name):
            continue  # such as _SUCCESS, _temporary and checksums
        if path.is_dir():
            yield from _parts(path)
        elif path.stat().st_size or path.suffix == ".parquet":  # object stores leave empty marks
            yield path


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
