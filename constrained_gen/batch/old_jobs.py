"""What a job of format version 1 or 2 meant, where a new job means something else."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from constrained_gen.batch.task import Task
from constrained_gen.errors import ConstraintError

KEY_ORDER = "declared"
# It did not store its encoding, but read any file without wide characters as one of these.
ENCODINGS = ("utf-8", "cp1252")

_BUDGET = 512


def budget(task: Task, model: Any, tokenizer: Any) -> int:
    """The default: the model's, or 512 after the thinking, and enough for an answer."""
    from constrained_gen.api.builders import json_schema
    from constrained_gen.api.constraint import Constraint

    constraint, thinking = task.constraint, task.specs()[1]
    if not isinstance(constraint, Constraint):
        constraint = json_schema(constraint, tokenizer, key_order="declared", thinking=thinking)
    own, least = _BUDGET + ((thinking and thinking.max_tokens) or 0), 1
    with suppress(ConstraintError):  # a grammar whose shortest output is unknown
        least = constraint.min_tokens
    return int(max(model.generation_config.max_new_tokens or own, least))
