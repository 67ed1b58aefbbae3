"""Prompts with images, audio or video, which only the model's processor can encode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import torch

from constrained_gen.chat import tokenization
from constrained_gen.chat.messages import MEDIA, check_nothing_is_lost, standardized
from constrained_gen.chat.prompts import Chat, Prompt, answer_start, template_for, template_inputs
from constrained_gen.chat.templates import ChatTemplate, Message, in_parts
from constrained_gen.vocabulary import Vocabulary, text_tokenizer


def is_in(prompts: list[Prompt]) -> bool:
    contents = (one.get("content") for chat in prompts if not isinstance(chat, str) for one in chat)
    parts = (part for content in contents for part in _listed(content) if isinstance(part, Mapping))
    return any(str(part.get("type")).startswith(MEDIA) for part in parts)


def with_media(prompts: list[Any], items: Any, kind: str) -> list[list[Message]]:
    """Copies of the prompts as chats. `items` has one of that `kind`, a list or None for each."""
    keyword = "images" if kind == "image" else kind
    chats = [list(map(in_parts, standardized(prompt))) for prompt in prompts]
    if items is None:
        return chats
    entries = _listed(items)
    if len(chats) == 1 and len(entries) != 1:
        entries = [entries]
    if len(entries) != len(chats):
        raise ValueError(
            f"{keyword} has {len(entries)} entries for {len(chats)} prompts. Give one item, a list "
            "of them or None for each prompt."
        )
    for index, (chat, entry) in enumerate(zip(chats, entries, strict=True)):
        given = _listed(entry)
        slots = [part for one in chat for part in one["content"] if part == {"type": kind}]
        if not slots:
            slots = [{"type": kind} for _ in given]
            chat[-1]["content"][:0] = slots
        if len(slots) != len(given):
            raise ValueError(
                f"Prompt {index} has {len(slots)} places for {keyword}, but {keyword} gives "
                f"{len(given)}."
            )
        for slot, item in zip(slots, given, strict=True):
            slot[kind] = item
    return chats


def encode(
    chats: list[Chat],
    processor: Any,
    pad: int,
    side: str,
    dtype: torch.dtype,
    answer_start: Callable[[Chat, ChatTemplate, str], tuple[int, str]] = answer_start,
) -> dict[str, Any]:
    """The model's inputs for chats whose prompts come from `with_media`."""
    if text_tokenizer(processor) is processor:
        raise TypeError(
            "A tokenizer cannot encode images, audio or video. Pass the model's processor, from "
            "AutoProcessor.from_pretrained(name), in its place."
        )
    template = template_for(chats[0], processor)
    messages, options = zip(*(template_inputs(one, template, True) for one in chats), strict=True)
    if any(one != options[0] for one in options):
        raise ValueError("Prompts with images share one list of tools. Make a call for each.")
    ours = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    ours |= {"padding": True} if len(chats) > 1 else {}
    inputs = dict(processor.apply_chat_template(list(messages), **ours, **options[0]))
    # The processor pads on its tokenizer's side, which is the caller's to set.
    shape, rows = inputs["input_ids"].shape, []
    for index, mask in enumerate(inputs["attention_mask"].bool()):
        ids, text = inputs["input_ids"][index], template.render(messages[index], **options[0])
        check_nothing_is_lost(messages[index], text)
        pairs = list(zip(ids[mask].tolist(), mask.nonzero()[:, 0].tolist(), strict=True))
        cut, added = answer_start(chats[index], template, text)
        # A last space belongs to the answer's first token.
        if added := added.removeprefix(text[len(text) - cut :]).removesuffix(" "):
            more = tokenization.encode(template, [added])[0]
            pairs += [(token, pairs[-1][1]) for token in more]
        rows.append(torch.tensor(_with_text_restored(pairs, template)))
    table = _padded(rows, side)
    ids, columns, real = table[..., 0], table[..., 1], table[..., 0] >= 0
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_floating_point():
            inputs[name] = value.to(dtype)
        elif value.shape[:2] == shape and name.endswith(("_ids", "attention_mask")):
            inputs[name] = value[torch.arange(len(rows))[:, None], columns]
            inputs[name][~real] = 0
    return inputs | {"input_ids": ids.masked_fill(~real, pad)}


def _with_text_restored(
    tokens: list[tuple[int, int]], template: ChatTemplate
) -> list[tuple[int, int]]:
    """A processor tokenizes escapes as they stand. Each id comes with its index in that row."""
    escaper, restored = tokenization.escaper_of(template), []
    controls, vocabulary = set(escaper.controls.values()), Vocabulary.of(template.tokenizer)
    for is_control, group in groupby(tokens, key=lambda pair: pair[0] in controls):
        run = list(group)
        known = (token for token, _ in run if not is_control and token < len(vocabulary))
        text = b"".join(vocabulary.tokens[token] for token in known).decode(errors="replace")
        if escaper.is_in(text):
            ids = tokenization.literal_ids(template, escaper.restore(text))
            run = [(token, run[0][1]) for token in ids]
        restored += run
    return restored


def _padded(rows: list[torch.Tensor], side: str) -> torch.Tensor:
    table = torch.full((len(rows), max(map(len, rows)), 2), -1)
    for target, row in zip(table, rows, strict=True):
        start = len(target) - len(row) if side == "left" else 0
        target[start : start + len(row)] = row
    return table


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
