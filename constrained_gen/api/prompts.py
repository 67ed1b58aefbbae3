"""From prompts to a padded batch, leaving the caller's tokenizer as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from constrained_gen.vocabulary import text_tokenizer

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


def encode(prompts: list[Prompt], tokenizer: Any, pad: int, side: str) -> dict[str, torch.Tensor]:
    rows = [_token_ids(prompt, tokenizer) for prompt in prompts]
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


def _token_ids(prompt: Prompt, tokenizer: Any) -> list[int]:
    inner = text_tokenizer(tokenizer)
    owner = next((one for one in (tokenizer, inner) if getattr(one, "chat_template", None)), None)
    if owner is None:
        if not isinstance(prompt, str):
            raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
        return list(inner(prompt)["input_ids"])
    if isinstance(prompt, str):
        content = prompt if owner is inner else [{"type": "text", "text": prompt}]
        prompt = [{"role": "user", "content": content}]
    text = owner.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True)
    return list(inner(text, add_special_tokens=False)["input_ids"])
