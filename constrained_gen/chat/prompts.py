"""From prompts to token ids, leaving the caller's tokenizer as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from constrained_gen.chat import templates
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.grammar.structural.spec import Calling
from constrained_gen.vocabulary import is_mistral_common, text_tokenizer

Prompt = str | Sequence[Mapping[str, Any]]

_OURS_TO_SET = ("tokenize", "return_dict", "return_tensors", "padding")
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


def chats_for(
    prompts: list[Prompt],
    constraints: list[CompiledConstraint | None],
    tokenizer: Any,
    options: Any,
) -> list[Chat]:
    """The prompts with their tools. `options` is the caller's `chat_template_kwargs`."""
    if not isinstance(options, Mapping):
        raise TypeError(f"chat_template_kwargs must be a dict, got {options!r:.60}.")
    if taken := [name for name in _OURS_TO_SET if name in options]:
        raise TypeError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.")
    listed = any(one and one.calling for one in constraints) and templates.lists_tools(tokenizer)
    chats = []
    for prompt, constraint in zip(prompts, constraints, strict=True):
        chat = Chat(prompt, {})
        if constraint and constraint.calling:
            chat = with_tools(prompt, constraint.calling, constraint.tools or [], listed)
        chats.append(Chat(chat.prompt, {**chat.options, **options}))
    return chats


def token_ids(chats: list[Chat], tokenizer: Any) -> list[list[int]]:
    inner, owner = text_tokenizer(tokenizer), templates.owner(tokenizer)
    rendered = [_render(chat, tokenizer, owner) for chat in chats]
    if is_mistral_common(owner):
        return rendered
    rows: list[list[int]] = []
    for start in range(0, len(rendered), _BATCH):
        texts = rendered[start : start + _BATCH]
        found = inner(texts, add_special_tokens=owner is None, return_attention_mask=False)
        rows += found["input_ids"]
    return rows


def _render(chat: Chat, tokenizer: Any, owner: Any) -> Any:
    """Its text; or with mistral-common, whose text does not encode back, its ids."""
    prompt, options = chat
    if owner is None:
        if not isinstance(prompt, str):
            raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
        if options:
            raise ValueError("The tokenizer has no chat template. Leave chat_template_kwargs out.")
        return prompt
    messages = [templates.turn(tokenizer, "user", prompt)] if isinstance(prompt, str) else prompt
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    if is_mistral_common(owner):
        return list(owner.apply_chat_template(messages, return_dict=True, **options)["input_ids"])
    return owner.apply_chat_template(list(messages), tokenize=False, **options)
