"""OpenAI's bias and penalties in stock `generate`."""

from __future__ import annotations

import torch
from transformers import LogitsProcessor

from constrained_gen.hf.logits_bias import LogitsBias
from constrained_gen.masks.penalties import Penalties


class PenaltyProcessor(LogitsProcessor):
    """Applies `Penalties` in one call of `generate`. The prompt's tokens are not penalised."""

    def __init__(self, penalties: Penalties):
        self._penalties = penalties
        self._prompt_length: int | None = None
        self._bias = LogitsBias(dict(zip(penalties.ids.tolist(), penalties.biases, strict=True)))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        scores = self._bias(input_ids, scores.float())  # a copy
        if self._penalties.counts_tokens:
            # The pad id may have no logit. It only occurs in rows that have ended.
            new = input_ids[:, self._prompt_length :].clamp(max=scores.shape[1] - 1)
            new = new.to(scores.device)
            counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
            scores -= self._penalties.for_counts(counts)
        return scores
