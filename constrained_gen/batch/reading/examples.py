"""A file of examples for `extract`, in any format that a job reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from constrained_gen.batch.reading.prompts import NoSuchColumn, Prompter, matching
from constrained_gen.batch.reading.table import Table

_COLUMNS = "Examples have the columns 'text' and 'value'."


def read_examples(path: Path, are_texts: bool, **options: Any) -> list[tuple[str, Any]]:
    """Unless the values `are_texts`, one that is given as text is JSON, as a CSV cell must be."""
    try:
        rows = list(Table(path, Prompter("text"), **options).rows())
    except NoSuchColumn:
        raise ValueError(f"{path} has no column 'text'. {_COLUMNS}") from None
    examples = []
    for row in rows:
        place, names = f"{path}, example {row.number}", matching(row.cells, "value")
        if row.error or not isinstance(row.prompt, str) or len(names) != 1:
            raise ValueError(f"{place}, cannot be used. {row.error or _COLUMNS}")
        value = row.cells[names[0]]
        try:
            is_json = isinstance(value, str) and not are_texts
            examples.append((row.prompt, json.loads(value) if is_json else value))
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}, has a value that is not JSON: {error.msg}.") from None
    return examples
