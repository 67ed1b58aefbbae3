"""A job's rows as JSON Lines in the input's order, so that their count is its state."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from constrained_gen.batch.writing.files import replacing, writing

Line = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
# Legal in a JSON string, but some readers end a line there.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Journal:
    """Rows that are made again go to a second file, until `merge` puts them in their places."""

    def __init__(self, path: Path):
        self.path = path
        self._retried = path.with_name(f".{path.name}.retried")
        self.finishes: Counter[str] = Counter()
        self.failed: list[int] = []
        self._size = 0

    @property
    def rows(self) -> int:
        return self.finishes.total()

    def clear(self) -> None:
        with writing(self.path):
            self._retried.unlink(missing_ok=True)
            if has_content(self.path):
                os.truncate(self.path, 0)

    def count(self) -> None:
        """Changes no file."""
        self.finishes, self.failed, self._size = Counter(), [], 0
        with self.path.open("rb") as file:
            for number, data in enumerate(file):
                line = _parsed(data)
                if line is None and not file.peek(1):
                    return  # half written
                if not isinstance(line, dict) or line.get("row") != number or "finish" not in line:
                    raise ValueError(
                        f"Cannot resume {self.path}: line {number + 1} is not row {number}. "
                        "Remove that line and all after it, and those rows are made again."
                    )
                self._note(line)
                self._size += len(data)

    def recover(self) -> None:
        """Tidy up after a run that was killed."""
        with writing(self.path):
            if self.path.stat().st_size > self._size:
                os.truncate(self.path, self._size)
        self.merge()

    def lines(self) -> Iterator[Line]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, self.rows))

    def add(self, lines: list[Line]) -> None:
        again = [line for line in lines if line["row"] < self.rows]
        if again:
            _append(self._retried, b"".join(map(encoded, again)))
        if new := lines[len(again) :]:
            data = b"".join(map(encoded, new))
            _append(self.path, data, self._size)
            self._size += len(data)
            for line in new:
                self._note(line)

    def merge(self) -> None:
        """Doing it twice changes nothing, so a kill may come at any point."""
        if not self._retried.exists():
            return
        with (
            replacing(self.path) as partial,
            partial.open("wb") as merged,
            self.path.open("rb") as old,
            self._retried.open("rb") as again,
        ):
            new = ((line["row"], data) for data in again if (line := _parsed(data)))
            row, replacement = next(new, (None, b""))
            for number, data in enumerate(old):
                merged.write(replacement if number == row else data)
                if number == row:
                    row, replacement = next(new, (None, b""))
        self._retried.unlink()
        self.count()

    def _note(self, line: Line) -> None:
        self.finishes[line["finish"]] += 1
        if line["finish"] == "failed":
            self.failed.append(line["row"])


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def encoded(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False) + "\n"
    return _SURROGATE.sub("\ufffd", text).translate(_LINE_ENDS).encode()


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data) if data.endswith(b"\n") else None
    except ValueError:
        return None


def _append(path: Path, data: bytes, size: int | None = None) -> None:
    with writing(path), path.open("ab") as file:
        if size not in (None, file.tell()):
            raise OSError("another program changed it")
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
