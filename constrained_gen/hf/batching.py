"""Which rows share a call of stock `generate`, and for how many tokens."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.padding import padding_matters
from constrained_gen.hf.settings import Settings
from constrained_gen.vocabulary import head_width

# These see the batch, and may go by a row's place in it.
_BATCH_KEYWORDS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_ROW_KEYWORDS = ("task_ids", "adapter_names", "language")  # may hold an entry for each row
_ACTIVATIONS = 24  # per token, in hidden sizes, while a prompt is read


class Row(Protocol):
    ids: list[int]
    budget: int
    ends_repetition: bool
    constraint: CompiledConstraint | None


class BatchPlan(NamedTuple):
    numbers: list[int]  # of its rows
    steps: int  # the most new tokens; no more than any row's budget


def must_stay_together(settings: Settings) -> bool:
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
    """Prompts of like length go together, with memory for `expected` new tokens each.

    A row that its batch has too few steps for must be planned again. With `expected` None, every
    row gets its whole budget.
    """
    model, config = settings.model, settings.model.config.get_text_config()
    layers, hidden = getattr(config, "num_hidden_layers", 32), getattr(config, "hidden_size", 4096)
    token_bytes = (2 * layers + _ACTIVATIONS) * hidden * model.dtype.itemsize
    beams, width = settings.value("num_beams") or 1, head_width(model)
    step_bytes = token_bytes + keeps_logits * 4 * width
    copies = max(beams, settings.value("num_return_sequences") or 1)
    source = getattr(config, "max_source_positions", 0) if settings.speech else 0
    same_length, switch = padding_matters(settings), settings.rope_switch
    preallocates = beams > 1 or "static" in str(settings.value("cache_implementation"))

    def shared(number: int) -> tuple[Any, ...]:
        row = rows[number]
        steps = min(row.budget, expected or row.budget)
        if settings.speech:  # Whisper has one prompt text and one list of suppressed tokens
            return steps, row.ids, row.constraint is None
        # Past its switch, RoPE goes by the longest row of the batch.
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
