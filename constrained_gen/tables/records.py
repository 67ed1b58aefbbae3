"""What every reader yields: cells, whose columns are named in any letter case."""

from __future__ import annotations

import base64
import math
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Record(NamedTuple):
    cells: dict[str, Any]
    error: str | None = None  # why the row could not be read
    line: int | None = None  # of the file or the sheet, where it begins


def json_value(value: Any) -> Any:
    """A cell as a value that strict JSON can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def matching(names: Iterable[str], wanted: str) -> list[str]:
    found = [name for name in names if folded(name) == folded(wanted)]
    return [wanted] if wanted in found else found


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names if name]
    return ", ".join(shown[:20]) + ", ..." * (len(shown) > 20)


class NoSuchColumn(ValueError):
    def __init__(self, path: Path | str, wanted: str, names: Iterable[str]):
        self.names = listed(names) or "none"
        super().__init__(
            f"{path} has no column {wanted!r}; it has {self.names}. Name the prompt's "
            "column with --column or --template (where {{ and }} are braces), or add a header."
        )


def named_twice(path: Path | str, names: list[str]) -> ValueError:
    return ValueError(f"{path} has the columns {listed(names)}. Rename all but one.")
