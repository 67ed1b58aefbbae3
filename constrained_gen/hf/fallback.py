"""Rows that the runtime does not cover, through stock `generate`, in batches that fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from transformers import LogitsProcessorList

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint, TokenLogprobs
from constrained_gen.hf import whisper
from constrained_gen.hf.adapters import padding_shifts_prompts
from constrained_gen.hf.penalties import PenaltyProcessor
from constrained_gen.hf.processor import ConstraintProcessor, session_of
from constrained_gen.hf.session import GenerateSession
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.placement import input_device
from constrained_gen.vocabulary import head_width, text_tokenizer

# These see the batch, and may go by a row's place in it.
_BATCH_KEYWORDS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_ROW_KEYWORDS = ("task_ids", "adapter_names", "language")  # may hold an entry for each row
_ACTIVATIONS = 24  # per token, in hidden sizes, while a prompt is read


class Row(Protocol):
    ids: list[int]
    budget: int
    constraint: CompiledConstraint | None


class _Processors(LogitsProcessorList):
    def __deepcopy__(self, memo: Any) -> _Processors:
        """PEFT copies the keywords of `generate`, and we read the session from our processor."""
        return self


class StockBatch:
    """One call of `model.generate`. `inputs` are padded, and on any device.

    With `top_logprobs`, the count of best tokens to list, `run` fills `logprobs`.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        inputs: dict[str, Any],
        constraints: list[CompiledConstraint | None],
        budget: int,
        eos: tuple[int, ...],
        top_logprobs: int = 0,
    ):
        self.logprobs: list[list[TokenLogprobs]] = []  # by row, with its padding
        self._top_logprobs = top_logprobs
        self.processor = ConstraintProcessor(constraints, budget)
        self._settings, self._tokenizer = settings, text_tokenizer(tokenizer)
        self._inputs, self._budget, self._eos = inputs, budget, eos
        self._is_constrained = any(constraints)

    def run(self, processor: Any = None, **more: Any) -> list[list[int]]:
        """Each row's new tokens. `processor` takes the place of ours, which it must call."""
        settings, device = self._settings, input_device(self._settings.model)
        # Ours comes last, so that it wins over the caller's bans.
        processors = [*(settings.kwargs.get("logits_processor") or ()), processor or self.processor]
        if settings.penalties:
            processors.insert(0, PenaltyProcessor(settings.penalties))
        ours = {
            "max_new_tokens": self._budget,
            "eos_token_id": list(self._eos),
            "pad_token_id": settings.pad_token_id(self._tokenizer, self._eos[0]),
        }
        if self._top_logprobs:  # a processor would see them only after transformers' own
            ours |= {"return_dict_in_generate": True, "output_logits": True}
        if whisper.is_whisper(settings.model):
            config = settings.model.generation_config
            ours |= whisper.call_keywords(config, settings.given, self._eos, self._is_constrained)
            more["force_unique_generate_call"] = True  # which returns start tokens and EOS too
        output = settings.model.generate(
            **{name: _moved(value, device) for name, value in self._inputs.items()},
            **({"tokenizer": self._tokenizer} if settings.needs_tokenizer else {}),
            **settings.for_generate(_Processors(processors), **ours) | more,
        )
        sequences = output["sequences"] if self._top_logprobs else output
        new = sequences[:, self.session().prompt.shape[1] :]
        if self._top_logprobs:
            self.logprobs = _logprobs(output, new, self._top_logprobs)
        rows: list[list[int]] = new.tolist()
        return rows

    def session(self) -> GenerateSession:
        """On the thread that runs it."""
        if (session := session_of(self.processor)) is None:
            raise ConstraintError(
                "The model's generate never called its logits processors, so nothing was "
                "constrained. Use one of transformers' own decoding methods."
            )
        return session


def _logprobs(output: Any, new: torch.Tensor, count: int) -> list[list[TokenLogprobs]]:
    beams, steps = output.get("beam_indices"), []
    for at, logits in enumerate(output["logits"][: new.shape[1]]):
        if beams is not None:  # -1 behind the end of a beam
            logits = logits[beams[:, min(at, beams.shape[1] - 1)].long()]
        values = logits.log_softmax(-1, dtype=torch.float32)
        # A pad may lie past the head.
        tokens = new[:, at, None].to(values.device).clamp(max=values.shape[1] - 1)
        best = values.topk(min(count, values.shape[1]))
        steps.append((values.gather(1, tokens)[:, 0], best.indices, best.values))
    chosen, top_ids, top = (torch.stack(some, 1).tolist() for some in zip(*steps, strict=True))
    return [list(map(TokenLogprobs, *row)) for row in zip(chosen, top_ids, top, strict=True)]


def padded(rows: Sequence[list[int]], pad: int, side: str) -> dict[str, torch.Tensor]:
    longest = max(map(len, rows))
    input_ids = torch.full((len(rows), longest), pad)
    attention_mask = torch.zeros_like(input_ids)
    for index, row in enumerate(rows):
        span = slice(longest - len(row), None) if side == "left" else slice(len(row))
        input_ids[index, span] = torch.tensor(row)
        attention_mask[index, span] = 1
    return {"input_ids": input_ids, "attention_mask": attention_mask}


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
    memory: int,
    most_rows: int | None,
    keeps_logits: bool = False,
) -> list[list[int]]:
    """Rows by number, in order. A batch has one budget, and prompts of like length."""
    model, config = settings.model, settings.model.config.get_text_config()
    layers, hidden = getattr(config, "num_hidden_layers", 32), getattr(config, "hidden_size", 4096)
    token_bytes = (2 * layers + _ACTIVATIONS) * hidden * model.dtype.itemsize
    copies = max(settings.value("num_beams") or 1, settings.value("num_return_sequences") or 1)
    width, batches = head_width(model), list[list[int]]()
    source = getattr(config, "max_source_positions", 0) if settings.speech else 0
    same_length = padding_shifts_prompts(model)

    def shared(number: int) -> tuple[Any, ...]:
        row = rows[number]
        if settings.speech:  # Whisper has one prompt text and one list of suppressed tokens
            return row.budget, row.ids, row.constraint is None
        return row.budget, len(row.ids) if same_length else 0

    ordered = sorted(rows, key=lambda number: (shared(number), len(rows[number].ids)))
    for (budget, *_), alike in groupby(ordered, shared):
        batches.append([])
        for row in alike:
            length = source + len(rows[row].ids) + budget
            kept = keeps_logits * budget * 4 * width
            row_bytes = copies * (length * token_bytes + 16 * width + kept)
            count = len(batches[-1])
            if count and ((count + 1) * row_bytes > memory or count == most_rows):
                batches.append([])
            batches[-1].append(row)
    return sorted(map(sorted, batches))


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
