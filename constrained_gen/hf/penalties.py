"""OpenAI's bias and penalties in stock `generate`."""

from __future__ import annotations

import torch
from transformers import LogitsProcessor

from constrained_gen.masks.penalties import Penalties


class PenaltyProcessor(LogitsProcessor):
    """Serves one call. What it is shown first is the prompt, whose tokens do not count."""

    def __init__(self, penalties: Penalties):
        self._penalties = penalties
        self._prompt_length: int | None = None
        self._bias = torch.from_numpy(penalties.ids), torch.from_numpy(penalties.biases)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        ids, biases = self._bias = self._bias[0].to(scores.device), self._bias[1].to(scores.device)
        scores = scores.to(torch.float32, copy=True)
        scores[:, ids] += biases
        if self._penalties.counts_tokens:
            # A pad may lie past the head, and then its row has ended.
            new = input_ids[:, self._prompt_length :].clamp(max=scores.shape[1] - 1)
            new = new.to(scores.device)
            counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
            scores -= self._penalties.for_counts(counts)
        return scores
