"""The prompts of `extract`. All that texts share comes first, so that it is read once."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_jsonable_python

from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.templates import message
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.conversion.spans import Finder
from constrained_gen.tasks.extraction.schemas import Keys, Target

_COPY = (
    "Extract data from the text as JSON. Copy values from the text. Leave out every field that "
    "the text does not state."
)
_ANSWER = "Answer in JSON."
_CLASSIFY = "Classify the text."
_TOPIC = "What is this text about? Answer with a short label."
_THINK = "Think step by step."
_CHECK = (
    "Check values that were extracted from a text. Answer Yes if the text states or implies the "
    "value, in any words or language. Answer No only if it is a placeholder or has nothing to do "
    "with the text."
)
# Small models answer No to nearly anything, and a lost value is worse than a doubtful one. So most
# examples say Yes.
_CHECKED = (
    ("The pump was replaced on Friday.", "technician", '"unknown"', "No"),
    ("Maras Paket kam am Montag beschädigt an.", "recipient", '"Mara"', "Yes"),
    ("The piano concerto was the best part of the evening.", "genre", '"classical music"', "Yes"),
    ("Obrigado pela ajuda!", "address", '"não informado"', "No"),
    ("The flight was late and my bag was lost.", "complaint", '"Delay and lost luggage"', "Yes"),
    ("我们不提供退款。", "refundable", "false", "Yes"),
    ("Rechnung über 40 Euro, zahlbar sofort.", "company", '"Acme GmbH"', "No"),
    ("Obrigado pela ajuda!", "tone", '"friendly"', "Yes"),
    ("Entry costs nothing for children.", "fee", "0", "Yes"),
    ("Byliśmy w Krakowie u Tomka.", "place", '"Kraków"', "Yes"),
)

BLANK = "Hello."  # a text that states nothing


class Example(NamedTuple):
    text: str
    value: Any  # as JSON data


class Selection(NamedTuple):
    """Which of a call's examples each text is shown, by their indices."""

    shared: tuple[int, ...]
    for_texts: Callable[[list[str]], list[tuple[int, ...]]]  # all that each is shown


class Task(NamedTuple):
    """What the prompts of one call share."""

    instructions: str | None
    examples: list[Example]
    shared: tuple[int, ...]  # those that all texts are shown
    is_chat: bool


class ExtractionPrompt(NamedTuple):
    head: str | None  # None: each text stands alone
    replies: list[tuple[str, str]]  # the text of each example, and its answer
    is_chat: bool
    has_system_turn: bool
    ending: str = ""  # follows each text

    def for_text(self, text: str) -> Prompt:
        text += self.ending
        if not self.is_chat:
            shown = (f"Text: {one}\nAnswer: {reply}" for one, reply in self.replies)
            return "\n\n".join(filter(None, [self.head, *shown, f"Text: {text}\nAnswer:"]))
        turns = [*(one for pair in self.replies for one in pair), text]
        if not self.has_system_turn and self.head is not None:
            turns[::2] = [f"Text: {one}" for one in turns[::2]]
            turns[0] = _paragraphs(self.head, turns[0])
        chat = [message(("user", "assistant")[at % 2], one) for at, one in enumerate(turns)]
        return [message("system", self.head or ""), *chat] if self.has_system_turn else chat

    def for_topic(self, text: str) -> Prompt:
        """For a label, without a list to choose from."""
        question = "Answer with a short label." if self.head else _TOPIC
        replies = [(f"{one}\n\n{question}", reply) for one, reply in self.replies]
        return self._replace(replies=replies).for_text(f"{text}\n\n{question}")

    def for_reasoning(self, text: str) -> Prompt:
        """Examples in turns of their own would teach the model to answer at once."""
        shown = (f"Example: {one}\nIts answer: {reply}" for one, reply in self.replies)
        return _paragraphs(self.head, *shown, text + self.ending, _THINK)


def for_schema(schema: str, instructions: str | None, is_bare: bool) -> str:
    return _paragraphs(_ANSWER if is_bare else _COPY, instructions, f"JSON schema: {schema}")


def for_check(text: str, key: str, value: str, is_chat: bool) -> Prompt:
    """Its answer is Yes or No. `value` is JSON."""

    def question(text: str, key: str, value: str) -> str:
        return f"Text: {text}\nExtracted: {{{json.dumps(key, ensure_ascii=False)}: {value}}}"

    shown = [(question(*one[:3]), one[3]) for one in _CHECKED]
    return ExtractionPrompt(_CHECK, shown, is_chat, True).for_text(question(text, key, value))


def for_conversion(text: str, value: str, schema: str, is_chat: bool) -> Prompt:
    """For a value that code cannot convert. `value` is JSON."""
    head = for_schema(schema, None, True)
    return ExtractionPrompt(head, [], is_chat, True).for_text(f"{text}\n\nConvert {value}.")


def for_writing(is_chat: bool) -> tuple[Prompt, str]:
    """A prompt and the start of a reply, after which a text's own likelihood can be read."""
    return "Write a text." + "\n" * (not is_chat), "Text:"


def for_example(label: str, notes: str, is_chat: bool) -> tuple[Prompt, str]:
    """As `for_writing`, for a text that has this label."""
    task = _paragraphs("Write an example for a text classification task.", notes)
    return task + "\n" * (not is_chat), f"Label: {label}\nText:"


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


def as_reply(example: Example, target: Target, only: Collection[str] | None) -> str:
    """The example's value as the model is to write it: with numbers and dates as the text has them,
    no optional nulls, and keys that follow the text. A model that reads from left to right finds
    more values than one that must search the text for each key in turn.
    """
    text, spec = example.text, target.spec
    finder = Finder(text, Notation(text, None))

    def literal(value: Any, kind: str) -> Any:
        if kind != "number":
            spans = finder.dates(json.dumps(value), kind)
        else:
            spans = finder.numbers(str(value))
        return text[slice(*spans[0])] if spans else value

    def shown(value: Any, keys: Keys) -> Any:
        if isinstance(value, list):
            return [shown(one, (*keys, at)) for at, one in enumerate(value)]
        if not isinstance(value, dict):
            kind = target.type_at(keys).conversion
            return literal(value, kind) if kind and value is not None else value
        members = {
            key: shown(one, (*keys, key))
            for key, one in value.items()
            if one is not None or not target.type_at((*keys, key)).is_optional
            if keys or only is None or key in only
        }
        offsets = {key: text.find(str(one)) for key, one in members.items()}
        found = [key for key in members if offsets[key] >= 0 and spec.key_order == "any"]
        moved = dict(zip(found, sorted(found, key=offsets.__getitem__), strict=True))
        return {key: members[key] for key in map(moved.get, members, members)}

    gaps = (",", ":") if spec.whitespace == "compact" else None
    return json.dumps(shown(example.value, ()), ensure_ascii=False, separators=gaps)
