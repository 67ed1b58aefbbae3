"""Log-probabilities from the logits of one pass, as the model gave them."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.grammar import token_logprobs
from constrained_gen.kernels.libraries import call_on
from constrained_gen.kernels.placement import AsyncCopy, to_device
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import Scoring


class LogprobRecorder:
    """Records those of generated tokens. `picks` are the tokens that most of them will be."""

    def __init__(
        self, logits: Tensor, rows: list[Row], picks: Tensor, uses_triton: bool, stream: Any
    ):
        self._stream = stream
        starts = accumulate((row.count for row in rows), initial=0)
        self._starts = dict(zip(rows, starts, strict=False))  # of the rows still to record
        if sum(row.count for row in rows) < len(logits):
            offsets = [row.offset + at for row in rows for at in range(row.count)]
            index = to_device(offsets, logits.device)
            logits, picks = logits.index_select(0, index), picks.index_select(0, index)
        most = min(max(row.sequence.top_logprobs for row in rows), logits.shape[1])
        if uses_triton:
            from constrained_gen.kernels.triton_ops import top_scores

            _, top, totals = call_on(logits.device, top_scores, (logits, most), {})
        else:
            top, totals = logits.topk(most)[1], logits.float().logsumexp(-1, keepdim=True)
        ids = torch.cat([top, picks.clamp(min=0)[:, None]], 1)
        self._logits = logits
        self._totals: Tensor = totals
        self._ids, self._values = AsyncCopy(ids), AsyncCopy(logits.gather(1, ids) - totals)

    def accept(self, deferred: list[Row]) -> None:
        """Call it after the verifier. Few tokens need a read from the device."""
        starts = self._starts
        self._starts = {row: starts.pop(row) for row in deferred if row in starts}
        offsets, tokens, stops = list[int](), list[int](), [0]
        for row, start in starts.items():
            tokens += (taken := row.sequence.tokens[row.position + 1 :])
            offsets += range(start, start + len(taken))
            stops.append(len(tokens))
        cells = np.array([offsets, tokens], np.int64)
        ids, values = self._ids.numpy()[cells[0]], self._values.numpy()[cells[0]]
        is_chosen = ids == cells[1, :, None]
        chosen = values[np.arange(len(ids)), is_chosen.argmax(1)]
        if (is_rare := ~is_chosen.any(1)).any():
            chosen[is_rare] = self._look_up(cells[:, is_rare])
        steps = token_logprobs(chosen, ids[:, :-1], values[:, :-1])
        for row, (start, stop) in zip(starts, pairwise(stops), strict=True):
            row.sequence.token_logprobs += steps[start:stop]

    def _look_up(self, cells: NDArray[np.int64]) -> list[float]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            offsets, tokens = to_device(cells, self._logits.device)
            return (self._logits[offsets, tokens] - self._totals[offsets, 0]).tolist()


class Scorer:
    """Looks up the log-probabilities that rows with a `Scoring` ask for."""

    def __init__(self, logits: Tensor, rows: list[Row]):
        self._cells: list[tuple[Scoring, NDArray[np.int64]]] = []
        found = []
        for sequence, own in groupby(rows, attrgetter("sequence")):
            lookups, offsets = zip(*map(_lookups, own), strict=True)
            found.append(joined := np.concatenate(lookups, axis=1))
            joined[0] += np.repeat(offsets, [one.shape[1] for one in lookups])
            self._cells.append((sequence.scoring, joined[2]))
        at, tokens = to_device(np.concatenate(found, axis=1)[:2], logits.device)
        self._values = AsyncCopy(logits.log_softmax(-1, dtype=torch.float32)[at, tokens])

    def accept(self) -> None:
        values, start = self._values.numpy(), 0
        for scoring, cells in self._cells:
            scoring.values[cells] = values[start : start + len(cells)]
            scoring.is_known[cells] = True
            start += len(cells)


def _lookups(row: Row) -> tuple[NDArray[np.int64], int]:
    """The row's lookups that this pass has logits for, and the offset to add to their indices."""
    if row.branch:
        return row.branch.lookups, row.offset
    assert row.sequence.scoring
    lookups, first = row.sequence.scoring.ending.lookups, row.position - row.sequence.most_cached
    return lookups[:, (first <= lookups[0]) & (lookups[0] < first + row.count)], row.offset - first
