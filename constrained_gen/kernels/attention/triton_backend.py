"""Paged attention by our Triton kernels.

All that the kernels need to know of a pass is in one array of integers, whose layout depends only
on the pass's `PassShape`. So a pass takes one copy to the device, and one CUDA graph serves every
pass of a shape.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import (
    BLOCK_SIZE,
    AttentionSpec,
    CacheLayout,
    KVCache,
    Segment,
    last_seen,
    position_ids,
)

# Lines are tokens times the heads that share a key head. Decoding is bound by memory, and gets
# narrow tiles; prompts are bound by arithmetic, and get wide ones.
_NARROW_LINES, _WIDE_LINES = 32, 128
# Few tiles with long contexts would leave most of the GPU idle, so their keys are split into parts.
_PROGRAMS, _LEAST_SPLIT = 512, 512
_LEAST_SHARING, _LEAST_SHARED = 8, 8  # sequences and blocks, for a shared prefix to pay
_FIELDS = ("tokens", "position_ids", "positions", "lasts", "split", "state_slots")
_OFFSETS = {name: at for at, name in enumerate(_FIELDS)} | {"narrow": 6, "wide": 9, "tables": 12}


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
        addresses = 2 * len(specs) + len(layout.states)
        self._start = addresses + addresses % 2  # of the fields, which torch wants aligned

    def at(self, field: str, size: int, group: int = 0) -> int:
        """Where a field begins. Tiles take three numbers each, and tables one field per group."""
        return self._start + size * (_OFFSETS[field] + group)

    def most_wide_tiles(self, size: int) -> int:
        if size <= 2 * self.narrow:
            return 0
        return min(size // self.wide + size // min(2 * self.narrow + 1, _LEAST_SHARING), size)

    def encode(
        self, cache: KVCache, tokens: list[int], segments: list[Segment], size: int
    ) -> tuple[PassShape, array[int]]:
        """In lists, since most passes are so small that NumPy's calls would take longer."""
        groups, narrow = len(self.layout.windows), self.narrow
        head = self.at("tables", size, groups)
        meta = array("q", bytes(8 * (head + 1)))  # after the fields, the table of `SCRATCH`

        def put(field: str, values: list[int], group: int = 0) -> None:
            start = self.at(field, size, group)
            meta[start : start + len(values)] = array("q", values)

        meta[: len(cache.addresses)] = array("q", cache.addresses)
        padding = size - len(tokens)
        for group in range(groups):
            begins = []
            for segment in segments:
                begins += [len(meta)] * segment.length
                meta += segment.tables[group]
            put("tables", begins + [head] * padding, group)

        positions: list[int] = []
        narrow_tiles: list[int] = []
        wide_tiles: list[tuple[int, int, int]] = []
        split, longest = [1] * size, 0
        for run, shared in self._runs(segments, size):
            first = len(positions)
            for start, length, *_ in run:
                offset = len(positions)
                positions += range(start, start + length)
                if length > 2 * narrow:
                    wide_tiles += _tiles(offset, length, self.wide, 0)
                    split[offset : offset + length] = [0] * length
                    continue
                longest = max(longest, start - shared)
                narrow_tiles += offset, min(length, narrow), shared
                if length > narrow:
                    narrow_tiles += offset + narrow, length - narrow, shared
            if shared:
                wide_tiles += _tiles(first, len(positions) - first, self.wide, shared)
        is_idle = len(narrow_tiles) // 3 * self._kv_heads * 2 <= _PROGRAMS
        # Each token of padding is a sequence of its own, so that its output is defined.
        for offset in range(len(tokens), size):
            narrow_tiles += offset, 1, 0
        wide_tiles.sort(key=lambda tile: -(tile[2] or positions[tile[0]]))  # the longest first
        put("narrow", narrow_tiles)
        put("wide", [number for tile in wide_tiles for number in tile])
        put("tokens", tokens)
        put("positions", positions)
        for field in ("position_ids", "lasts"):
            start, source = self.at(field, size), self.at("positions", size)
            meta[start : start + size] = meta[source : source + size]
        if any([one.shift or one.spans for one in segments]):  # noqa: C419
            put("position_ids", position_ids(segments).tolist())
            put("lasts", last_seen(segments).tolist())
        if self.layout.states:
            put("state_slots", [segment.state_slot for segment in segments])
        if not (is_idle and longest >= _LEAST_SPLIT and size <= 512):
            return PassShape(size, 1), meta
        put("split", split)
        return PassShape(size, 32 if size <= 16 else 8), meta

    def _runs(self, segments: list[Segment], size: int) -> Iterator[tuple[list[Segment], int]]:
        """Neighbours, and the tokens that they share, if attending to those once would pay.

        That is known as cascade attention. Tables with the same block have the same text up to it.
        """
        index, can_share = 0, self.most_wide_tiles(size) and not self.layout.windows[0].size
        while index < len(segments) - _LEAST_SHARING + 1 and can_share:
            table, blocks, end = (
                segments[index].tables[0],
                segments[index].start // BLOCK_SIZE,
                index,
            )
            for start, length, tables, *_ in islice(segments, index, None):
                if length > 2 * self.narrow:
                    break
                own, most = tables[0], min(blocks, start // BLOCK_SIZE)
                if most and own[most - 1] != table[most - 1]:
                    most = _common(own, table, most)
                # Two rows may share much more than all do, but a long run keeps what it has.
                if most < _LEAST_SHARED or (end - index >= _LEAST_SHARING and 2 * most < blocks):
                    break
                blocks, end = most, end + 1
            is_run, end = end - index >= _LEAST_SHARING, max(end, index + 1)
            yield segments[index:end], blocks * BLOCK_SIZE * is_run
            index = end
        yield segments[index:], 0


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
        slopes: Tensor | None = None,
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
        prefix = out.new_empty((size, spec.heads, spec.value_dim + 4), dtype=torch.float)
        sharing, columns = spec.heads // spec.kv_heads, _power_of_two(spec.value_dim)
        for name, tokens, tiles, split in (
            ("wide", encoder.wide, encoder.most_wide_tiles(size), 1),
            ("narrow", encoder.narrow, size, parts),
        ):
            if not tiles:
                continue
            lines = _power_of_two(tokens * sharing)
            keys, warps, stages = _tuning(name, lines, spec)
            self._kernels.attend[(tiles * spec.kv_heads, split)](
                *(query, out, partial if split > 1 else prefix, prefix),
                *(out if sinks is None else sinks, out if slopes is None else slopes, meta),
                *(2 * index, positions, encoder.at("lasts", size), tables, encoder.at(name, size)),
                *(query.stride(0), float(scale), float(softcap or 0), sinks is not None),
                slopes is not None,
                *(*spec.window, spec.kv_heads, sharing, spec.key_dim, spec.value_dim),
                *(_power_of_two(spec.key_dim), columns, BLOCK_SIZE, lines),
                *(keys, split, name == "wide"),
                num_warps=warps,
                num_stages=stages,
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


def _tuning(name: str, lines: int, spec: AttentionSpec) -> tuple[int, int, int]:
    """The keys per turn of the loop, the warps, and the stages of loads."""
    keys = min(max(2**14 // _line_bytes(spec), 16), 64)
    return keys, 8 if lines * _power_of_two(spec.value_dim) > 2**13 else 4, 3


def _tiles(first: int, count: int, most: int, shared: int) -> list[tuple[int, int, int]]:
    """The first token of each, its number of tokens, and the length of their shared prefix."""
    return [(first + at, min(count - at, most), shared) for at in range(0, count, most)]


def _common(one: array[int], other: array[int], most: int) -> int:
    return bisect_left(range(most), True, key=lambda index: one[index] != other[index])


def _dense_heads(tensor: Tensor) -> Tensor:
    """With no gaps inside a token. Fused projections leave some between tokens."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


def _line_bytes(spec: AttentionSpec) -> int:
    return _power_of_two(max(spec.key_dim, spec.value_dim)) * spec.dtype.itemsize


def _power_of_two(least: int) -> int:
    """At least 16, the fewest that the matrix units take."""
    return max(1 << (least - 1).bit_length(), 16)
