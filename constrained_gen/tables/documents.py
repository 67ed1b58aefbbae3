"""A document, or a folder of them, as a table with a row for each file."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from constrained_gen.documents import SUFFIXES, read_document
from constrained_gen.tables import source
from constrained_gen.tables.records import NoSuchColumn, matching
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Row, Table, refuse_options

COLUMNS = ("file", "text", "warning")
# Hidden files, Office's lock files, and what Windows and macOS leave in a folder.
_SKIPPED = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".gz"}


def find(path: Path, output: Path, is_forced: bool) -> dict[str, Path]:
    """The documents by their names in the output. None are found in a table or in its parts."""
    if not path.is_dir():
        is_document = is_forced or path.suffix.lower() in SUFFIXES
        return {path.name: source.files_of(path)[0]} if is_document else {}
    files = [one for one in _walk(path, set()) if not _is_of_a_job(one, output)]
    if not files:
        raise OSError(f"The folder {path} has no files to read. Give another folder, or a file.")
    if not is_forced:
        suffixes = {one.suffix.lower() for one in files}
        has_parts = any(map(_is_parquet, files))
        if has_parts:  # some names are skipped among those
            suffixes = {one.suffix.lower() for one in source.files_of(path)}
        if suffixes.intersection(SUFFIXES) if has_parts else suffixes <= _TABLE_SUFFIXES:
            raise ValueError(
                f"{path} holds {'both Parquet and documents' if has_parts else 'only tables'}. "
                "Give one table, or pass --documents to read each file as one text."
            )
        if has_parts:
            return {}
    return {one.relative_to(path).as_posix(): one for one in files}


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # a link may lead back
    for path in sorted(folder.iterdir(), key=source.natural_order):
        if path.name.startswith(_SKIPPED):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_of_a_job(path: Path, output: Path) -> bool:
    sidecar = path.with_name(path.name.removesuffix(".rows.jsonl") + ".job.json")
    with suppress(OSError):  # the sidecar's name may be too long
        return path.name.endswith(".job.json") or sidecar.exists() or path.samefile(output)
    return False


def _is_parquet(path: Path) -> bool:
    """Hive's parts have no suffix."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix == ".parquet" or file.read(4) == b"PAR1"
    return False


class Documents(Table):
    """A file is converted only when its row is due, so a resume does not read those before it."""

    def __init__(self, files: dict[str, Path], prompter: Prompter, options: ReadOptions):
        refuse_options(options, "documents", "encoding", "sheet", "header_line")
        for name in prompter.wanted:
            if not matching(COLUMNS, name):
                raise NoSuchColumn("A document", name, COLUMNS)
        self._files, self._prompter, self.count = files, prompter, len(files)
        self._stamps = {path: source.Stamp(path) for path in files.values() if path.is_file()}

    def rows(self, start: int = 0, also: Container[int] = ()) -> Iterator[Row]:
        for number, (name, path) in enumerate(self._files.items()):
            if number >= start or number in also:
                yield self._row(number, name, path)

    def _row(self, number: int, name: str, path: Path) -> Row:
        cells, prompt, error = dict.fromkeys(COLUMNS) | {"file": name}, None, None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                cells["text"] = read_document(path)
                prompt = self._prompter.prompt(cells)
            except ValueError as problem:
                error = str(problem)
        if path in self._stamps:
            self._stamps[path].check()
        if notes := " ".join(str(one.message) for one in caught if one.category is UserWarning):
            # Without the folder, since a retry compares cells, and may name it in another way.
            cells["warning"] = notes.replace(str(path), name)
            warnings.warn(notes, stacklevel=2)
        return Row(number, cells, prompt, error)
