"""From prompts to a padded batch, leaving the caller's tokenizer as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from constrained_gen.chat import templates
from constrained_gen.grammar.structural.spec import Calling
from constrained_gen.vocabulary import is_mistral_common, text_tokenizer

Prompt = str | Sequence[Mapping[str, Any]]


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

    prompt: Prompt
    options: dict[str, Any]  # for `apply_chat_template`


def with_tools(prompt: Prompt, calling: Calling, tools: list[dict[str, Any]], taken: bool) -> Chat:
    """Tools that are not `taken` by the template are told of in the first message."""
    if taken:
        return Chat(prompt, {"tools": tools})
    words = templates.instructions(calling, tools)
    if isinstance(prompt, str):
        return Chat(f"{words}\n\n{prompt}", {})
    content = prompt[0].get("content") or ""
    if isinstance(content, str):
        content = f"{words}\n\n{content}"
    else:
        content = [{"type": "text", "text": f"{words}\n\n"}, *content]
    return Chat([{**prompt[0], "content": content}, *prompt[1:]], {})


def encode(chats: list[Chat], tokenizer: Any, pad: int, side: str) -> dict[str, torch.Tensor]:
    rows = [token_ids(chat.prompt, tokenizer, **chat.options) for chat in chats]
    longest = max(map(len, rows))
    input_ids = torch.full((len(rows), longest), pad)
    attention_mask = torch.zeros_like(input_ids)
    for index, row in enumerate(rows):
        if not row:
            raise ValueError(f"Prompt {index} is empty. Give the model some text to start from.")
        span = slice(longest - len(row), None) if side == "left" else slice(len(row))
        input_ids[index, span] = torch.tensor(row)
        attention_mask[index, span] = 1
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def token_ids(prompt: Prompt, tokenizer: Any, **options: Any) -> list[int]:
    inner, owner = text_tokenizer(tokenizer), templates.owner(tokenizer)
    if owner is None:
        if not isinstance(prompt, str):
            raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
        if options:
            raise ValueError("The tokenizer has no chat template. Leave chat_template_kwargs out.")
        return list(inner(prompt)["input_ids"])
    messages = [templates.turn(tokenizer, "user", prompt)] if isinstance(prompt, str) else prompt
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    if is_mistral_common(owner):  # its text does not encode back
        return list(owner.apply_chat_template(messages, return_dict=True, **options)["input_ids"])
    text = owner.apply_chat_template(list(messages), tokenize=False, **options)
    return list(inner(text, add_special_tokens=False)["input_ids"])
