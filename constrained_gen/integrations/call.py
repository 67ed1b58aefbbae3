"""Telling calls of `generate` apart. transformers announces neither a new one nor its prompt."""

from __future__ import annotations

import numpy as np
import torch

from constrained_gen.tracking.tracker import Tracker

# On an ordinary step only this much of the prompt is compared, so long prompts cost nothing.
_WINDOW = 64


class Call:
    """One call of `generate`, whose prompt is the first `input_ids` seen."""

    def __init__(self, prompt: torch.Tensor, tracker: Tracker):
        self.tracker = tracker
        self._prompt = _to_host(prompt)
        self._generated = 0

    def follow(self, input_ids: torch.Tensor) -> bool:
        """Move to `input_ids`, or return False if they cannot belong to this call."""
        rows, start = self._prompt.shape
        generated = input_ids.shape[1] - start
        if input_ids.shape[0] != rows or generated < 0:
            return False
        ordinary = generated == self._generated + 1 and generated > 1
        first = max(0, start - _WINDOW) if ordinary else 0
        tail = _to_host(input_ids[:, first:])
        if not np.array_equal(tail[:, : start - first], self._prompt[:, first:]):
            return False
        self._generated = generated
        return self.tracker.follow(tail[:, start - first :])


def _to_host(ids: torch.Tensor) -> np.ndarray:
    # Always a copy: beam search rewrites its buffers in place.
    host = ids.cpu().numpy()
    return np.array(host, dtype=np.int64, order="C")
