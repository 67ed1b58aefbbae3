"""Paged attention by our Triton kernels.

All that the kernels need to know of a pass is in one array of integers, whose layout depends only
on the pass's size: its tokens, padding included. So a pass takes one copy to the device, and one
CUDA graph serves every pass of a size.
"""

from __future__ import annotations

import math
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from operator import add, mul
from typing import Any

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import (
    BLOCK_SIZE,
    CacheLayout,
    KVCache,
    Segment,
    StateSpec,
    last_seen,
)
from constrained_gen.kernels.attention.triton_tiles import (
    NARROW_LINES,
    power_of_two,
    tile_tokens,
    tiles_for,
)

# Its first token, its number of tokens, their shared prefix, and which part of the keys it takes.
Tile = tuple[int, int, int, int]
_INTEGER = struct.Struct("q")

_MOST_NARROW = 4  # tiles for one segment; a longer one gets wide tiles
ALWAYS_WIDE = _MOST_NARROW * NARROW_LINES + 1  # tokens in a segment, for any model
# Few tiles with long contexts would leave most of the GPU idle, so their keys are split into parts.
_NARROW_PROGRAMS, _WIDE_PROGRAMS = 512, 256  # that run at once
_LEAST_KEYS = 128  # of a part
_MERGING_PROGRAMS = 2048
_MULTIPROCESSORS = 132  # that those numbers of programs are for
_LEAST_SHARING, _LEAST_SHARED = 64, 8  # sequences and blocks, for a shared prefix to pay
_FIELDS = ("tokens", "position_ids", "positions", "lasts", "split", "state_slots", "ends", "wanted")
_OFFSETS = {name: at for at, name in enumerate((*_FIELDS, "tables"))}


