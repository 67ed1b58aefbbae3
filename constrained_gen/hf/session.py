"""Telling calls of `generate` apart. transformers announces neither a new one nor its prompt."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteria

from constrained_gen.hf.call_stack import is_same, running_generate, sampling_criteria
from constrained_gen.hf.refusals import refuse_running_drafts
from constrained_gen.hf.tracker import Tokens, Tracker

# On an ordinary step only this much of the prompt is compared, so long prompts cost nothing.
_WINDOW = 64


class GenerateSession:
    """One call of `generate`, whose prompt is the first `input_ids` seen."""

    def __init__(self, prompt: Tokens, tracker: Tracker, width: int, words: int):
        self.tracker = tracker
        self.width, self.words = width, words  # of its scores, and of its masks
        self.owner = running_generate()
        self.prompt = prompt
        self.generated = 0  # tokens that the rows had at the last step
        self._token_copy: AsyncTokenCopy | None = None
        self._last: torch.Tensor | None = None  # the last `input_ids`, if tokens are copied

    def start_token_copy(self, prompt: torch.Tensor) -> None:
        """Copy new tokens to the host ahead of the forward pass, where the loop allows it."""
        self._token_copy = AsyncTokenCopy.attach(prompt)
        self._last = prompt if self._token_copy else None

    def follow(self, input_ids: torch.Tensor) -> bool:
        """Move to `input_ids`, or return False if they cannot belong to this call."""
        owner = running_generate()
        same = is_same(owner, self.owner)
        if not same:  # its last tensor is the output, which may come back as a prompt
            self._token_copy = self._last = None
            refuse_running_drafts()
        if self._token_copy:
            before, self._last = self._last, input_ids
            if (new_tokens := self._token_copy.new_tokens(before, input_ids)) is not None:
                self.tracker.extend(new_tokens)
                self.generated += 1
                return True
        rows, start = self.prompt.shape
        generated = input_ids.shape[1] - start
        if input_ids.shape[0] != rows or generated < 0:
            return False
        extends = generated == self.generated + 1
        # A later call continues only an output that was cut off and is handed back as it is.
        if not (same or extends):
            return False
        first = max(0, start - _WINDOW) if same and extends and generated > 1 else 0
        tail = to_host(input_ids[:, first:])
        if not np.array_equal(tail[:, : start - first], self.prompt[:, first:]):
            return False
        if not self.tracker.follow(tail[:, start - first :]):
            return False
        self.generated, self.owner = generated, owner
        return same or not self.tracker.is_finished


class GenerateSessions:
    """The calls under way, by key.

    `generate` stays on one thread, so each thread has its own. A loop that is not `generate` may
    move between threads, and shares them.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._shared: dict[Hashable, GenerateSession] = {}

    def __reduce__(self) -> tuple[type[GenerateSessions], tuple[()]]:
        return GenerateSessions, ()

    def get(self, key: Hashable = None) -> GenerateSession | None:
        return vars(self._local).get(str(key)) or self._shared.get(key)

    def begin(self, session: GenerateSession, key: Hashable = None) -> GenerateSession:
        if session.owner is None:
            vars(self._local).pop(str(key), None)
            self._shared[key] = session
        else:
            vars(self._local)[str(key)] = session
        return session


class AsyncTokenCopy(StoppingCriteria):
    """Reads the new tokens from a GPU without waiting for the next forward pass. It stops nothing.

    `generate` launches that pass before it calls its processors, so reading there waits for all of
    it. Stopping criteria see the tokens first. A copy begun there is queued ahead of the pass, and
    the processor makes its masks while the GPU works. Each step must add one token to each row.
    """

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
        is_supported = type(prompt) is torch.Tensor and (prompt.is_cuda or prompt.is_cpu)
        criteria = sampling_criteria(prompt) if is_supported else None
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


def to_host(ids: torch.Tensor) -> Tokens:
    # Always a copy: beam search rewrites its buffers in place.
    host = ids.cpu().numpy()
    return np.array(host, dtype=np.int64, order="C")
