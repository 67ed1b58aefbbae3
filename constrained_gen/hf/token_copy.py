"""Reading the new tokens from a GPU without waiting for the next forward pass.

`generate` launches that pass before it calls its processors, so a plain read there waits for all
of it. Stopping criteria see the tokens first. A copy begun there is queued ahead of the pass, and
the processor makes its masks while the GPU works.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import StoppingCriteria

from constrained_gen.hf.call_stack import sampling_criteria


class AsyncTokenCopy(StoppingCriteria):
    """Stops nothing. It serves a loop that adds one token to each row at each step."""

    def __init__(self, prompt: torch.Tensor):
        rows, on_gpu = len(prompt), prompt.is_cuda
        self._before: torch.Tensor | None = None
        self._now = prompt
        self._host = torch.empty(rows, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._never = torch.zeros(rows, dtype=torch.bool, device=prompt.device)
        self._copied: Any = torch.cuda.Event() if on_gpu else None
        self._stream = torch.cuda.current_stream(prompt.device) if on_gpu else None

    @staticmethod
    def attach(prompt: torch.Tensor) -> AsyncTokenCopy | None:
        """A new one, among the criteria of the call of `generate` that begins with `prompt`."""
        is_plain = type(prompt) is torch.Tensor and (prompt.is_cuda or prompt.is_cpu)
        criteria = sampling_criteria(prompt) if is_plain else None
        if criteria is None:
            return None
        criteria.append(token_copy := AsyncTokenCopy(prompt))
        return token_copy

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self._before, self._now = self._now, input_ids
        self._host.copy_(input_ids.select(1, -1), non_blocking=True)
        if self._copied:
            self._copied.record(self._stream)
        return self._never

    def new_tokens(self, before: torch.Tensor | None, now: torch.Tensor) -> list[int] | None:
        """Each row's new token, if these very tensors are the loop's last two, and unedited."""
        if now is not self._now or before is None or before is not self._before:
            return None
        if any(not one.is_inference() and one._version for one in (before, now)):
            return None
        if self._copied:
            self._copied.synchronize()
        return self._host.tolist()
