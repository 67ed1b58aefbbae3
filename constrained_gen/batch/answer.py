"""What becomes of one prompt."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from constrained_gen.api.result import Result


class Answer(NamedTuple):
    text: str | None
    finish: str  # "complete", "closed" or "failed"
    error: str | None = None
    fields: dict[str, dict[str, Any]] | None = None
    ranking: dict[str, float] | None = None
    reasoning: str | None = None

    @classmethod
    def failed(cls, error: str) -> Answer:
        return cls(None, "failed", " ".join(error.split()))

    @classmethod
    def of_result(cls, result: Result) -> Answer:
        if result.error:
            return cls.failed(result.error)
        fields = {pointer: asdict(field) for pointer, field in result.fields.items()}
        return cls(result.text, result.finish, fields=fields or None, reasoning=result.reasoning)

    @classmethod
    def of_ranking(cls, ranking: list[tuple[str, float]]) -> Answer:
        return cls(ranking[0][0], "complete", ranking=dict(ranking))

    def as_data(self, is_json: bool) -> dict[str, Any]:
        """The keys of a line of output."""
        given = {name: value for name, value in self._asdict().items() if value is not None}
        text = given.pop("text", None)
        return {"value": json.loads(text) if is_json and text is not None else text, **given}
