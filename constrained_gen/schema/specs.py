"""The kinds of constraint, as picklable descriptions that engines compile."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from constrained_gen.automata.regular.charsets import Ranges
from constrained_gen.concurrency import cached_property
from constrained_gen.schema.validation import JsonSchemaValidator, TypeValidator


@dataclass(frozen=True)
class TextSpec:
    def value(self, text: str) -> Any:
        return text


@dataclass(frozen=True)
class RegexSpec(TextSpec):
    pattern: str
    ascii_classes: bool = False  # as in `JsonSpec`


@dataclass(frozen=True)
class ChoiceSpec(TextSpec):
    options: tuple[str, ...]


@dataclass(frozen=True)
class LarkSpec(TextSpec):
    grammar: str


@dataclass(frozen=True)
class GbnfSpec(TextSpec):
    grammar: str


@dataclass(frozen=True)
class JsonSpec:
    schema: str  # JSON text, so that equal schemas hash alike and nobody can change it
    whitespace: str = "flexible"
    key_order: str = "declared"  # what a pickle without it means; `json_spec` has the default
    documents: str = "{}"  # the JSON of other documents that it refers to, by URI
    python_type: Any = field(default=None, compare=False)
    ascii_classes: bool = False  # whether it was stored when `\w` was ASCII in every dialect
    is_typed: bool = False  # whether pydantic validates the output, as for a typed tool
    now: str = ""  # the local time, in ISO 8601, if a value must lie in the past or the future
    source_optional: bool = False  # whether it was stored when "x-quote" with no source only warned

    def value(self, text: str) -> Any:
        return self._validator.value(text)

    @cached_property
    def _validator(self) -> JsonSchemaValidator | TypeValidator:
        if self.python_type is None:
            return JsonSchemaValidator(self.schema, self.documents, self.ascii_classes)
        return TypeValidator(self.python_type)

    def __getstate__(self) -> dict[str, Any]:
        """Without the validator, which does not pickle."""
        return {one.name: getattr(self, one.name) for one in fields(self)}


@dataclass(frozen=True)
class Automaton:
    """Deterministic, over characters. It starts in state 0."""

    edges: tuple[tuple[tuple[Ranges, int], ...], ...]  # by state: characters, and where they lead
    finals: frozenset[int]


@dataclass(frozen=True)
class Combination:
    parts: tuple[Part, ...]
    in_sequence: bool  # otherwise, any one of them


@dataclass(frozen=True, eq=False)
class OpaqueParser:
    parser: Any  # a CharacterLevelParser that can only be run


Part = str | Automaton | JsonSpec | Combination | OpaqueParser


@dataclass(frozen=True)
class ParserSpec(TextSpec):
    """A tree of lm-format-enforcer's parser objects."""

    root: Part


Spec = JsonSpec | RegexSpec | ChoiceSpec | LarkSpec | GbnfSpec | ParserSpec
