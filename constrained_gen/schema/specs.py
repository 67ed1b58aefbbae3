"""The kinds of constraint, as plain picklable descriptions that engines compile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from constrained_gen.schema import validation
from constrained_gen.schema.regular.charsets import Ranges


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
            return validation.checked_json(text, self.schema, self.documents)
        return validation.python_value(text, self.python_type)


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


Spec = JsonSpec | RegexSpec | ChoiceSpec | LarkSpec | ParserSpec
