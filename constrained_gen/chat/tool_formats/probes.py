"""Having a chat template write tool calls, and finding the form in which it takes them."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from constrained_gen.chat.reply_shape import shape_of
from constrained_gen.chat.templates import (
    QUESTION,
    ChatTemplate,
    Message,
    message,
    remembered,
    shared_start,
)
from constrained_gen.schema.replies import TAG

NAMES, KEYS, IDS = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb"), ("qzcallida", "qzcallidb")
VALUE = "qzvalue"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "A text."} for key in KEYS},
                "required": [],
            },
        },
    }
    for name in NAMES
]


class CallShape(NamedTuple):
    """How a template wants an assistant's turn with calls."""

    names_in_ids: bool  # whether it writes only the id, which then holds the name
    arguments_as_text: bool
    no_content: str | None

    def call(self, name: str, arguments: Any, id: str) -> dict[str, Any]:
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def id(self, name: str, index: int, given: str) -> str:
        return f"functions.{name}:{index}" if self.names_in_ids else given

    def turn(self, arguments: Sequence[Any], ids: Sequence[str] = IDS) -> Message:
        """With a call for each of `arguments`."""
        calls = [
            self.call(NAMES[at], one, self.id(NAMES[at], at, ids[at]))
            for at, one in enumerate(arguments)
        ]
        return message("assistant", self.no_content, tool_calls=calls)


@remembered
def call_shape(template: ChatTemplate) -> CallShape | None:
    """None if the template writes no calls."""
    fitting = []
    for options in itertools.product((False, True), (False, True), ("", None)):
        shape = CallShape(*options)
        text = _reply(template, shape.turn([{KEYS[0]: VALUE}]))
        if NAMES[0] in text and VALUE in text:
            if f"{{'{KEYS[0]}'" not in text:
                return shape
            fitting.append(shape)  # Python's spelling of a dict: it may expect JSON text
    return fitting[0] if fitting else None


@remembered
def tools_field(template: ChatTemplate) -> str | None:
    """Where it takes tools: "option", or the name of a field of the system message."""
    question = message("user", QUESTION)
    if template.is_code or NAMES[0] in template.probe([question], tools=TOOLS):
        return "option"
    for field in ("tools", "functions"):
        if NAMES[0] in template.probe([message("system", "", **{field: NAMES[0]}), question]):
            return field
    return None


def written_calls(template: ChatTemplate, *arguments: Any) -> str:
    """A reply with these calls, from behind any thinking to the end of the chat."""
    shape = call_shape(template)
    assert shape is not None
    text, thinking = _reply(template, shape.turn(arguments)), shape_of(template).thinking
    before, name, rest = text.partition(NAMES[0])
    return (before.rpartition(thinking[1])[2] if thinking else before) + name + rest


def _reply(template: ChatTemplate, turn: Message) -> str:
    prompt, text = (template.after_question(*turns, tools=TOOLS) for turns in ([], [turn]))
    text = text[len(shared_start(prompt, text)) :]
    # Behind instructions that only the prompt has, the turn's header may come again.
    header = (TAG.findall(prompt) or [NAMES[0]])[-1]
    before, name, rest = text.partition(NAMES[0])
    return before.removeprefix(header) + name + rest
