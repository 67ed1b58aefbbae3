"""How large passes and caches are."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import torch

from constrained_gen.kernels.attention.cache import (
    BLOCK_SIZE,
    ZERO_STATE,
    CacheLayout,
    CacheSize,
)
from constrained_gen.models.devices import is_fast_in

_LOGITS_BYTES = 2**28
# A GPU reads so many bytes of weights while the host works on one row, and on one whole pass.
BYTES_PER_ROW, _BYTES_PER_PASS = 10**8, 6 * 10**8
_SNAPSHOTS = 32  # state slots for snapshots, beside those of running rows


@dataclass(frozen=True)
class RuntimeConfig:
    max_tokens: int  # in a pass
    max_logits: int  # positions of a pass that get logits
    max_rows: int  # that run at once
    cache_tokens: int  # the most that a cache of the default size holds
    free_tokens: int  # a pass over this many takes twice as long as reading the weights does
    pipeline_rows: int | None  # from this many, halves alternate, so that host and GPU overlap
    run_ahead_after: int | None = None  # passes that needed no draft or bitmask; see `RunAhead`
    row_tokens: float = 0  # what a decoding row costs besides its tokens, in tokens

    @property
    def max_decoded(self) -> int:
        """The most tokens in a pass, if every one of them gets logits."""
        return min(self.max_tokens, self.max_logits)

    @staticmethod
    def of(
        weight: torch.Tensor, width: int, weight_bytes: int, is_recurrent: bool
    ) -> RuntimeConfig:
        logits = max(_LOGITS_BYTES // (width * weight.dtype.itemsize), 16)
        if weight.is_cuda:
            # Short passes spread the prompts over the job, and the host's work on decoding rows
            # overlaps with them. Recurrent layers read prompts outside graphs, so need long ones.
            most, rows = 8192 if is_recurrent else 2048, weight_bytes // BYTES_PER_ROW
            # Halves read the weights twice, and a pass that ran ahead in vain once more. Either
            # must save the host that much. A row costs attention, and the host's work on it.
            pipelined, after = min(max(rows, 64), 256), max(weight_bytes // _BYTES_PER_PASS, 2)
            return RuntimeConfig(most, logits, 512, 2**20, 256, pipelined, after, 192 / pipelined)
        emulated = weight.is_cpu and not is_fast_in(weight.device, weight.dtype)
        return RuntimeConfig(1024, min(logits, 256), 64, 2**16, 2 if emulated else 24, None)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def size_for_row(layout: CacheLayout, tokens: int) -> CacheSize:
    """The smallest cache in which one row of that length can run."""
    held = (
        min(tokens, window.size + BLOCK_SIZE) if window.size else tokens
        for window in layout.windows
    )
    return CacheSize(tuple(blocks_for(count) + 2 for count in held), _slots(layout, 1))


def resized(
    layout: CacheLayout, size: CacheSize, needed: CacheSize, memory: int
) -> CacheSize | None:
    """At least `needed`, and as much of `size` as `memory` holds; None if it cannot."""
    larger = CacheSize(tuple(map(max, size.blocks, needed.blocks)), size.state_slots)
    if larger.bytes(layout) <= memory:
        return larger
    if (spare := memory - needed.bytes(layout)) < 0:
        return None
    slots = needed.state_slots + spare // max(layout.state_bytes, 1)
    return CacheSize(needed.blocks, min(slots, size.state_slots))


def cache_size(layout: CacheLayout, memory: int, tokens: int, rows: int) -> CacheSize:
    """Enough for `rows` with `tokens` in all, or else the most that `memory` holds."""
    slots = min(rows + min(rows + 4, _SNAPSHOTS), memory // max(2 * layout.state_bytes, 1))
    if not any(layout.block_bytes):
        slots = min(rows + _SNAPSHOTS, memory // layout.state_bytes - ZERO_STATE - 1)
    most = blocks_for(tokens) + 2 * rows + 2
    is_hybrid = len(layout.windows) > 1

    def size(blocks: int) -> CacheSize:
        # Windows free their old blocks, so beside full layers they need fewer.
        counts = (
            min(blocks, blocks // 3 + blocks_for(window.size) + 4)
            if window.size and is_hybrid
            else blocks
            for window in layout.windows
        )
        return CacheSize(tuple(min(count, most) for count in counts), _slots(layout, max(slots, 1)))

    fitting = bisect_right(range(3 * most), memory, key=lambda blocks: size(blocks).bytes(layout))
    return size(max(fitting - 1, 1))


def _slots(layout: CacheLayout, rows: int) -> int:
    return ZERO_STATE + 1 + rows if layout.states else 0
