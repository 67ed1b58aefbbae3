"""What is done with each prompt, and what becomes of it. A Task pickles, for Ray's actors."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from constrained_gen.schema.replies import Thinking
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, Spec

if TYPE_CHECKING:
    from constrained_gen.api.result import Result
    from constrained_gen.tasks.learning.profile import Profile


class Task(NamedTuple):
    kind: Literal["generate", "extract", "rank"]
    constraint: Any  # a Constraint or a schema; for "rank", the options
    settings: dict[str, Any]  # keywords of that function; only those that were given
    system: str | None = None
    instructions: str | None = None  # for "extract", as are the examples
    examples: Sequence[tuple[str, Any]] = ()
    # From the task and the model's own budget, for a stored job that began with another default.
    default_budget: Callable[[Task, int | None], int] | None = None
    profile: Profile | None = None  # for "extract"; `settings` has its keywords

    def prompt(self, given: Any) -> Any:
        if self.system is None:
            return given
        chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [{"role": "system", "content": self.system}, *chat]

    def with_profile(self, given: Any) -> Task:
        """Refuses another schema before any weights are loaded."""
        from constrained_gen.api.constraint import compiled_all
        from constrained_gen.tasks.learning.fields import Fields
        from constrained_gen.tasks.learning.profile import as_profile, check_schema, keywords_with

        profile = as_profile(given)
        settings = keywords_with(profile, self.instructions, self.examples, self.settings)
        check_schema(
            profile, Fields(compiled_all(self.constraint), settings.get("documents")).schema
        )
        return self._replace(settings=settings, profile=profile)

    def specs(self) -> tuple[Spec | None, Thinking | None]:
        """What an answer must fit, and the thinking before it."""
        from constrained_gen.api.constraint import Constraint, compiled_of  # it imports torch

        if self.kind == "rank":
            return ChoiceSpec(tuple(self.constraint)), None
        if not isinstance(self.constraint, Constraint):
            return json_spec(self.constraint), self.settings.get("thinking")
        reply = compiled_of(self.constraint).reply
        return reply.answer, reply.thinking

    def json_schema(self) -> Any:
        """None if an answer is text, not JSON."""
        spec = self.specs()[0]
        return json.loads(spec.schema) if isinstance(spec, JsonSpec) else None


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
        for field in fields.values():
            if not field["alternatives"]:
                del field["alternatives"]
            if field["review"] is None:
                del field["review"]
        return cls(result.text, result.finish, fields=fields or None, reasoning=result.reasoning)

    @classmethod
    def of_ranking(cls, ranking: list[tuple[str, float]]) -> Answer:
        return cls(ranking[0][0], "complete", ranking=dict(ranking))

    def as_data(self, is_json: bool) -> dict[str, Any]:
        """The keys of a line of output."""
        given = {name: value for name, value in self._asdict().items() if value is not None}
        text = given.pop("text", None)
        return {"value": json.loads(text) if is_json and text is not None else text, **given}
