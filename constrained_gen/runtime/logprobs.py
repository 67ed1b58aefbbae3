"""Log-probabilities from the logits of one pass, as the model gave them."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from constrained_gen.grammar import TokenLogprobs
from constrained_gen.kernels.attention.cache import to_device
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import Sequence
from constrained_gen.runtime.verifier import AsyncCopy


class LogprobRecorder:
    """For the tokens that rows take. Make it before the sampler, which may change the logits."""

    def __init__(self, logits: Tensor, rows: list[Row], stream: Any):
        self._rows, self._stream = rows, stream
        places = [row.place + at for row in rows for at in range(row.count)]
        if len(places) < len(logits):
            logits = logits.index_select(0, to_device(places, logits.device))
        self._all = logits.log_softmax(-1, dtype=torch.float32)
        most = min(max(row.sequence.top_logprobs for row in rows), logits.shape[1])
        self._top, self._top_ids = map(AsyncCopy, self._all.topk(most))

    def accept(self) -> None:
        """After the rows have taken their tokens. Most of those are among the best."""
        top, top_ids, start = self._top.tolist(), self._top_ids.tolist(), 0
        taken: list[tuple[Sequence, int, int]] = []
        for row in self._rows:
            tokens = row.sequence.tokens[row.position + 1 :]
            taken += [(row.sequence, start + at, token) for at, token in enumerate(tokens)]
            start += row.count
        rare = [(place, token) for _, place, token in taken if token not in top_ids[place]]
        looked_up = dict(zip(rare, self._look_up(rare), strict=True)) if rare else {}
        for sequence, place, token in taken:
            ids, best = top_ids[place], top[place]
            chosen = best[ids.index(token)] if token in ids else looked_up[place, token]
            sequence.token_logprobs.append(TokenLogprobs(chosen, ids, best))

    def _look_up(self, cells: list[tuple[int, int]]) -> list[float]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            places, tokens = to_device(cells, self._all.device).T
            return self._all[places, tokens].tolist()


class Scorer:
    """Looks up the log-probabilities that rows with a `Scoring` ask for."""

    def __init__(self, logits: Tensor, rows: list[Row]):
        self._lookups: list[tuple[Sequence, int, int]] = []
        cells: list[tuple[int, int]] = []
        for row in rows:
            scoring = row.sequence.scoring
            assert scoring is not None
            for at in range(row.count):
                ids = scoring.targets[row.position + at - scoring.start]
                self._lookups.append((row.sequence, row.position + at, len(ids)))
                cells += [(row.place + at, token) for token in ids]
        places, tokens = to_device(cells, logits.device).T
        self._values = AsyncCopy(logits.log_softmax(-1, dtype=torch.float32)[places, tokens])

    def accept(self) -> None:
        values, start = self._values.tolist(), 0
        for sequence, position, count in self._lookups:
            sequence.log_probs[position] = values[start : start + count]
            start += count
