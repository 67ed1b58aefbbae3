"""The errors that users can catch by name."""

from __future__ import annotations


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
