"""The prompts of `extract`. All that texts share comes first, so that it is read once."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_jsonable_python

from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.templates import message
from constrained_gen.schema.specs import JsonSpec

_COPY = (
    "Extract data from the text as JSON. Copy values from the text. Leave out every field that "
    "the text does not state."
)
_ANSWER = "Answer in JSON."
_CLASSIFY = "Classify the text."
_THINK = "Think step by step."


class Example(NamedTuple):
    text: str
    value: Any  # as JSON data


class ExtractionPrompt(NamedTuple):
    head: str
    replies: list[tuple[str, str]]  # the text of each example, and its answer
    is_chat: bool
    has_system_turn: bool

    def for_text(self, text: str) -> Prompt:
        if not self.is_chat:
            shown = (f"Text: {one}\nAnswer: {reply}" for one, reply in self.replies)
            return "\n\n".join(filter(None, [self.head, *shown, f"Text: {text}\nAnswer:"]))
        turns = [*(one for pair in self.replies for one in pair), text]
        if not self.has_system_turn and self.head:
            turns[::2] = [f"Text: {one}" for one in turns[::2]]
            turns[0] = f"{self.head}\n\n{turns[0]}"
        chat = [message(("user", "assistant")[at % 2], one) for at, one in enumerate(turns)]
        return [message("system", self.head), *chat] if self.has_system_turn else chat

    def for_reasoning(self, text: str) -> Prompt:
        """Examples in turns of their own would teach the model to answer at once."""
        shown = (f"Example: {one}\nIts answer: {reply}" for one, reply in self.replies)
        return _paragraphs(self.head, *shown, text, _THINK)


def for_schema(schema: str, instructions: str | None, is_bare: bool) -> str:
    return _paragraphs(_ANSWER if is_bare else _COPY, instructions, f"JSON schema: {schema}")


def for_options(labels: Iterable[str], instructions: str | None, notes: str) -> str:
    task = _paragraphs(instructions or _CLASSIFY, notes)
    return "\n".join([f"{task} Answer with one of these labels:", *labels])


def for_draft(schema: str | None, instructions: str | None, notes: str) -> str:
    """It asks for no JSON, which the model would write at once."""
    fields = schema and f"Explain in words what the text says of these fields:\n{schema}"
    return _paragraphs(instructions, fields or notes)


def _paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def read_examples(examples: Any) -> list[Example]:
    found = []
    is_list = isinstance(examples, Iterable) and not isinstance(examples, str | Mapping)
    for index, pair in enumerate(examples if is_list else [None]):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                f"examples is a list of (text, value) pairs, and item {index} is no such pair."
            )
        try:
            found.append(Example(pair[0], to_jsonable_python(pair[1], by_alias=True)))
        except PydanticSerializationError as error:
            raise TypeError(f"The value of example {index} is no JSON data: {error}") from None
    return found


def as_replies(example: Example, spec: JsonSpec) -> list[str]:
    """The example's value as JSON, the best way first.

    That has no nulls, and its keys follow the text: a model that reads from left to right finds
    more values than one that must search the text for each key in turn.
    """

    def shown(value: Any, is_sparse: bool) -> Any:
        if isinstance(value, list):
            return [shown(one, is_sparse) for one in value]
        if not isinstance(value, dict):
            return value
        keys = [key for key in value if value[key] is not None or not is_sparse]
        offsets = {key: example.text.find(str(value[key])) for key in keys}
        found = [key for key in keys if offsets[key] >= 0 and spec.key_order == "any"]
        moved = dict(zip(found, sorted(found, key=offsets.__getitem__), strict=True))
        return {key: shown(value[key], is_sparse) for key in map(moved.get, keys, keys)}

    gaps = (",", ":") if spec.whitespace == "compact" else None
    return [
        json.dumps(shown(example.value, is_sparse), ensure_ascii=False, separators=gaps)
        for is_sparse in (True, False)
    ]
