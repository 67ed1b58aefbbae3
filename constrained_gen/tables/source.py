"""An input file: how it is to be read, its parts, its bytes and its text."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO, cast

from constrained_gen import text_files

FORMATS = "CSV, TSV, .xlsx, JSON Lines, a JSON array or Parquet"
ROW_CHARACTERS = 2**24

# Their logs say which parts count, and reading all parts would bring back rows that were deleted.
_TABLE_LOGS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}
# What `surrogateescape` makes of a byte that the encoding lacks.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class ReadOptions(NamedTuple):
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    known_encoding: str | None = None  # the one in which a stored job read the file
    # A stored job must find the rows that it began with, so `old_jobs` switches these off.
    refuses_two_headers: bool = True  # else the first line that fits is the header
    trims_quoted_cells: bool = True  # else a quote after a space is text
    refuses_doubtful_rows: bool = True  # else only those that are clearly damaged
    undoes_escapes: bool = True  # else none in CSV, and only some in a workbook
    converts_timestamps: bool = True  # else Parquet's are what pyarrow makes of them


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

    def _now(self) -> tuple[int, int] | None:
        if not self._path.exists():
            return None
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def files_of(path: Path) -> list[Path]:
    """The file itself, or a folder's parts in order: part-2 comes before part-10."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise OSError(f"{path} {cause}. Give a document, a folder, or a file of {FORMATS}.")
    if not (parts := list(_parts(path))):
        raise OSError(f"The folder {path} has no Parquet files. Give a file of {FORMATS}.")
    return parts


def natural_order(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split("([0-9]+)", path.name)
    return [int(one) if at % 2 else one for at, one in enumerate(pieces)], path.name


def _parts(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=natural_order):
        if kind := _TABLE_LOGS.get(path.name):
            raise ValueError(f"{folder} is {kind}. Export its rows as plain Parquet.")
        if path.name.startswith((".", "_")) and not (path.is_dir() and "=" in path.name):
            continue  # such as _SUCCESS, _temporary and checksums
        if path.is_dir():
            yield from _parts(path)
        elif path.stat().st_size or path.suffix == ".parquet":  # object stores leave empty marks
            yield path


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path} is a damaged gzip file: {error}. Copy or compress it again."
        ) from None


class TextFile:
    def __init__(self, path: Path, options: ReadOptions):
        self.path = path
        self._is_guess = not options.encoding and options.refuses_doubtful_rows
        self.encoding = options.encoding or options.known_encoding or self._detected()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Every kind of line end comes as "\\n", inside quotes too."""
        try:
            with unpacked(self.path) as raw:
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
                # Files that were joined have a byte order mark where each of them began.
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
            with unpacked(self.path) as raw:
                return text_files.encoding_of(raw)
        except UnicodeError as error:
            raise ValueError(
                f"Cannot read {self.path}: {error}. Correct it; or pass --encoding utf-8 to "
                "batch, and only the damaged rows fail."
            ) from None
