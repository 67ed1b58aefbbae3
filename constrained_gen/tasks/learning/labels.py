"""Labelled texts, from pairs or from a file, each checked against the schema."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from babel import Locale

from constrained_gen.errors import Failure
from constrained_gen.tables.records import NoSuchColumn, matching
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table
from constrained_gen.tasks.extraction.texts import read_texts
from constrained_gen.tasks.learning.cells import Cells
from constrained_gen.tasks.learning.fields import Fields

_MOST_FAULTS = 5  # in one message


class LabelFile(NamedTuple):
    """A file of labels, and how to read it where that is in doubt."""

    path: str | os.PathLike[str]
    column: str | None = None
    """That of the texts. By default "text", or else "file", which holds their paths."""
    sheet: str | None = None
    header_line: int | None = None
    encoding: str | None = None


class Label(NamedTuple):
    text: str
    value: Any  # as JSON data
    validated: Any  # see `Fields.as_validated`
    name: str  # where it came from


# Its name, its text, and a function that gives its value or raises ValueError.
_Unchecked = tuple[str, Any, Callable[[], Any]]


def read_labels(
    labelled: Any, fields: Fields, locale: Locale | None = None, has_media: bool = False
) -> list[Label]:
    """Names all that are wrong at once, since mending them one by one is slow."""
    if isinstance(labelled, str | os.PathLike):
        labelled = LabelFile(labelled)
    is_file = isinstance(labelled, LabelFile)
    labels, faults = [], []
    for name, given, value in (
        _of_file(labelled, fields, locale) if is_file else _of_pairs(labelled)
    ):
        try:
            data, ([text], _) = fields.label(value()), read_texts([given], has_media)
            if isinstance(text, Failure):
                where = " Its path counts from the labels' folder." * (
                    is_file and isinstance(given, Path)
                )
                raise ValueError(text.message + where)
            labels.append(Label(text, *data, name))
        except ValueError as error:
            faults.append(f"{name}: {error}")
    if faults:
        more = f"\n... and {len(faults) - _MOST_FAULTS} more" * (len(faults) > _MOST_FAULTS)
        raise ValueError(
            f"{len(faults)} of {len(faults) + len(labels)} labels cannot be used with this schema. "
            "Correct them, or leave them out.\n" + "\n".join(faults[:_MOST_FAULTS]) + more
        )
    if not labels:
        raise ValueError("There are no labels. Pass (text, value) pairs, or a file of them.")
    return labels


def _of_pairs(pairs: Any) -> Iterator[_Unchecked]:
    is_list = isinstance(pairs, Iterable) and not isinstance(pairs, Mapping)
    for index, pair in enumerate(pairs if is_list else [None]):
        if not (isinstance(pair, tuple | list) and len(pair) == 2) or isinstance(
            pair[0], dict | list
        ):
            raise TypeError(
                f"Labels are (text, value) pairs or a file's path. Item {index} is no such pair."
            )
        yield f"label {index}", pair[0], partial(pair.__getitem__, 1)


def _of_file(file: LabelFile, fields: Fields, locale: Locale | None) -> Iterator[_Unchecked]:
    path = Path(file.path)
    if not path.exists():
        raise OSError(f"{path} does not exist. Labels come as JSON Lines, CSV or a workbook.")
    table, column = _table(path, file)
    rows = list(table.rows())
    is_json = bool(table.encoding) and table.is_typed
    cells = Cells(str(path), [row.cells for row in rows], column, fields, is_json, locale)
    for row in rows:
        name = f"{'line' if table.encoding else 'row'} {row.line or row.number + 1} of {path.name}"
        is_path = not row.error and matching(["file"], column)
        text = path.parent / str(row.prompt).strip() if is_path else row.prompt
        yield (
            name,
            text,
            partial(_fail, row.error) if row.error else partial(cells.value, row.cells),
        )


def _table(path: Path, file: LabelFile) -> tuple[Table, str]:
    options = ReadOptions(file.encoding, file.sheet, file.header_line)
    for column in [file.column] if file.column else ["text", "file"]:
        try:
            return Table(path, Prompter(column), options), column
        except NoSuchColumn as error:
            has = error.names
    raise ValueError(
        f"{path} has no column {file.column or 'text'!r}; it has {has}. Name the column of the "
        "texts with --column, or in Python with cg.LabelFile(path, column=...)."
    )


def _fail(cause: str) -> None:
    raise ValueError(cause)
