"""From a row's cells to its prompt."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Not str.format, which follows attributes and indexes.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Prompter:
    """Takes one column, or fills in a template. Cells are inserted once and never read again."""

    def __init__(self, column: str | None = None, template: str | None = None):
        self.template = template
        self.wanted = ["prompt" if column is None else column]
        if template is not None:
            fields = (match[1] for match in _FIELD.finditer(template) if match[1] is not None)
            self.wanted = list(dict.fromkeys(fields))
        if not self.wanted or not all(map(folded, self.wanted)):
            raise ValueError(
                'Name a column, as in --column text or --template "Summarise: {text}". '
                "In a template, write {{ and }} for braces."
            )

    def prompt(self, cells: dict[str, Any]) -> Any:
        """Raises ValueError if the row has none."""
        values = {name: _cell(cells, name) for name in self.wanted}
        if all(_text(value).strip() == "" for value in values.values()):
            raise ValueError(f"The row has no text in {listed(self.wanted)}.")
        if self.template is not None:
            return _FIELD.sub(
                lambda match: match[0][0] if match[1] is None else _text(values[match[1]]),
                self.template,
            )
        (value,) = values.values()
        return value if isinstance(value, list | dict) else _text(value)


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
        super().__init__(
            f"{path} has no column {wanted!r}; it has {listed(names) or 'none'}. Name the prompt's "
            "column with --column or --template (where {{ and }} are braces), or add a header."
        )


def named_twice(path: Path | str, names: list[str]) -> ValueError:
    return ValueError(f"{path} has the columns {listed(names)}. Rename all but one.")


def _cell(cells: dict[str, Any], wanted: str) -> Any:
    found = matching(cells, wanted)
    if len(found) != 1:
        raise ValueError(f"The row has {'more than one' if found else 'no'} column {wanted!r}.")
    return cells[found[0]]


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
