"""Paged attention by our Triton kernels.

All that the kernels need to know of a pass is in one array of integers, whose layout depends only
on the pass's `PassShape`. So a pass takes one copy to the device, and one CUDA graph serves every
pass of a shape.
"""

from __future__ import annotations

import math
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.kernels.attention.cache import (
    BLOCK_SIZE,
    SCRATCH,
    AttentionSpec,
    CacheLayout,
    KVCache,
    Segment,
)

Ints = NDArray[np.int64]

# Lines are tokens times the heads that share a key head. Decoding is bound by memory, and gets
# narrow tiles; prompts are bound by arithmetic, and get wide ones.
_NARROW_LINES, _WIDE_LINES = 32, 128
# Few tiles with long contexts would leave most of the GPU idle, so their keys are split into parts.
_PROGRAMS, _LEAST_SPLIT = 512, 512
_FIELDS = ("tokens", "position_ids", "positions", "lasts", "split", "state_slots")


class PassShape(NamedTuple):
    size: int  # tokens, padding included
    parts: int


class PassEncoder:
    """Lays out the passes of one model."""

    def __init__(self, layout: CacheLayout):
        self.layout = layout
        specs = layout.attention
        sharing = max((spec.heads // spec.kv_heads for spec in specs), default=1)
        line_bytes = max((_line_bytes(spec) for spec in specs), default=1)
        self.narrow = max(_NARROW_LINES // sharing, 1)  # tokens in a tile
        self.wide = max(min(_WIDE_LINES, 2**15 // line_bytes) // sharing, self.narrow)
        self._kv_heads = min((spec.kv_heads for spec in specs), default=1)
        self._addresses = 2 * len(specs) + len(layout.states)

    def at(self, field: str, size: int, group: int = 0) -> int:
        """Where a field begins. Tiles take two numbers each, and tables one field per group."""
        after = {"narrow": 0, "wide": 2, "tables": 4 + group}.get(field)
        start = self._addresses + self._addresses % 2
        return start + size * (_FIELDS.index(field) if after is None else len(_FIELDS) + after)

    def most_wide_tiles(self, size: int) -> int:
        return size // self.wide + size // (2 * self.narrow + 1) if size > 2 * self.narrow else 0

    def encode(
        self, cache: KVCache, tokens: list[int], segments: list[Segment], size: int
    ) -> tuple[PassShape, Ints]:
        count, groups = len(tokens), len(self.layout.windows)
        # Each token of padding is a sequence of its own, so that its output is defined.
        padding = size - count
        starts = np.array([one.start for one in segments] + [0] * padding)
        lengths = np.array([one.length for one in segments] + [1] * padding)
        offsets = lengths.cumsum() - lengths
        positions = np.arange(size) + (starts - offsets).repeat(lengths)
        lasts = positions.copy()
        for segment, offset in zip(segments, offsets.tolist(), strict=False):
            for low, high in segment.spans:
                lasts[offset + low - segment.start : offset + high - segment.start] = high - 1

        tables, head = array("q", [SCRATCH]), self.at("tables", size, groups)
        meta = np.zeros(head, np.int64)

        def put(field: str, values: Any, group: int = 0) -> None:
            start = self.at(field, size, group)
            meta[start : start + len(values)] = values

        meta[: self._addresses] = cache.addresses
        for group in range(groups):
            begins = []
            for segment in segments:
                begins.append(head + len(tables))
                tables += segment.tables[group]
            put("tables", np.array(begins + [head] * padding).repeat(lengths), group)
        is_narrow = lengths <= 2 * self.narrow
        narrow = _tiles(offsets[is_narrow], lengths[is_narrow], self.narrow)
        put("narrow", narrow.ravel())
        if not is_narrow.all():
            wide = _tiles(offsets[~is_narrow], lengths[~is_narrow], self.wide)
            put("wide", wide[np.argsort(-positions[wide[:, 0]])].ravel())  # the longest first
        put("tokens", tokens)
        put("positions", positions)
        shifts = np.array([one.shift for one in segments] + [0] * padding)
        put("position_ids", positions + shifts.repeat(lengths))
        put("lasts", lasts)
        put("split", is_narrow.repeat(lengths))
        if self.layout.states:
            put("state_slots", [segment.state_slot for segment in segments])

        is_idle = (len(narrow) - padding) * self._kv_heads * 2 <= _PROGRAMS
        is_long = starts[is_narrow].max(initial=0) >= _LEAST_SPLIT
        parts = (32 if size <= 16 else 8) if is_idle and is_long and size <= 512 else 1
        return PassShape(size, parts), np.concatenate([meta, np.frombuffer(tables, np.int64)])


class TritonAttention:
    """The device of `meta` must be the current one."""

    def __init__(self, encoder: PassEncoder, shape: PassShape, meta: Tensor):
        from constrained_gen.kernels.attention import triton_kernels

        self._kernels: Any = triton_kernels
        self._encoder, self._shape, self._meta = encoder, shape, meta

    def field(self, name: str) -> Tensor:
        """The tokens, their position ids, or the segments' state slots."""
        start = self._encoder.at(name, self._shape.size)
        return self._meta[start : start + self._shape.size]

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        encoder, meta, (size, parts) = self._encoder, self._meta, self._shape
        spec = encoder.layout.attention[index]
        positions = encoder.at("positions", size)
        tables = encoder.at("tables", size, encoder.layout.groups[index])
        if spec.source == index:
            key, value = _dense_heads(key), _dense_heads(value)
            widths = spec.kv_heads * spec.key_dim, spec.kv_heads * spec.value_dim
            self._kernels.store_kv[(size,)](
                *(key, value, meta, 2 * index, positions, tables, key.stride(0), value.stride(0)),
                *(*widths, _power_of_two(max(widths)), BLOCK_SIZE),
            )
        query = _dense_heads(query)
        out = partial = query.new_empty((size, spec.heads, spec.value_dim))
        if parts > 1:
            partial = out.new_empty(
                (size, spec.heads, parts, spec.value_dim + 4), dtype=torch.float
            )
        sharing, columns = spec.heads // spec.kv_heads, _power_of_two(spec.value_dim)
        for name, tokens, tiles, split in (
            ("wide", encoder.wide, encoder.most_wide_tiles(size), 1),
            ("narrow", encoder.narrow, size, parts),
        ):
            if not tiles:
                continue
            lines = _power_of_two(tokens * sharing)
            self._kernels.attend[(min(tiles, size) * spec.kv_heads, split)](
                *(query, out, partial if split > 1 else out, out if sinks is None else sinks, meta),
                *(2 * index, positions, encoder.at("lasts", size), tables, encoder.at(name, size)),
                *(query.stride(0), float(scale), float(softcap or 0), sinks is not None),
                *(*spec.window, spec.kv_heads, sharing, spec.key_dim, spec.value_dim),
                *(_power_of_two(spec.key_dim), columns, BLOCK_SIZE, lines),
                *(min(max(2**14 // _line_bytes(spec), 16), 64), split),
                num_warps=8 if lines * columns > 2**13 else 4,
                num_stages=3,
                enable_fp_fusion=True,  # Triton 3.9 warns unless told.
            )
        if parts > 1:
            self._kernels.merge_parts[(size * spec.heads,)](
                *(partial, out, meta, encoder.at("split", size)),
                *(spec.heads, spec.value_dim, columns, parts),
                enable_fp_fusion=True,
            )
        return out

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        spec = self._encoder.layout.states[index]
        state = torch.empty((len(slots), *spec.shape), dtype=spec.dtype, device=slots.device)
        self._copy_state(index, slots, state, write=False)
        return state

    def write_state(self, index: int, slots: Tensor, state: Tensor) -> None:
        self._copy_state(index, slots, state.contiguous(), write=True)

    def _copy_state(self, index: int, slots: Tensor, state: Tensor, write: bool) -> None:
        size = math.prod(state.shape[1:])
        address = 2 * len(self._encoder.layout.attention) + index
        launch = self._kernels.copy_state[(len(slots), -(-size // 2048))]
        launch(state, slots, self._meta, address, size, 2048, write)


def _tiles(offsets: Ints, lengths: Ints, most: int) -> Ints:
    """The first token of each tile, and its number of tokens."""
    counts = -(-lengths // most)
    skipped = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * most
    sizes = np.minimum(lengths.repeat(counts) - skipped, most)
    return np.stack([offsets.repeat(counts) + skipped, sizes], axis=1)


def _dense_heads(tensor: Tensor) -> Tensor:
    """With no gaps inside a token. Fused projections leave some between tokens."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


def _line_bytes(spec: AttentionSpec) -> int:
    return _power_of_two(max(spec.key_dim, spec.value_dim)) * spec.dtype.itemsize


def _power_of_two(least: int) -> int:
    """At least 16, the fewest that the matrix units take."""
    return max(1 << (least - 1).bit_length(), 16)
