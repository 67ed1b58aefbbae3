"""Choosing each row's tokens from one pass, for as long as they agree with its draft.

Every token is the one that `generate` would choose from its masked logits. A draft decides only
whether the logits for the token after it are at hand already.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from constrained_gen.grammar import GrammarState, fill_bitmasks
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.scores import best_allowed
from constrained_gen.runtime.picking import UNSURE, Picker


class Policy(NamedTuple):
    """What `generate` made of its arguments."""

    penalties: list[Any]  # logits processors that come before the mask
    skips_padding: bool  # whether they do
    picker: Picker
    sampling: bool
    eos: frozenset[int]
    limit: int


@dataclass(eq=False)
class Row:
    number: int
    state: GrammarState | None
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    # In the last pass:
    place: int = 0
    draft: Sequence[int] = ()
    column: int = 0


class Chooser:
    def __init__(self, policy: Policy, prompt: Any, words: int, starts: list[int]):
        self._policy, self._words = policy, words
        self._start = prompt.shape[1]
        # A penalty asks only which tokens occur, so the prompt's last serves as filler.
        self._filler = prompt[:, -1:]
        skipped = (np.arange(self._start) < np.array(starts)[:, None]) & policy.skips_padding
        self._history = np.where(skipped, self._filler, prompt) if policy.penalties else None

    def choose(self, logits: Tensor, places: list[int], rows: list[Row]) -> None:
        for row, place in zip(rows, places, strict=True):
            row.place, row.column = place, 0
        picker, waiting = self._policy.picker, rows
        if self._policy.sampling or self._policy.penalties:
            logits = self._scores(logits, rows)
        picks = picker.unmasked(logits)
        while waiting := [row for row in waiting if self._take(row, picks)]:
            chosen = zip(waiting, self._masked(logits, waiting), strict=True)
            waiting = [row for row, token in chosen if self._push(row, token)]
        picker.used(rows[0].column)

    def _scores(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """Those of the rows' own positions alone, after any penalty. The rows' places follow."""
        wanted: list[int] = []
        for row in rows:
            row.place, place = len(wanted), row.place
            wanted += range(place, place + 1 + len(row.draft))
        scores = (logits if len(wanted) == len(logits) else logits[_index(wanted, logits)]).float()
        if self._history is not None:
            history = _index(self._histories(self._history, rows), logits)
            for penalty in self._policy.penalties:
                scores = penalty(history, scores)
        return scores

    def _histories(self, history: Any, rows: list[Row]) -> Any:
        """For each position, the tokens before it, with those of the draft."""
        length = self._start + max(len(row.tokens) for row in rows)
        numbers = [row.number for row in rows for _ in range(1 + len(row.draft))]
        drafted = self._filler[numbers].repeat(max(len(row.draft) for row in rows), 1)
        for row in rows:
            for at, token in enumerate(row.draft):
                drafted[row.place + at + 1 : row.place + len(row.draft) + 1, at] = token
        return np.hstack([history[numbers, :length], drafted])

    def _take(self, row: Row, picks: list[int]) -> bool:
        """Take picks while they are allowed. Return whether the row then needs a mask."""
        state = row.state
        if state and row.draft and not row.column:
            pairs = zip(row.draft, picks[row.place :], strict=False)
            right = [token for _, token in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            fits = len(row.tokens) + len(right) < self._policy.limit
            if len(right) > 1 and fits and state.accept_tokens(right):
                for token in right:
                    self._record(row, token)
        while True:
            token = picks[row.place + row.column]
            if token == UNSURE or (
                state and (state.needs_bitmask or not state.accept_token(token))
            ):
                return True
            if not self._record(row, token):
                return False

    def _masked(self, logits: Tensor, rows: list[Row]) -> list[int]:
        positions = _index([row.place + row.column for row in rows], logits)
        scores, states = logits[positions].float(), [row.state for row in rows]
        mask = host_mask(len(rows), self._words, scores.device)
        numbers = [row.number for row in rows]
        fill_bitmasks(states, mask.numpy(), partial(best_allowed, scores), numbers)
        return self._policy.picker.masked(apply_mask(scores, mask), positions)

    def _push(self, row: Row, token: int) -> bool:
        if row.state:
            row.state.append(token)
        return self._record(row, token)

    def _record(self, row: Row, token: int) -> bool:
        """Return whether the pass has logits for the row's next token too."""
        if self._history is not None:
            column = self._start + len(row.tokens)
            if column == self._history.shape[1]:
                self._history = np.hstack([self._history, self._filler.repeat(column, 1)])
            self._history[row.number, column] = token
        row.tokens.append(token)
        row.done = token in self._policy.eos or len(row.tokens) >= self._policy.limit
        row.column += 1
        return not row.done and row.column <= len(row.draft) and row.draft[row.column - 1] == token


def _index(values: Any, beside: Tensor) -> Tensor:
    """A plain copy would wait for the pass, while there is work that the host could do."""
    host = torch.as_tensor(values, device="cpu")
    return host.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else host
