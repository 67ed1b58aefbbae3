"""Reading the new tokens from a GPU without waiting for the next forward pass.

`generate` launches that pass before it calls its processors, so a plain read there waits for all
of it. Stopping criteria see the tokens first. A copy begun there is queued ahead of the pass, and
the processor makes its masks while the GPU works.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteria


class Herald(StoppingCriteria):
    """Stops nothing."""

    def __init__(self, announce: Callable[[torch.Tensor], None]):
        self._announce = announce

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self._announce(input_ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class EarlyCopy(NamedTuple):
    source: torch.Tensor
    first: int  # column
    host: torch.Tensor
    wait: Callable[[], None]

    def of(self, input_ids: torch.Tensor, first: int) -> torch.Tensor | None:
        """Beams and drafts show criteria other tensors than processors, and get no copy."""
        if input_ids is not self.source or first != self.first:
            return None
        self.wait()
        return self.host


def early_copy(input_ids: torch.Tensor, first: int) -> EarlyCopy | None:
    if not input_ids.is_cuda:
        return None
    tail = input_ids[:, first:].contiguous()
    host = torch.empty(tail.shape, dtype=tail.dtype, device="cpu", pin_memory=True)
    host.copy_(tail, non_blocking=True)
    event = torch.cuda.current_stream(input_ids.device).record_event()
    return EarlyCopy(input_ids, first, host, event.synchronize)
