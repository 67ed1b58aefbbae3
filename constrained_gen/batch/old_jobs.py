"""What a job of format version 1 or 2 meant, where a new job means something else.

Its rows must be those that it began with, so the readers look at `ReadOptions.is_old` too: a
backslash escapes nothing, fewer CSV rows are refused, a workbook's escapes are undone in part, and
Parquet's cells are what pyarrow makes of them. In version 1, the header is the first line that
fits, and a quote after a space is text.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from constrained_gen.batch.task import Task
from constrained_gen.errors import ConstraintError, UnsupportedSchema

if TYPE_CHECKING:
    from constrained_gen.api.constraint import Constraint
    from constrained_gen.schema.replies import Thinking

KEY_ORDER = "declared"
# It did not store an encoding, but read any file without wide characters as one of these.
ENCODINGS = ("utf-8", "cp1252")

_BUDGET = 512


class OldJob(NamedTuple):
    version: int
    schema_encoding: str | None = None
    examples_encoding: str | None = None

    def json_schema(
        self, schema: Any, kind: str, order: str | None, tokenizer: Any, thinking: Thinking | None
    ) -> Constraint:
        """For `extract` too, in the layout that it would choose."""
        from constrained_gen.schema import files
        from constrained_gen.schema.sources import json_spec

        if self.schema_encoding and isinstance(schema, str):
            schema = files.read(Path(schema), self.schema_encoding)
        layout = "single_line" if kind == "extract" else "flexible"
        if kind == "extract" and order is None:
            with suppress(UnsupportedSchema):
                return _compiled(json_spec(schema, layout, "any"), tokenizer, thinking)
        return _compiled(json_spec(schema, layout, order or KEY_ORDER), tokenizer, thinking)

    def regex(self, pattern: str, tokenizer: Any, thinking: Thinking | None) -> Constraint:
        from constrained_gen.schema.specs import RegexSpec

        return _compiled(RegexSpec(pattern), tokenizer, thinking)


def task(version: int, build: Callable[[OldJob], Task], is_stored: Callable[[Task], bool]) -> Task:
    """Its fingerprint shows in which encodings it read a schema's file and the examples."""
    for encodings in product((None, "cp1252"), repeat=2):
        with suppress(ValueError, ConstraintError):
            if is_stored(found := build(OldJob(version, *encodings))):
                return found
    return build(OldJob(version))


def budget(task: Task, of_model: int | None) -> int:
    """The default: the model's, or 512 after the thinking, and enough for an answer."""
    thinking, least = task.specs()[1], 1
    with suppress(ConstraintError):  # a grammar whose shortest output is unknown
        least = task.constraint.min_tokens
    return max(of_model or _BUDGET + ((thinking and thinking.max_tokens) or 0), least)


def _compiled(spec: Any, tokenizer: Any, thinking: Thinking | None) -> Constraint:
    from constrained_gen.api.builders import build
    from constrained_gen.api.pickling import from_version_2

    return build(from_version_2(spec), tokenizer, None, None, None, thinking)
