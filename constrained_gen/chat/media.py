"""Prompts with images, audio or video, which only the model's processor can encode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from constrained_gen.chat.prompts import Prompt
from constrained_gen.vocabulary import text_tokenizer

Chat = list[dict[str, Any]]


def is_in(prompts: list[Prompt]) -> bool:
    parts = (part for prompt in prompts for part in _parts(_as_chat(prompt)))
    return any(str(part.get("type")).startswith(("image", "audio", "video")) for part in parts)


def with_images(prompts: list[Prompt], images: Any) -> list[Chat]:
    """Copies of the prompts as chats. `images` has an image, a list or None for each."""
    chats = [_as_chat(prompt) for prompt in prompts]
    if images is None:
        return chats
    entries = _listed(images)
    if len(chats) == 1 and len(entries) != 1:
        entries = [entries]
    if len(entries) != len(chats):
        raise ValueError(
            f"images has {len(entries)} entries for {len(chats)} prompts. Give an image, a list "
            "of images or None for each prompt."
        )
    for index, (chat, entry) in enumerate(zip(chats, entries, strict=True)):
        given = _listed(entry)
        slots = [part for part in _parts(chat) if part == {"type": "image"}]
        if not slots:
            slots = [{"type": "image"} for _ in given]
            chat[-1]["content"][:0] = slots
        if len(slots) != len(given):
            raise ValueError(
                f"Prompt {index} has {len(slots)} places for images, but images gives {len(given)}."
            )
        for slot, image in zip(slots, given, strict=True):
            slot["image"] = image
    return chats


def encode(
    chats: list[Chat], processor: Any, pad: int, side: str, dtype: torch.dtype, **options: Any
) -> dict[str, Any]:
    if text_tokenizer(processor) is processor:
        raise TypeError(
            "A tokenizer cannot encode images, audio or video. Pass the model's processor, from "
            "AutoProcessor.from_pretrained(name), in its place."
        )
    inputs = dict(
        processor.apply_chat_template(
            chats,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            padding=len(chats) > 1,
            **{"add_generation_prompt": not options.get("continue_final_message"), **options},
        )
    )
    # The processor pads on its tokenizer's side, which is the caller's to set.
    real = inputs["attention_mask"].bool()
    order = (real if side == "left" else ~real).int().argsort(dim=1, stable=True)
    inputs["input_ids"] = inputs["input_ids"].masked_fill(~real, pad)
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_floating_point():
            inputs[name] = value.to(dtype)
        elif value.shape[:2] == real.shape and name.endswith(("_ids", "attention_mask")):
            inputs[name] = value[torch.arange(len(order))[:, None], order]
    return inputs


def _as_chat(prompt: Prompt) -> Chat:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{**message, "content": _content(message.get("content"))} for message in chat]


def _content(content: Any) -> list[dict[str, Any]]:
    return [
        dict(part) if isinstance(part, Mapping) else {"type": "text", "text": part}
        for part in _listed(content)
    ]


def _parts(chat: Chat) -> Iterator[dict[str, Any]]:
    return (part for message in chat for part in message["content"])


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
