"""Constraints as a transformers logits processor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from transformers import LogitsProcessor

from constrained_gen.errors import ConstraintError
from constrained_gen.integrations.call import Call
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import words
from constrained_gen.tracking.rules import Rules

RulesForWidth = Callable[[int], Rules]


class ConstraintProcessor(LogitsProcessor):
    """Masks scores by one constraint per prompt. It serves one call of `generate` at a time."""

    supports_continuous_batching = False

    def __init__(self, constraints: Sequence[RulesForWidth | None]):
        self._constraints = list(constraints)
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._call: Call | None = None
        self._width = 0
        self._words = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if input_ids.ndim != 2 or scores.ndim != 2 or len(input_ids) != len(scores):
            raise ValueError(
                "Expected input_ids of shape (rows, length) and scores of shape (rows, width), "
                f"got {tuple(input_ids.shape)} and {tuple(scores.shape)}."
            )
        rows, width = scores.shape
        if self._call is None or width != self._width or not self._call.follow(input_ids):
            self._call = self._begin(input_ids, width)
        mask = host_mask(rows, self._words, scores.device)
        self._call.tracker.fill(mask.numpy())
        return apply_mask(scores, mask)

    def _begin(self, prompt: torch.Tensor, width: int) -> Call:
        # Beams and return sequences repeat each prompt in place.
        repeats, extra = divmod(len(prompt), len(self._constraints))
        if extra or not repeats:
            raise ConstraintError(
                f"There are {len(self._constraints)} constraints for {len(prompt)} rows. "
                "Give one per prompt, with None for a free one."
            )
        rules = [bind(width) if bind else None for bind in self._constraints]
        sizes = {entry.ids.words for entry in rules if entry}
        if len({entry.ids.vocabulary.words for entry in rules if entry}) > 1:
            raise ConstraintError("Build the constraints of one batch from the same tokenizer.")
        self._width, self._words = width, max(sizes, default=words(width))
        return Call(prompt, [entry for entry in rules for _ in range(repeats)])
