"""The output file: one writer, and lines in the input's order, so that their count is the state."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from constrained_gen.batch import sidecar

_SURROGATE = re.compile("[\ud800-\udfff]")
# Legal in a JSON string, but some readers end a line there.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@contextmanager
def locked(path: Path) -> Iterator[Output]:
    """The system releases the lock when its holder dies, however it dies."""
    if path.is_symlink():
        path = path.resolve()  # one lock and one sidecar, under whichever name
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file. Give --output a name such as out.jsonl.")
    if not path.parent.is_dir():
        raise OSError(f"The folder {path.parent} does not exist. Make it, or change --output.")
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise OSError(
            f"Another job is writing {path}. Wait for it to end, or choose another --output."
        ) from None
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        yield Output(path)
    finally:
        lock.release()


class Output:
    def __init__(self, path: Path):
        self.path = path
        self.finishes: Counter[str] = Counter()
        self._size = 0

    @property
    def rows(self) -> int:
        return self.finishes.total()

    def resume(self, fingerprint: dict[str, Any]) -> None:
        """Take over the rows that are there. A file that is refused is left as it is."""
        fresh = not self.path.exists() or not self.path.stat().st_size
        if not fresh:
            sidecar.check(self.path, fingerprint)
            self._count()
        try:
            if fresh:
                sidecar.write(self.path, fingerprint)
            elif self.path.stat().st_size > self._size:
                os.truncate(self.path, self._size)
        except OSError as error:
            raise _unwritable(self.path, error) from error

    def append(self, lines: list[dict[str, Any]]) -> None:
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        data = _SURROGATE.sub("\ufffd", text).translate(_LINE_ENDS).encode()
        try:
            with self.path.open("ab") as file:
                if file.tell() != self._size:
                    raise OSError("another program changed it")
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise _unwritable(self.path, error) from error
        self._size += len(data)
        self.finishes.update(line["finish"] for line in lines)

    def _count(self) -> None:
        with self.path.open("rb") as file:
            for number, data in enumerate(file):
                try:
                    line = json.loads(data) if data.endswith(b"\n") else None
                except ValueError:
                    line = None
                if line is None and not file.peek(1):
                    return  # half written
                if not isinstance(line, dict) or line.get("row") != number or "finish" not in line:
                    raise ValueError(
                        f"Cannot resume {self.path}: line {number + 1} is not row {number}. "
                        "Remove that line and all after it, and those rows are made again."
                    )
                self.finishes[line["finish"]] += 1
                self._size += len(data)


def _unwritable(path: Path, error: OSError) -> OSError:
    return OSError(
        f"Cannot write {path}: {error.strerror or error}. Once that is mended, the same command "
        "resumes."
    )
