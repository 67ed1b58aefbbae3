"""The output: one writer, and a job that is taken up only by the same job.

JSON Lines is its own journal. CSV and Parquet are written whole, from a journal beside them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from constrained_gen.batch import old_jobs
from constrained_gen.batch.fingerprint import of_file
from constrained_gen.batch.reading.source import VERSION
from constrained_gen.batch.reading.table import Row, Table
from constrained_gen.batch.writing import sidecar, tables
from constrained_gen.batch.writing.columns import Layout
from constrained_gen.batch.writing.files import Unwritable, replacing
from constrained_gen.batch.writing.journal import Journal, encoded, has_content

_OTHER_SUFFIXES = """
    .json .tsv .tab .psv .xlsx .xlsm .xlsb .xls .ods .numbers .pq .parq .arrow .feather .ipc .orc
    .avro .db .sqlite .sqlite3 .duckdb .sql .xml .html .htm .md .yaml .yml .toml .pdf .doc .docx
    .pkl .pickle .npy .npz .h5 .hdf5 .gz .gzip .tgz .bz2 .xz .zst .lz4 .zip .tar .7z
"""
# What may be changed to mend the failed rows of a finished job.
_REMEDIES = {"input", "--encoding", "--max-new-tokens", "--temperature", "--seed"}


@contextmanager
def locked(path: Path) -> Iterator[Output]:
    """The system releases the lock when its holder dies, however it dies."""
    suffix = path.suffix.lower()
    if path.is_symlink():
        path = path.resolve()  # one lock and one sidecar, under whichever name
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file. Give --output a name such as out.jsonl.")
    if not path.parent.is_dir():
        raise OSError(f"The folder {path.parent} does not exist. Make it, or change --output.")
    if not sidecar.path_of(path).exists():
        _check_suffix(suffix)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise OSError(
            f"Another job is writing {path}. Wait for it to end, or choose another --output."
        ) from None
    except OSError as error:
        raise Unwritable(path, error) from error
    try:
        yield Output(path, suffix)
    finally:
        lock.release()


class Output:
    def __init__(self, path: Path, suffix: str):
        self.path, self._suffix = path, suffix
        beside = path.with_name(path.name + ".rows.jsonl")
        self.is_table = suffix in tables.WRITERS
        is_begun = has_content(path) or (self.is_table and has_content(beside))
        doomed = "it" if has_content(path) else beside
        self._start_over = f"To start over, delete {doomed} or choose another --output."
        self._stored = sidecar.read(path, self._start_over) if is_begun else None
        if self._stored and self._stored.version == 1 and not has_content(path):
            self._stored = None
        if self.version == 1:  # it wrote JSON Lines under any name
            self.is_table = False
        else:
            _check_suffix(suffix)
        self.journal = Journal(beside if self.is_table else path)

    @property
    def version(self) -> int:
        return self._stored.version if self._stored else VERSION

    def read_input(
        self, read: Callable[..., Table], given: dict[str, Any], is_retry: bool
    ) -> Table:
        """As the stored job read it, if this can be that job. `given` is part of a fingerprint."""
        stored = self._stored
        is_same = stored is not None and not given.keys() & stored.changes(given)
        if stored is None or not (is_same or is_retry):
            return read()
        read = partial(read, version=stored.version)
        if is_same and stored.encoding:
            return read(known_encoding=stored.encoding)
        if has_content(self.journal.path):
            self.journal.count()
        # A file that was mended may have been saved in another encoding.
        for encoding in (None, *([stored.encoding] if stored.encoding else old_jobs.ENCODINGS)):
            with suppress(ValueError):
                table = read(known_encoding=encoding)
                if table.encoding is None or self._changed_row(table) is None:
                    return table
        return read()

    def changes(self, fingerprint: dict[str, Any]) -> list[str]:
        return self._stored.changes(fingerprint) if self._stored else []

    def starts_over(self, fingerprint: dict[str, Any], is_retry: bool) -> bool:
        """Forgets the stored job if its finished table was deleted, and this is another job."""
        stored = self._stored
        was_deleted = stored and stored.tables and not has_content(self.path)
        if stored and was_deleted and stored.changes(fingerprint) and not is_retry:
            self._stored = None
            return True
        return False

    def resume(self, fingerprint: dict[str, Any], table: Table, is_retry: bool) -> None:
        """Take over the rows that are there. Files that are refused are left as they are."""
        if (stored := self._stored) is None:
            self.journal.clear()
            self._store(sidecar.Sidecar(VERSION, fingerprint, encoding=table.encoding))
            return
        if self.is_table and not has_content(self.journal.path):
            raise ValueError(
                f"Cannot resume {self.path}: {self.journal.path} is gone. {self._start_over}"
            )
        changes = stored.changes(fingerprint)
        remedies = _REMEDIES & stored.fingerprint.keys() if is_retry else set()
        if others := [name for name in changes if name not in remedies]:
            raise self._another(others)
        self._check_table()
        self.journal.count()
        if changes and self.journal.rows != table.count:
            raise self._another(changes, "Only a finished job with as many rows may differ. ")
        if {"input", "--encoding"}.intersection(changes) and (row := self._changed_row(table)):
            raise self._another(["input"], f"Row {row.number} changed, and only failed rows may. ")
        self.journal.recover()
        if changes:
            revised = {name: fingerprint[name] for name in stored.fingerprint}
            self._store(stored._replace(fingerprint=revised, encoding=table.encoding))

    def finish(self, layout: Layout) -> None:
        self.journal.merge()
        if not self.is_table:
            return
        assert self._stored
        with replacing(self.path) as written:
            tables.WRITERS[self._suffix](written, self.journal, layout)
            digests = dict.fromkeys([*self._check_table(), of_file(written)])
            self._store(self._stored._replace(tables=tuple(digests)))

    def _store(self, stored: sidecar.Sidecar) -> None:
        stored.write(self.path)
        self._stored = stored

    def _another(self, changes: list[str], rule: str = "") -> ValueError:
        return ValueError(
            f"Cannot resume {self.path}: it was begun with another "
            f"{' and another '.join(changes)}. {rule}{self._start_over}"
        )

    def _check_table(self) -> list[str]:
        """Its digest, if it is there. Someone's edits are never overwritten."""
        if not (self.is_table and self._stored and has_content(self.path)):
            return []
        if (digest := of_file(self.path)) not in self._stored.tables:
            raise ValueError(
                f"{self.path} is not as the job wrote it. Move it away, and the same command "
                "writes it anew from the rows that are done."
            )
        return [digest]

    def _changed_row(self, table: Table) -> Row | None:
        """The first that is done, and whose cells are not those that were stored."""
        lines = self.journal.lines() if self.journal.rows else ()
        for line, row in zip(lines, table.rows(), strict=False):
            if line["finish"] != "failed" and line["input"] != json.loads(encoded(row.cells)):
                return row
        return None


def _check_suffix(suffix: str) -> None:
    if suffix in _OTHER_SUFFIXES.split():
        raise ValueError(f"Cannot write a {suffix} file. End --output in .jsonl, .csv or .parquet.")
