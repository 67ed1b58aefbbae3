"""The output: it has one writer at a time, and only the job that began it can resume it.

JSON Lines is its own journal. CSV and Parquet are written whole, from a journal beside them.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from constrained_gen.batch import old_jobs
from constrained_gen.batch.fingerprint import of_file
from constrained_gen.batch.writing import tables
from constrained_gen.batch.writing.files import Unwritable, replacing
from constrained_gen.batch.writing.journal import Journal, encoded, has_content
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Row, Table

_OTHER_SUFFIXES = """
    .json .tsv .tab .psv .xlsx .xlsm .xlsb .xls .ods .numbers .pq .parq .arrow .feather .ipc .orc
    .avro .db .sqlite .sqlite3 .duckdb .sql .xml .html .htm .md .yaml .yml .toml .pdf .doc .docx
    .pkl .pickle .npy .npz .h5 .hdf5 .gz .gzip .tgz .bz2 .xz .zst .lz4 .zip .tar .7z
"""
# What may be changed to mend the failed rows of a finished job.
_REMEDIES = {"input", "--encoding", "--max-new-tokens", "--temperature", "--seed"}


class Sidecar(NamedTuple):
    """The file beside the output that says which job wrote it."""

    version: int
    fingerprint: dict[str, Any]
    # Digests of the CSV or Parquet file as the job wrote it. While one replaces another, both.
    tables: tuple[str, ...] = ()
    encoding: str | None = None  # of the input, since another chardet may guess another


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
    if not _sidecar_of(path).exists():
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
        self._stored = self._load() if is_begun else None
        if not self.format.writes_tables and not has_content(path):
            self._stored = None
        self.is_table &= self.format.writes_tables
        if self.format.writes_tables:
            _check_suffix(suffix)
        self.journal = Journal(beside if self.is_table else path)

    @property
    def format(self) -> old_jobs.Format:
        return old_jobs.FORMATS[self._stored.version] if self._stored else old_jobs.CURRENT

    def read_input(
        self, read: Callable[[ReadOptions], Table], given: dict[str, Any], is_retry: bool
    ) -> Table:
        """As the stored job read it, if this can be that job. `given` is part of a fingerprint."""
        stored, options = self._stored, self.format.reading
        is_same = not given.keys() & self.changes(given)
        if stored is None or not (is_same or is_retry):
            return read(ReadOptions())
        if is_same and stored.encoding:
            return read(options._replace(known_encoding=stored.encoding))
        if has_content(self.journal.path):
            self.journal.count()
        # A file that was mended may have been saved in another encoding.
        for encoding in (None, *([stored.encoding] if stored.encoding else old_jobs.ENCODINGS)):
            with suppress(ValueError):
                table = read(options._replace(known_encoding=encoding))
                if table.encoding is None or self._changed_row(table) is None:
                    return table
        return read(options)

    def changes(self, fingerprint: dict[str, Any]) -> list[str]:
        """The names of what differs from the stored job. What that lacks counts as not given."""
        before = self._stored.fingerprint if self._stored else fingerprint
        return [name for name in fingerprint | before if before.get(name) != fingerprint.get(name)]

    def starts_over(self, fingerprint: dict[str, Any], is_retry: bool) -> bool:
        """Forgets the stored job if its finished table was deleted, and this is another job."""
        was_deleted = self._stored and self._stored.tables and not has_content(self.path)
        if was_deleted and self.changes(fingerprint) and not is_retry:
            self._stored = None
            return True
        return False

    def resume(self, fingerprint: dict[str, Any], table: Table, is_retry: bool) -> None:
        """Take over the rows that are there. Files that are refused are left as they are."""
        if (stored := self._stored) is None:
            self.journal.clear()
            self._store(Sidecar(self.format.version, fingerprint, encoding=table.encoding))
            return
        if self.is_table and not has_content(self.journal.path):
            raise self._refusal(f"{self.journal.path} is gone.")
        changes = self.changes(fingerprint)
        remedies = _REMEDIES & stored.fingerprint.keys() if is_retry else set()
        if others := [name for name in changes if name not in remedies]:
            raise self._another(others)
        self._check_table()
        self.journal.count()
        if changes and self.journal.rows != table.count:
            raise self._another(changes, " Only a finished job with as many rows may differ.")
        if {"input", "--encoding"}.intersection(changes) and (row := self._changed_row(table)):
            raise self._another(["input"], f" Row {row.number} changed, and only failed rows may.")
        self.journal.recover()
        if changes:
            revised = {name: fingerprint[name] for name in stored.fingerprint}
            self._store(stored._replace(fingerprint=revised, encoding=table.encoding))

    def finish(self, layout: tables.Layout) -> None:
        self.journal.merge()
        if not self.is_table:
            return
        assert self._stored
        with replacing(self.path) as written:
            tables.WRITERS[self._suffix](written, self.journal, layout)
            digests = dict.fromkeys([*self._check_table(), of_file(written)])
            self._store(self._stored._replace(tables=tuple(digests)))

    def _load(self) -> Sidecar:
        path = _sidecar_of(self.path)
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) in range(1, old_jobs.CURRENT.version + 1):
                fingerprint, digests = dict(stored["fingerprint"]), tuple(stored.get("tables", ()))
                return Sidecar(version, fingerprint, digests, stored.get("encoding"))
        except FileNotFoundError:
            raise ValueError(
                f"{self.path} exists, and there is no {path.name} to say which job wrote it. "
                f"{self._start_over}"
            ) from None
        except (ValueError, KeyError, TypeError):
            raise self._refusal(f"{path.name} is damaged.") from None
        raise ValueError(
            f"Cannot resume {self.path}: it has format version {version}, and this release reads "
            f"versions up to {old_jobs.CURRENT.version}. Upgrade constrained_gen."
        )

    def _store(self, stored: Sidecar) -> None:
        given = {name: value for name, value in stored._asdict().items() if value}
        with replacing(_sidecar_of(self.path)) as written:
            written.write_text(json.dumps(given, indent=2) + "\n", encoding="utf-8")
        self._stored = stored

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"Cannot resume {self.path}: {cause} {self._start_over}")

    def _another(self, changes: list[str], rule: str = "") -> ValueError:
        return self._refusal(f"it was begun with another {' and another '.join(changes)}.{rule}")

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


def stored_job(path: Path) -> tuple[dict[str, Any], Journal]:
    """The fingerprint and the rows of a job, in any state. No file is changed."""
    path = path.resolve()
    if not (_sidecar_of(path).exists() and (output := Output(path, path.suffix.lower()))._stored):
        raise ValueError(
            f"{path} is no job's output, or {_sidecar_of(path).name} beside it is gone."
        )
    if output.is_table and has_content(path) and of_file(path) not in output._stored.tables:
        warnings.warn(f"{path} was edited, and the job's own values are read.", stacklevel=2)
    output.journal.count()
    return output._stored.fingerprint, output.journal


def _sidecar_of(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def _check_suffix(suffix: str) -> None:
    if suffix in _OTHER_SUFFIXES.split():
        raise ValueError(f"Cannot write a {suffix} file. End --output in .jsonl, .csv or .parquet.")
