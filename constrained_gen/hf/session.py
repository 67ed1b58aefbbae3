"""Telling calls of `generate` apart. transformers announces neither a new one nor its prompt."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import StoppingCriteria

from constrained_gen.grammar import GrammarState, RowRanking, fill_bitmasks
from constrained_gen.hf.call_stack import is_same, running_generate, sampling_criteria
from constrained_gen.hf.refusals import refuse_running_drafts

Tokens = NDArray[np.int64]
# On an ordinary step only this much of the prompt is compared, so long prompts cost nothing.
_WINDOW = 64


class Tracker:
    """Keeps each row's grammar state in step with its tokens, through one call of `generate`.

    A row whose state is None is unconstrained. Messages number the rows from `first_row`.
    """

    def __init__(self, states: Sequence[GrammarState | None], first_row: int = 0):
        self.states = list(states)
        self._origins = [state and state.origin for state in states]
        self._numbers = range(first_row, first_row + len(states))
        self._tokens: Tokens = np.zeros((len(states), 0), np.int64)
        self._columns: list[list[int]] = []  # not yet in `_tokens`
        # A hash of each row's tokens, and all earlier hashes: a row may only go back to those.
        self._keys = [0] * len(states)
        self._seen = {0}

    @property
    def is_finished(self) -> bool:
        """Whether there are constrained rows, and all of them are past their text."""
        return any(self.states) and all(state.is_finished for state in self.states if state)

    def follow(self, tokens: Tokens) -> bool:
        """Move to these generated tokens, or return False if this call cannot have made them.

        A call extends a history by one token at a time, though it may reorder and rewind rows.
        """
        if self._columns:
            for column in self._columns:
                self._record_keys(column)
            self._tokens = np.hstack([self._tokens, np.array(self._columns, np.int64).T])
            self._columns = []
        before = self._tokens
        if tokens.shape[1] == before.shape[1] + 1 and np.array_equal(tokens[:, :-1], before):
            self._extend(tokens[:, -1].tolist())
        elif not self._rearrange(tokens):
            return False
        self._tokens = tokens
        return True

    def extend(self, last: list[int]) -> None:
        """The fast way to add a token to each row. Hashing waits until `follow` needs it."""
        self._append(last)
        self._columns.append(last)

    def _extend(self, last: list[int]) -> None:
        self._append(last)
        self._record_keys(last)

    def _append(self, last: list[int]) -> None:
        for state, token in zip(self.states, last, strict=True):
            if state:
                state.append(token)

    def _record_keys(self, last: list[int]) -> None:
        self._keys = [hash(pair) for pair in zip(self._keys, last, strict=True)]
        self._seen.update(self._keys)

    def _rearrange(self, tokens: Tokens) -> bool:
        prefixes = tokens[:, :-1]
        rows = {
            (origin, row.tobytes()): index
            for index, (origin, row) in enumerate(zip(self._origins, self._tokens, strict=True))
        }
        # Beams take over another row whole; drafts rewind their own.
        parents = [
            rows.get((origin, prefix.tobytes()))
            for origin, prefix in zip(self._origins, prefixes, strict=True)
        ]
        keys = [
            history_key(prefix.tolist()) if parent is None else self._keys[parent]
            for parent, prefix in zip(parents, prefixes, strict=True)
        ]
        if not self._seen.issuperset(keys):
            return False

        sources = [index if parent is None else parent for index, parent in enumerate(parents)]
        last_user = {source: index for index, source in enumerate(sources)}
        states = []
        for index, source in enumerate(sources):
            state = self.states[source]
            if state and last_user[source] != index:
                state = state.fork()
            if state and parents[index] is None:
                _seek(state, self._tokens[source], prefixes[index])
            states.append(state)
        self.states, self._keys = states, keys
        if tokens.shape[1]:
            self._extend(tokens[:, -1].tolist())
        return True

    def fill_bitmasks(self, bitmasks: NDArray[np.int32], ranking: RowRanking | None = None) -> None:
        """Write each row's allowed ids. Budgets need `ranking`."""
        fill_bitmasks(self.states, bitmasks, ranking, self._numbers)


def history_key(tokens: Sequence[int]) -> int:
    key = 0
    for token in tokens:
        key = hash((key, token))
    return key


def _seek(state: GrammarState, old: Tokens, new: Tokens) -> None:
    shared = min(len(old), len(new))
    differences = np.flatnonzero(old[:shared] != new[:shared])
    shared = int(differences[0]) if len(differences) else shared
    state.rollback(len(state.tokens) - shared)
    for token in new[shared:].tolist():
        state.append(token)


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
