"""What becomes of one prompt."""

from __future__ import annotations

from typing import NamedTuple


class Answer(NamedTuple):
    text: str | None
    finish: str  # "complete", "closed" or "failed"
    error: str | None = None

    @classmethod
    def failed(cls, error: str) -> Answer:
        return cls(None, "failed", " ".join(error.split()))