class PassEncoder:
    """Writes the array of integers that describes a pass to the kernels."""

    def __init__(self, layout: CacheLayout, device: torch.device):
        from constrained_gen.kernels.triton_launch import limits_of

        self.layout, specs, limits = layout, layout.attention, limits_of(device)
        self._multiprocessors = limits.multiprocessors
        self.narrow, self.wide = (tile_tokens(specs, limits, one) for one in (False, True))
        self._short = _MOST_NARROW * self.narrow
        self.tile_sizes = {
            (spec, is_wide): tiles_for(spec, limits, tokens, is_wide)
            for spec in specs
            for is_wide, tokens in ((False, self.narrow), (True, self.wide))
        }
        self._kv_heads = min((spec.kv_heads for spec in specs), default=1)
        addresses = 2 * len(specs) + len(layout.states)
        self._start = addresses + addresses % 2  # of the fields, which torch wants aligned

    def at(self, field: str, size: int, group: int = 0) -> int:
        """Where a field begins. Tables take one field per group."""
        return self._start + size * (_OFFSETS[field] + group)

    def tiles(self, size: int, is_wide: bool) -> tuple[int, int]:
        """Where those of that kind begin, and how many there is room for. Each has four numbers."""
        start = self.at("tables", size, len(self.layout.windows))
        is_split = _most_parts(size) > 1
        narrow = size + is_split * self._at_once(is_wide=False)
        if not is_wide:
            return start, narrow
        whole = size // self.wide + size // min(self._short + 1, _LEAST_SHARING)
        wide = whole + is_split * self._at_once(is_wide=True) if size > self._short else 0
        return start + 4 * narrow, wide

    def _at_once(self, is_wide: bool) -> int:
        """The tiles that a GPU works on at the same time."""
        return self.programs(_WIDE_PROGRAMS if is_wide else _NARROW_PROGRAMS) // self._kv_heads

    def programs(self, tuned: int) -> int:
        """As many for each multiprocessor of this GPU."""
        return tuned * self._multiprocessors // _MULTIPROCESSORS

    def encode(
        self,
        cache: KVCache,
        tokens: list[int],
        segments: list[Segment],
        size: int,
        wanted: Sequence[int] = (),
    ) -> array[int]:
        """Without numpy, each of whose calls takes as long as a small pass should."""
        groups, count, narrow = len(self.layout.windows), len(tokens), self.narrow
        starts, lengths = [one.start for one in segments], [one.length for one in segments]
        (narrow_at, _), (wide_at, most_wide) = self.tiles(size, False), self.tiles(size, True)
        offsets, head = [*accumulate(lengths, initial=0)], wide_at + 4 * most_wide
        # After the tiles come the table of padding, which is `SCRATCH`, and those of the segments.
        meta = array("q", bytes(8 * (head + 1)))
        meta[: len(cache.addresses)] = array("q", cache.addresses)

        def put(field: str, values: array[int], group: int = 0) -> None:
            at = self.at(field, size, group)
            meta[at : at + len(values)] = values

        by_group = [[one.tables[group] for one in segments] for group in range(groups)]
        for group, tables in enumerate(by_group):
            begins = accumulate(map(len, tables[:-1]), initial=len(meta))
            put("tables", _repeated([*begins, head], [*lengths, size - count]), group)
            meta.frombytes(b"".join(tables))
        positions = _ranges(starts, lengths)
        put("tokens", array("q", tokens))
        put("wanted", array("q", wanted))
        put("positions", positions)
        shifted = any(one.shift for one in segments) and [one.start + one.shift for one in segments]
        put("position_ids", _ranges(shifted, lengths) if shifted else positions)
        has_spans = any(one.spans for one in segments)
        put("lasts", array("q", last_seen(segments).tobytes()) if has_spans else positions)
        if self.layout.states:
            put("state_slots", array("q", [one.state_slot for one in segments]))
            put("ends", array("q", offsets[1:]))

        narrow_tiles, wide_tiles = list[Tile](), list[Tile]()
        for first, end, shared in self._runs(starts, lengths, by_group[0]):
            for offset, length in zip(offsets[first:end], lengths[first:end], strict=True):
                if length <= narrow:
                    narrow_tiles.append((offset, length, shared, 0))
                elif length <= self._short:
                    narrow_tiles += _tiles(offset, length, narrow, shared)
                else:
                    wide_tiles += _tiles(offset, length, self.wide, 0)
            if shared:
                wide_tiles += _tiles(
                    offsets[first], offsets[end] - offsets[first], self.wide, shared
                )
        split = array("q", [1]) * size
        keys = [shared or positions[at] + length for at, length, shared, _ in wide_tiles]
        numbers = self._in_parts(wide_tiles, keys, split, is_wide=True)
        meta[wide_at : wide_at + len(numbers)] = array("q", numbers)
        keys = [positions[at] + length - shared for at, length, shared, _ in narrow_tiles]
        numbers = self._in_parts(narrow_tiles, keys, split, is_wide=False)
        # Padding attends to the first slot of `SCRATCH`, so that its output is defined.
        numbers += chain.from_iterable(_tiles(count, size - count, narrow, 0))
        meta[narrow_at : narrow_at + len(numbers)] = array("q", numbers)
        put("split", split)
        return meta

    def _in_parts(
        self, tiles: list[Tile], keys: list[int], split: array[int], is_wide: bool
    ) -> list[int]:
        """The numbers of the tiles, which read so many `keys`. `split` gets each token's parts.

        Those that read the most go first, or the GPU would wait for them.
        """
        at_once, most = self._at_once(is_wide), _most_parts(len(split))
        total, numbers = sum(keys), list[int]()
        for count, tile in sorted(zip(keys, tiles, strict=True), reverse=True):
            first, length, shared, _ = tile
            numbers += tile
            if most > 1 and count * at_once >= 2 * total and not (is_wide and shared):
                parts = min(count * at_once // total, most, -(-count // _LEAST_KEYS))
                split[first : first + length] = array("q", [parts]) * length
                for part in range(1, parts):
                    numbers += first, length, shared, part
        return numbers

    def _runs(
        self, starts: Sequence[int], lengths: Sequence[int], tables: list[array[int]]
    ) -> Iterator[tuple[int, int, int]]:
        """Ranges of segments, and the tokens that they share, if attending to those once would pay.

        That is known as cascade attention. Tables with the same block have the same text up to it.
        """
        first, count, short = 0, len(starts), self._short
        can_share = sum(lengths) > short and not self.layout.windows[0].size
        while can_share and count - first >= _LEAST_SHARING:
            table, blocks, end = tables[first], starts[first] // BLOCK_SIZE, first
            while end < count and lengths[end] <= short and blocks >= _LEAST_SHARED:
                own = tables[end]
                if starts[end] < blocks * BLOCK_SIZE or own[blocks - 1] != table[blocks - 1]:
                    most = _common(own, table, min(blocks, starts[end] // BLOCK_SIZE))
                    # Two rows may share much more than all do, but a long run keeps what it has.
                    is_long = end - first >= _LEAST_SHARING
                    if most < _LEAST_SHARED or (is_long and 2 * most < blocks):
                        break
                    blocks = most
                end += 1
            is_run, end = end - first >= _LEAST_SHARING, max(end, first + 1)
            yield first, end, blocks * BLOCK_SIZE * is_run
            first = end
        yield first, count, 0


class TritonAttention:
    """The device of `meta` must be the current one."""

    def __init__(self, encoder: PassEncoder, size: int, meta: Tensor):
        from constrained_gen.kernels.attention import triton_kernels
        from constrained_gen.kernels.triton_launch import early_launch

        self._kernels: Any = triton_kernels
        self._early = early_launch(meta.device)
        self._encoder, self._size, self._meta = encoder, size, meta

    def field(self, name: str) -> Tensor:
        """One of `_FIELDS`. Those that have less than a number for each token end in zeros."""
        start = self._encoder.at(name, self._size)
        return self._meta[start : start + self._size]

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
        angles: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        encoder, meta, size = self._encoder, self._meta, self._size
        spec = encoder.layout.attention[index]
        positions, lasts, split = (encoder.at(one, size) for one in ("positions", "lasts", "split"))
        tables = encoder.at("tables", size, encoder.layout.groups[index])
        query, parts = _dense_heads(query), _most_parts(size)
        sharing, columns = spec.heads // spec.kv_heads, power_of_two(spec.value_dim)
        if spec.source == index:
            cos, sin = [one.to(spec.dtype).contiguous() for one in angles or ()] or (None, None)
            given, query = query, query.new_empty(query.shape) if angles else query
            key, value = _dense_heads(key), _dense_heads(value)
            widths = spec.kv_heads * spec.key_dim, spec.kv_heads * spec.value_dim
            self._kernels.store_kv[size, 1 + (sharing if angles else 0)](
                *(given, key, value, cos, sin, query, meta, 2 * index, positions, tables),
                *(given.stride(0), key.stride(0), value.stride(0), spec.key_dim, *widths),
                *(power_of_two(max(widths)), BLOCK_SIZE),
                enable_fp_fusion=True,  # Triton 3.9 warns unless told.
                **self._early,
            )
        out = query.new_empty((size, spec.heads, spec.value_dim))
        results = 1 + parts if parts > 1 else 1
        partial = out.new_empty((size, spec.heads, results, spec.value_dim + 4), dtype=torch.float)
        kinds = (True, False) if encoder.tiles(size, is_wide=True)[1] else (False,)
        window, is_chunked = spec.window
        for launch, is_wide in enumerate(kinds):
            tiles, count = encoder.tiles(size, is_wide)
            heads, lines, keys, warps, stages = encoder.tile_sizes[spec, is_wide]
            self._kernels.attend[spec.kv_heads * count, -(-sharing // heads)](
                *(query, out, partial),
                *(out if sinks is None else sinks, out if slopes is None else slopes, meta),
                *(2 * index, positions, lasts, split, tables, tiles, results, launch, window),
                *(query.stride(0), float(scale), float(softcap or 0), sinks is not None),
                *(slopes is not None, window > 0, is_chunked),
                *(spec.kv_heads, sharing, spec.key_dim, spec.value_dim),
                *(power_of_two(spec.key_dim), columns, BLOCK_SIZE, heads, lines, keys, is_wide),
                num_warps=warps,
                num_stages=stages,
                enable_fp_fusion=True,
                **self._early,
            )
        if parts > 1:
            each = min(spec.heads, -(-encoder.programs(_MERGING_PROGRAMS) // size))
            self._kernels.merge_parts[size, each](
                *(partial, out, meta, split, spec.heads, spec.value_dim, columns, parts),
                enable_fp_fusion=True,
                **self._early,
            )
        return out

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        spec = self._encoder.layout.states[index]
        state = torch.empty((len(slots), *spec.shape), dtype=spec.dtype, device=slots.device)
        self._copy_state(index, slots, state, write=False)
        return state

    def write_state(self, index: int, slots: Tensor, state: Tensor) -> None:
        self._copy_state(index, slots, state.contiguous(), write=True)

    def state(self, index: int) -> tuple[Tensor, StateSpec]:
        """For a kernel that updates states in place: a tensor that begins with their address."""
        return self._meta[self._address_of(index) :], self._encoder.layout.states[index]

    def _address_of(self, state: int) -> int:
        return 2 * len(self._encoder.layout.attention) + state

    def _copy_state(self, index: int, slots: Tensor, state: Tensor, write: bool) -> None:
        size = math.prod(state.shape[1:])
        launch = self._kernels.copy_state[(len(slots), -(-size // 2048))]
        launch(state, slots, self._meta, self._address_of(index), size, 2048, write)


def _most_parts(size: int) -> int:
    """Their results take memory and a kernel to merge them, and a large pass needs none."""
    return max(1024 // power_of_two(size), 4) if size <= 512 else 1


def _tiles(first: int, count: int, most: int, shared: int) -> list[Tile]:
    return [(first + at, min(count - at, most), shared, 0) for at in range(0, count, most)]


def _repeated(values: list[int], counts: list[int]) -> array[int]:
    return array("q", b"".join(map(mul, map(_INTEGER.pack, values), counts)))


def _ranges(starts: list[int], counts: list[int]) -> array[int]:
    return array("q", [*chain.from_iterable(map(range, starts, map(add, starts, counts)))])


def _common(one: array[int], other: array[int], most: int) -> int:
    return bisect_left(range(most), True, key=lambda index: one[index] != other[index])


def _dense_heads(tensor: Tensor) -> Tensor:
    """With no gaps inside a token. Fused projections leave some between tokens."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()
