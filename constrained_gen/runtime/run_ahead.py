"""Starting the next pass before the host has seen the tokens of this one.

With few rows, the GPU would wait for the host between passes. In free text the next pass is almost
always one token for each row, the one that it sampled, and that token is on the device already. If
the scheduler then asks for another pass, that one writes over the same places in the cache.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from constrained_gen.kernels.attention.cache import KVCache
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.scheduler import Batch, Row, Scheduler


class RunAhead:
    def __init__(self) -> None:
        self._streak = 0  # recent passes to which no draft or bitmask made a difference
        self._rows: list[Row] = []
        self._logits: Tensor | None = None

    @property
    def has_pass(self) -> bool:
        return self._logits is not None

    def is_due(self, scheduler: Scheduler, runner: ModelRunner) -> bool:
        """Whether running ahead is likely to pay. It can only follow a pass without drafts."""
        after = scheduler.config.run_ahead_after
        # A recurrent state cannot be written over, and LongRoPE may change at any token.
        if after is None or scheduler.waiting or runner.layout.states or runner.adapter.rope.switch:
            return False
        if self._streak < after // 2:
            return False
        # Without a grammar no pick is refused, so less is at stake.
        return self._streak >= after or not any(one.constraint for one in scheduler.running)

    def launch(
        self, runner: ModelRunner, cache: KVCache, scheduler: Scheduler, batch: Batch, picks: Tensor
    ) -> None:
        """The pass after `batch`, whose tokens will be `picks`."""
        rows = batch.rows
        if not len(picks) == len(batch.tokens) == len(rows) == len(scheduler.running):
            return
        sequences = [row.sequence for row in rows]
        if all(one.tokens_left > 1 and scheduler.blocks.reserve(one, 1) for one in sequences):
            segments = [replace(one, start=one.start + 1) for one in batch.segments]
            self._rows, self._logits = rows, runner.forward(cache, picks, segments, batch.wanted)

    def note(self, rows: list[Row], after: int) -> None:
        """Call it once the rows have taken their tokens. `after` is `run_ahead_after`."""
        self._streak = min(self._streak + 1, 2 * after)
        for row in rows:
            sequence, draft = row.sequence, row.proposal
            if sequence.was_masked or sequence.is_finished:
                self._streak, self._logits = 0, None
            elif row.taken > 1 or draft.tokens[:1] == sequence.tokens[-1:]:
                # One token may repeat by chance. One from the grammar has more after it.
                self._streak = max(self._streak - after, 0) if sequence.is_repeating else 0

    def logits_for(self, batch: Batch) -> Tensor | None:
        """Those of the pass under way, if `batch` is that pass."""
        logits, rows, self._logits, self._rows = self._logits, self._rows, None, []
        # A decoding sequence keeps its row until it is preempted.
        return logits if batch.rows == rows and len(batch.tokens) == len(rows) else None
