"""The kinds of constraint, as plain picklable descriptions that engines compile."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from constrained_gen.errors import ConstraintError


@dataclass(frozen=True)
class TextSpec:
    def value(self, text: str) -> Any:
        return text


@dataclass(frozen=True)
class RegexSpec(TextSpec):
    pattern: str


@dataclass(frozen=True)
class ChoiceSpec(TextSpec):
    options: tuple[str, ...]


@dataclass(frozen=True)
class LarkSpec(TextSpec):
    grammar: str


@dataclass(frozen=True)
class JsonSpec:
    schema: str  # JSON text, so that equal schemas hash alike and nobody can change it
    whitespace: str = "flexible"
    key_order: str = "declared"
    documents: str = "{}"  # the JSON of other documents that it refers to, by URI
    python_type: Any = field(default=None, compare=False)

    def value(self, text: str) -> Any:
        if self.python_type is None:
            return json.loads(text)
        try:
            return TypeAdapter(self.python_type).validate_json(text)
        except ValidationError as error:
            raise ConstraintError(f"The output fails pydantic's validation: {error}") from error


Spec = JsonSpec | RegexSpec | ChoiceSpec | LarkSpec
