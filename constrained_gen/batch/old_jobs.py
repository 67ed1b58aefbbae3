"""The formats in which jobs have been stored, and what each keeps as it was.

A stored job goes on as it began. No other module knows of versions: each reads a `Format`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.batch.task import Task
from constrained_gen.chat import building
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.pickles.old import from_version_2
from constrained_gen.schema import sources
from constrained_gen.schema.replies import Thinking
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import Spec
from constrained_gen.tables.source import ReadOptions

# Before version 3, a job stored no encoding, and read a file without wide characters in these.
ENCODINGS = ("utf-8", "cp1252")

_BUDGET = 512


class Compiler(NamedTuple):
    """Builds a constraint as versions 1 and 2 did."""

    encoding: str | None = None  # of a schema's file

    def build(self, spec: Spec, tokenizer: Any, thinking: Thinking | None) -> CompiledConstraint:
        return building.build(from_version_2(spec), tokenizer, thinking=thinking)

    def json_schema(
        self, schema: Any, kind: str, order: str | None, tokenizer: Any, thinking: Thinking | None
    ) -> CompiledConstraint:
        """For `extract` too, in the layout that it would choose."""
        if self.encoding and isinstance(schema, str):
            schema = sources.read_file(Path(schema), self.encoding)
        layout = "single_line" if kind == "extract" else "flexible"
        if kind == "extract" and order is None:
            with suppress(UnsupportedSchema):
                return self.build(json_spec(schema, layout, "any"), tokenizer, thinking)
        return self.build(json_spec(schema, layout, order or "declared"), tokenizer, thinking)


class Format(NamedTuple):
    """The defaults are those of a new job."""

    version: int = 3
    reading: ReadOptions = ReadOptions()
    key_order: str = "required"  # without --key-order
    compiler: Compiler | None = None  # in place of the usual one
    copies_parquet: bool = True  # whether a Parquet input's columns keep their types
    writes_tables: bool = True  # else JSON Lines, whatever the output's suffix
    finds_documents: bool = True  # else the input is a table, whatever its suffix


CURRENT = Format()
_READING_2 = ReadOptions(
    refuses_doubtful_rows=False, undoes_escapes=False, converts_timestamps=False
)
_READING_1 = _READING_2._replace(refuses_two_headers=False, trims_quoted_cells=False)
_FORMAT_2 = Format(
    2, _READING_2, "declared", Compiler(), copies_parquet=False, finds_documents=False
)
FORMATS = {
    1: _FORMAT_2._replace(version=1, reading=_READING_1, writes_tables=False),
    2: _FORMAT_2,
    3: CURRENT,
}


def task(form: Format, build: Callable[[Format], Task], fits: Callable[[Task], bool]) -> Task:
    """Only an old job's fingerprint shows in which encodings it read a schema and the examples."""
    if form is CURRENT:
        return build(form)
    for of_schema, of_examples in product((None, "cp1252"), repeat=2):
        reading = form.reading._replace(known_encoding=of_examples)
        with suppress(ValueError, ConstraintError):
            if fits(found := build(form._replace(reading=reading, compiler=Compiler(of_schema)))):
                return found._replace(default_budget=_budget)
    return build(form)._replace(default_budget=_budget)


def _budget(task: Task, of_model: int | None) -> int:
    """An old job's default: the model's, or 512 after the thinking, and enough for an answer."""
    thinking, least = task.specs()[1], 1
    with suppress(ConstraintError):  # a grammar whose shortest output is unknown
        least = task.constraint.min_tokens
    return max(of_model or _BUDGET + ((thinking and thinking.max_tokens) or 0), least)
