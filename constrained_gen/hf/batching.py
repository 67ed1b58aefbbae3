"""Batches for stock `generate` in which each row gives what it would give alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.adapters import padding_shifts_prompts
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.placement import input_device
from constrained_gen.vocabulary import head_width

# Callbacks that see the whole batch, and may tell rows apart by their index.
_BATCH_KEYWORDS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_ROW_KEYWORDS = ("task_ids", "adapter_names", "language")  # may hold an entry for each row
_ACTIVATIONS = 24  # the memory that prefill takes per token, in multiples of the hidden size

# Settings whose processors in transformers count padding as text, and the values that disable them.
_READ_PADDING = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}


class Row(Protocol):
    """What a batch needs to know of a request."""

    ids: list[int]
    budget: int
    ends_repetition: bool
    constraint: CompiledConstraint | None


class BatchPlan(NamedTuple):
    numbers: list[int]  # of its rows
    steps: int  # the most new tokens; no more than any row's budget


def must_stay_together(settings: Settings) -> bool:
    """Whether a keyword refers to rows by index, so that all of them must form one batch."""
    given = settings.kwargs
    by_row = any(isinstance(value, torch.Tensor) and value.ndim > 1 for value in given.values())
    by_row |= any(
        isinstance(given.get(name), list | tuple | torch.Tensor) for name in _ROW_KEYWORDS
    )
    return by_row or any(given.get(name) for name in _BATCH_KEYWORDS)


def plan_batches(
    settings: Settings,
    rows: Mapping[int, Row],
    expected: int | None,
    memory: int,
    most_rows: int | None,
    keeps_logits: bool,
) -> list[BatchPlan]:
    """Batches of prompts of similar length that fit `memory` with `expected` new tokens each.

    The caller must plan again for a row that needs more steps than its batch has. With `expected`
    None, every row gets its whole budget.
    """
    model, config = settings.model, settings.model.config.get_text_config()
    layers, hidden = getattr(config, "num_hidden_layers", 32), getattr(config, "hidden_size", 4096)
    token_bytes = (2 * layers + _ACTIVATIONS) * hidden * model.dtype.itemsize
    beams, width = settings.beams, head_width(model)
    step_bytes = token_bytes + keeps_logits * 4 * width
    copies = max(beams, settings.copies)
    source = getattr(config, "max_source_positions", 0) if settings.speech else 0
    same_length, switch = _padding_matters(settings), settings.rope_switch
    preallocates = beams > 1 or "static" in str(settings.value("cache_implementation"))

    def shared(number: int) -> tuple[Any, ...]:
        """The steps, and what else the rows of one batch must have in common."""
        row = rows[number]
        steps = min(row.budget, expected or row.budget)
        if settings.speech:  # Whisper has one prompt text and one list of suppressed tokens
            return steps, row.ids, row.constraint is None
        # Past `switch` tokens, the longest row of a batch sets RoPE's frequencies for all rows.
        crosses = switch is not None and len(row.ids) + steps - 1 > switch
        return steps, len(row.ids) if same_length or crosses else 0

    def fitting_steps(count: int, longest: int) -> int:
        row_bytes = memory // (count * copies) - (source + longest) * token_bytes - 16 * width
        return int(row_bytes // step_bytes)

    def planned(numbers: list[int], steps: int) -> BatchPlan:
        lengths = [len(rows[number].ids) for number in numbers]
        most = [rows[number].budget for number in numbers]
        if len(numbers) > 1:
            most.append(fitting_steps(len(numbers), max(lengths)))
        if switch is not None and len(set(lengths)) > 1:
            most.append(switch - max(lengths) + 1)
        return BatchPlan(sorted(numbers), steps if preallocates else max(steps, min(most)))

    plans: list[BatchPlan] = []
    ordered = sorted(rows, key=lambda number: (shared(number), len(rows[number].ids)))
    for (steps, *_), alike in groupby(ordered, shared):
        batches: list[list[int]] = [[]]
        for row in alike:
            count = len(batches[-1])
            if count and (
                count == most_rows or fitting_steps(count + 1, len(rows[row].ids)) < steps
            ):
                batches.append([])
            batches[-1].append(row)
        plans += (planned(numbers, steps) for numbers in batches)
    return sorted(plans)


def padded(rows: Sequence[list[int]], pad: int, side: str) -> dict[str, Tensor]:
    longest = max(map(len, rows))
    input_ids = torch.full((len(rows), longest), pad)
    attention_mask = torch.zeros_like(input_ids)
    for index, row in enumerate(rows):
        span = slice(longest - len(row), None) if side == "left" else slice(len(row))
        input_ids[index, span] = torch.tensor(row)
        attention_mask[index, span] = 1
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def _padding_matters(settings: Settings) -> bool:
    """Whether only prompts of one length can share a batch."""
    value = settings.value
    return bool(
        padding_shifts_prompts(settings.model)
        or value("encoder_no_repeat_ngram_size")
        or value("encoder_repetition_penalty") not in (None, 1)
        or value("exponential_decay_length_penalty")  # runs after the penalties that we replace
    )


class UnpaddedProcessors:
    """Runs the processors that would count padding as text on each row without its padding.

    `paddings` has each prompt's number of pad tokens. Pass `keywords` to `generate`, so that it
    does not run these processors too.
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
