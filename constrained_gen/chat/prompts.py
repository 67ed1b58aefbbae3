"""From prompts to token ids, leaving the caller's tokenizer as it is."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from constrained_gen.chat import tokenization
from constrained_gen.chat.messages import (
    adapted,
    check_nothing_is_lost,
    instructions,
    joined,
    standardized,
    text_of,
)
from constrained_gen.chat.reply_shape import shape_of, thinking_switches
from constrained_gen.chat.templates import ChatTemplate, Message, message
from constrained_gen.chat.tool_formats import tools_field
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.structural.compiled import after_prefill
from constrained_gen.vocabulary import Vocabulary

Prompt = str | Sequence[Mapping[str, Any]]

_DATA_OPTIONS = ("tools", "xml_tools", "python_tools", "documents")  # these hold others' text
_BATCH = 1024  # texts that the tokenizer's threads share


def split(prompts: Prompt | Sequence[Prompt]) -> tuple[list[Prompt], bool]:
    """The prompts as a list, and whether the caller gave a single one."""
    if _is_prompt(prompts):
        return [prompts], True  # type: ignore[list-item]
    if isinstance(prompts, Mapping | bytes) or not hasattr(prompts, "__iter__"):
        listed: list[Any] = [prompts]
    else:
        listed = list(prompts)
    for index, prompt in enumerate(listed):
        if not _is_prompt(prompt):
            raise TypeError(
                f"Prompt {index} is {type(prompt).__name__}. A prompt is text, or a list of chat "
                "messages such as {'role': 'user', 'content': '...'}."
            )
    return listed, False


def _is_prompt(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(isinstance(message, Mapping) for message in value)
    )


class Chat(NamedTuple):
    """How one prompt goes through the chat template."""

    prompt: Prompt  # as the caller gave it
    options: dict[str, Any]  # for `apply_chat_template`
    constraint: CompiledConstraint | None = None  # whose tools the model is told of
    split_special_tokens: bool = True  # whether others' text stays text


def token_ids(chats: list[Chat], tokenizer: Any) -> list[list[int]]:
    """The chats are those of one call, so they share their template."""
    template = template_for(chats[0], tokenizer)
    if template.is_code:  # its text does not encode back
        encode = partial(template.owner.apply_chat_template, return_dict=True)
        given = (template_inputs(chat, template) for chat in chats)
        return [list(encode(messages, **options)["input_ids"]) for messages, options in given]
    rows: list[list[int]] = []
    for start in range(0, len(chats), _BATCH):
        texts = [render(chat, template) for chat in chats[start : start + _BATCH]]
        rows += tokenization.encode(template, texts)
    return rows


def template_for(chat: Chat, tokenizer: Any) -> ChatTemplate:
    return ChatTemplate(tokenizer, chat.options.get("chat_template"))


def render(chat: Chat, template: ChatTemplate) -> str:
    """The text for `tokenization.encode`."""
    if template.owner is not None:
        messages, options = template_inputs(chat, template)
        text = template.render(messages, **options)
        check_nothing_is_lost(messages, text)
        cut, added = answer_start(chat, template, text)
        return text[: len(text) - cut] + added
    if not isinstance(chat.prompt, str):
        raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
    if chat.options:
        raise ValueError("The tokenizer has no chat template. Leave chat_template_kwargs out.")
    if chat.constraint and (calling := chat.constraint.calling):
        return f"{instructions(calling, chat.constraint.tools or [])}\n\n{chat.prompt}"
    return chat.prompt


def is_new_turn(chat: Chat) -> bool:
    continues = chat.options.get("continue_final_message")
    return bool(chat.options.get("add_generation_prompt", not continues))


def answer_start(chat: Chat, template: ChatTemplate, text: str) -> tuple[int, str]:
    """What puts a constrained answer in its place: characters to take off, and text to add.

    That is after a block of thinking that the template opens, and in the channel for answers.
    """
    constraint = chat.constraint
    if constraint is None or constraint.thinking or not is_new_turn(chat):
        return 0, ""
    shape = shape_of(template)
    cut, closing = shape.closing(text)
    return cut, closing + ("" if constraint.is_structural else shape.lead)


def template_inputs(
    chat: Chat, template: ChatTemplate, in_parts: bool = False
) -> tuple[list[Message], dict[str, Any]]:
    """The messages and keywords for `apply_chat_template`. A processor needs them `in_parts`."""
    prompt, options, constraint = chat[:3]
    messages = standardized(prompt)
    options = {"add_generation_prompt": is_new_turn(chat), **options}
    if constraint and constraint.asks_to_think:
        options = {**thinking_switches(template), **options}
    calling, tools = (constraint.calling, constraint.tools) if constraint else (None, None)
    if chat.split_special_tokens and not template.is_code:
        escaper = tokenization.escaper_of(template)
        messages = escaper.messages(messages, bool(options.get("continue_final_message")))
        options |= {name: escaper.data(options[name]) for name in _DATA_OPTIONS if name in options}
        tools = escaper.data(tools)
    messages = adapted(messages, template, calling.format if calling else None)
    if calling and tools:
        first, field = messages[0], tools_field(template)
        if field == "option":
            options = {"tools": tools, **options}
        elif field:
            system = messages.pop(0) if first["role"] == "system" else message("system", "")
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages.insert(0, {field: listed, **system})
        else:
            content = joined(instructions(calling, tools), first["content"])
            messages[0] = first | {"content": content}
    return template.with_parts(messages, in_parts), options


def continued(chat: Chat, ids: list[int], vocabulary: Vocabulary) -> CompiledConstraint | None:
    """The constraint for what follows `ids`, which may end in the beginning of the reply."""
    constraint, field = chat.constraint, chat.options.get("continue_final_message")
    if constraint is None or field not in (True, "content") or isinstance(chat.prompt, str):
        return constraint
    last = standardized(chat.prompt[-1:])[0]
    if last["role"] != "assistant":
        return constraint
    text = text_of(last)
    ending = b"".join(vocabulary.tokens[token] for token in ids[-1:] if token < len(vocabulary))
    # Templates may trim the message.
    return after_prefill(constraint, text if ending[-1:].isspace() else text.rstrip())
