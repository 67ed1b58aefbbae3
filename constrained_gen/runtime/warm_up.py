"""Launching every kernel that a run can launch, so that none can fail in the middle of one."""

from __future__ import annotations

from array import array

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import (
    SCRATCH,
    ZERO_STATE,
    CacheSize,
    KVCache,
    Segment,
)
from constrained_gen.runtime.config import blocks_for
from constrained_gen.runtime.model_runner import ModelRunner

# The tiles of linear layers and experts, and the parts that attention merges, change at each of
# these numbers of tokens. Passes of other sizes take the same kernels.
PASS_SIZES = (1, 32, 64, 128, 256)


def warm_up(runner: ModelRunner, longest: int) -> None:
    """Raises what Triton raises. No sequence gets more than `longest` tokens."""
    groups, blocks = len(runner.layout.windows), blocks_for(PASS_SIZES[-1])
    tables = [array("q", range(1, blocks + 1))] * groups
    with runner.running():
        size = CacheSize((blocks + 1,) * groups, ZERO_STATE + 1)
        cache = KVCache(runner.layout, size, runner.device)
        for count in PASS_SIZES:
            lengths = [min(count - at, longest) for at in range(0, count, longest)]
            segments = [Segment(0, length, tables, SCRATCH) for length in lengths]
            logits = runner.forward(cache, [runner.width // 2] * count, segments, [0])
        assert logits is not None
        _sample(logits)


def _sample(logits: Tensor) -> None:
    from constrained_gen.kernels.triton_ops import exponential, gumbel_max, top_scores

    seeds = logits.new_zeros(1, dtype=torch.int64)
    noise = exponential(seeds, logits.shape[1])
    for scores in (logits, logits.float()):  # penalties are added in float32
        top_scores(scores, 1)
        for given in (seeds, noise):
            gumbel_max(scores, noise.new_ones(1), given)
