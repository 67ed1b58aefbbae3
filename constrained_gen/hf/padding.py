"""Batches for stock `generate` in which a row gives what it would give alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from constrained_gen.hf.adapters import padding_shifts_prompts
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.placement import input_device

# With their neutral values. transformers' processors for these read the padding as text.
_READ_PADDING = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}


def padded(rows: Sequence[list[int]], pad: int, side: str) -> dict[str, Tensor]:
    longest = max(map(len, rows))
    input_ids = torch.full((len(rows), longest), pad)
    attention_mask = torch.zeros_like(input_ids)
    for index, row in enumerate(rows):
        span = slice(longest - len(row), None) if side == "left" else slice(len(row))
        input_ids[index, span] = torch.tensor(row)
        attention_mask[index, span] = 1
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def padding_matters(settings: Settings) -> bool:
    """Whether only prompts of one length can share a batch."""
    value = settings.value
    return bool(
        padding_shifts_prompts(settings.model)
        or value("encoder_no_repeat_ngram_size")
        or value("encoder_repetition_penalty") not in (None, 1)
        or value("exponential_decay_length_penalty")  # it must follow the repetition penalty
    )


class UnpaddedProcessors:
    """Takes the place of those of transformers' processors that read the padding.

    `paddings` has each prompt's count of it. `keywords` switch transformers' own off.
    """

    def __init__(self, settings: Settings, paddings: list[int], eos: tuple[int, ...]):
        value, self._paddings = settings.value, paddings
        self.keywords = {
            name: neutral
            for name, neutral in _READ_PADDING.items()
            if any(paddings) and value(name) not in (None, neutral)
        }
        if value("min_new_tokens") is not None:  # which overrides it
            self.keywords.pop("min_length", None)
        kinds: dict[str, Any] = {
            "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
            "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
            "min_length": partial(
                transformers.MinLengthLogitsProcessor,
                eos_token_id=list(eos),
                device=str(input_device(settings.model)),
            ),
        }
        self._processors = [kinds[name](value(name)) for name in self.keywords]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        copies = len(scores) // len(self._paddings)  # beams and samples repeat a prompt in place
        parts = []
        for padding, ids, part in zip(
            self._paddings, input_ids.split(copies), scores.split(copies), strict=True
        ):
            for processor in self._processors:
                part = processor(ids[:, padding:], part)
            parts.append(part)
        return torch.cat(parts)
