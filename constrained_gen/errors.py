"""The errors that users can catch by name, and why a single output fails."""

from __future__ import annotations

from typing import Literal, NamedTuple

ErrorCode = Literal[
    "context_length",  # the prompt leaves no room for an answer
    "bad_prompt",  # the model cannot read one of its tokens or images
    "bad_source",  # the source is too long, or lacks a quote that the schema requires
    "bad_text",  # a text to extract from is missing, empty or unreadable
    "out_of_memory",
    "decoding",  # no next token could be chosen: a dead end, a grammar's limit, or NaN logits
    "incomplete",  # generation stopped before the output was complete
    "invalid",  # a validator refused the output
    "closed_call",  # the budget closed a tool call
    "cancelled",  # its caller has stopped waiting, so no Result has this
]
NOT_FINITE = (
    "The model's logits hold NaN or infinity, so there is nothing to sample from. Load it in "
    "bfloat16 or float32, or run doctor(model, tokenizer)."
)


class Failure(NamedTuple):
    """Why one output has no value. Code looks at `code`, and people at `message`."""

    code: ErrorCode
    message: str


class ConstraintError(Exception):
    """A constraint cannot be built, enforced or met."""


class UnsupportedSchema(ConstraintError):
    """A schema holds something that cannot be enforced.

    `keyword` names it and `pointer` is its JSON pointer, where one keyword is to blame.
    """

    def __init__(self, message: str, keyword: str | None = None, pointer: str | None = None):
        super().__init__(message)
        self.keyword = keyword
        self.pointer = pointer


class BudgetTooSmall(ConstraintError):
    """`max_new_tokens` is below the constraint's `min_tokens`."""


class DeadEnd(ConstraintError):
    """No token that the model can emit is allowed next."""


class Incomplete(ConstraintError):
    """The output stops before the constraint is met."""


def first_line(error: BaseException) -> str:
    """Of another library's error, for a message of ours."""
    return str(error).strip().partition("\n")[0]


def is_whole_number(value: object) -> bool:
    """For checking an argument. NumPy's integers count, and True does not."""
    return hasattr(value, "__index__") and not isinstance(value, bool)
