"""What is done with each prompt. It pickles, so a Ray actor gets the same."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from constrained_gen.schema.replies import ReplySpec, Thinking
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, Spec


class Task(NamedTuple):
    kind: str  # "generate", "extract" or "rank"
    constraint: Any  # a Constraint or a schema; for "rank", the options
    settings: dict[str, Any]  # keywords of that function; only those that were given
    system: str | None = None
    # From the task and the model's own budget, for a stored job that began with another default.
    default_budget: Callable[[Task, int | None], int] | None = None

    def prompt(self, given: Any) -> Any:
        if self.system is None:
            return given
        chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [{"role": "system", "content": self.system}, *chat]

    def specs(self) -> tuple[Spec | None, Thinking | None]:
        """What an answer must fit, and the thinking before it."""
        from constrained_gen.api.constraint import Constraint, compiled_of  # it imports torch

        if self.kind == "rank":
            return ChoiceSpec(tuple(self.constraint)), None
        if not isinstance(self.constraint, Constraint):
            return json_spec(self.constraint), self.settings.get("thinking")
        spec = compiled_of(self.constraint).spec
        return (spec.answer, spec.thinking) if isinstance(spec, ReplySpec) else (spec, None)

    def json_schema(self) -> Any:
        """None if an answer is text, not JSON."""
        spec = self.specs()[0]
        return json.loads(spec.schema) if isinstance(spec, JsonSpec) else None
