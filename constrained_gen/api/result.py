"""What `generate` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Result:
    value: Any
    """The parsed and validated output; None when `error` is set."""
    text: str
    token_ids: list[int]
    """The new tokens, with the EOS that ended them and without padding."""
    finish: Literal["complete", "closed", "truncated"]
    """"closed": the budget shaped the output. "truncated": it stops early and has no value."""
    error: str | None = None
    """Why there is no value: the output is truncated, or a pydantic validator refused it."""
