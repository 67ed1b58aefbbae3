"""Choosing each row's tokens from one pass, for as long as they agree with its draft.

Every token is chosen from its own masked logits, as `generate` would choose it. A draft decides
only whether the logits for the token after it are at hand already.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from constrained_gen.decoding.recording import exclusive
from constrained_gen.integrations.call import Call
from constrained_gen.integrations.processor import best_allowed
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.tracking.budget import Budget
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.masking import Masker


class Policy(NamedTuple):
    """What `generate` made of its arguments."""

    before: list[Any]  # logits processors that come before the mask
    skips_padding: bool  # whether they do
    after: list[Any]
    sampling: bool
    eos: frozenset[int]
    limit: int


@dataclass(eq=False)
class Row:
    number: int
    cursor: Cursor | None
    budget: Budget | None
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    # In the last pass:
    place: int = 0
    draft: Sequence[int] = ()
    column: int = 0


class Chooser:
    def __init__(self, policy: Policy, call: Call, starts: list[int]):
        self._policy, self._words = policy, call.words
        self._start = call.prompt.shape[1]
        # A penalty asks only which tokens occur, so the prompt's last serves as filler.
        self._filler = call.prompt[:, -1:]
        skipped = (np.arange(self._start) < np.array(starts)[:, None]) & policy.skips_padding
        self._history = np.where(skipped, self._filler, call.prompt) if policy.before else None

    def choose(self, logits: Tensor, rows: list[Row]) -> None:
        # A favourite that the grammar takes is also the masked favourite, so it needs no mask.
        shortcut = not (self._policy.sampling or self._policy.before)
        favourites = logits.argmax(-1).tolist() if shortcut else None
        for row in rows:
            row.column = 0
        while rows:
            if favourites:
                rows = [row for row in rows if self._take_favourites(row, favourites[row.place])]
            chosen = zip(rows, self._masked(logits, rows), strict=True) if rows else ()
            rows = [row for row, token in chosen if self._push(row, token)]

    def _take_favourites(self, row: Row, favourites: list[int]) -> bool:
        """Take them while they are allowed. Return whether the row then needs a mask."""
        cursor, budget = row.cursor, row.budget
        while True:
            token, count = favourites[row.column], len(row.tokens)
            if cursor:
                if budget and count > budget.idle_until and budget.is_near(cursor):
                    return True
                if token not in self._policy.eos:
                    cursor.push(token)
                    if cursor.ended:
                        cursor.truncate(count)
                        return True
                elif not cursor.matcher.accepting:
                    return True
            if not self._record(row, token):
                return False

    def _masked(self, logits: Tensor, rows: list[Row]) -> list[int]:
        places = [row.place * logits.shape[1] + row.column for row in rows]
        # Blocking here would wait for the pass, while the masks could be made.
        index = torch.tensor(places, device="cpu", pin_memory=logits.is_cuda)
        scores = logits.flatten(0, 1)[index.to(logits.device, non_blocking=True)].float()
        history = self._histories(rows, logits.device)
        for processor in self._policy.before:
            scores = processor(history, scores)
        cursors, mask = (
            [row.cursor for row in rows],
            host_mask(len(rows), self._words, scores.device),
        )
        masker = Masker(cursors, [row.budget for row in rows], [row.number for row in rows])
        longest = max(len(row.tokens) for row in rows)
        masker.fill(cursors, longest, mask.numpy(), partial(best_allowed, scores))
        scores = apply_mask(scores, mask)
        for processor in self._policy.after:
            scores = processor(history, scores)
        if not self._policy.sampling:
            return scores.argmax(-1).tolist()
        with exclusive:
            drawn = torch.multinomial(scores.softmax(-1), 1)
        return drawn[:, 0].tolist()

    def _histories(self, rows: list[Row], device: torch.device) -> Tensor | None:
        if self._history is None:
            return None
        length = self._start + max(len(row.tokens) for row in rows)
        return torch.from_numpy(self._history[[row.number for row in rows], :length]).to(device)

    def _push(self, row: Row, token: int) -> bool:
        if row.cursor:
            row.cursor.push(token)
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
