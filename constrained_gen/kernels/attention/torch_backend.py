"""Paged attention in torch: for the CPU, and for any device without Triton.

Keys have to be gathered from their blocks. Decoding rows that share a prefix gather it once and
attend to it in one matrix product, which is known as cascade attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from constrained_gen.kernels import formulas
from constrained_gen.kernels.attention.cache import BLOCK_SIZE, KVCache, Segment, Window
from constrained_gen.kernels.cpu_linear import has_instructions
from constrained_gen.kernels.placement import to_device

_SHORT = 16  # tokens; longer segments are worth a call of their own
_LEAST_SHARED = 4  # blocks
_MOST_BRANCHINGS = 8  # of a tree of prefixes, that are looked into
_MOST_SCORES = 2**19  # per head and call
_FLASH_ON_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

Ints = NDArray[np.int64]
Index = slice | Tensor

_Sharing = tuple[list[int], int]  # segments, and the length of a prefix to read once for them, or 0


class _Rows(NamedTuple):
    """Segments that are computed together, padded to the same number of queries and of keys."""

    tokens: Index  # their indices in the pass, row after row
    shared: Index | None  # the slots that every query sees
    slots: Index  # the others, row after row
    mask: Tensor  # rows, 1, 1, queries, slots: those that a query sees
    firsts: Ints  # by row: the position of its first slot
    positions: Ints  # rows by queries
    unpadded: tuple[Index, ...]  # with `shared`: each token once, and where in `tokens`


class TorchAttention:
    def __init__(self, cache: KVCache, segments: list[Segment]):
        self._cache, self._segments = cache, segments
        self._offsets = [0, *accumulate(segment.length for segment in segments)]
        self._plans: dict[int, tuple[Tensor, list[_Rows]]] = {}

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
        if angles:
            rotated = formulas.rope(query.transpose(0, 1)[None], key.transpose(0, 1)[None], *angles)
            query, key = (one[0].transpose(0, 1) for one in rotated)
        cache = self._cache
        spec, group = cache.layout.attention[index], cache.layout.groups[index]
        if group not in self._plans:
            self._plans[group] = self._plan(group, spec.window)
        written, plan = self._plans[group]
        keys, values = cache.keys[spec.source], cache.values[spec.source]
        if spec.source == index:
            keys.index_copy_(0, written, key)
            values.index_copy_(0, written, value)
        output = query.new_empty((len(query), spec.heads, spec.value_dim))
        is_simple = softcap is None and sinks is None and slopes is None
        for rows in plan:
            if is_simple and rows.unpadded and query.is_cpu and spec.key_dim == spec.value_dim:
                output[rows.unpadded[0]] = _cascade(query, keys, values, rows, scale)
                continue
            folded = _folded(query[rows.tokens], len(rows.firsts), spec.kv_heads)
            if is_simple and rows.shared is None:
                found = _fused(folded, keys, values, rows, scale)
            else:
                found = _unfused(folded * scale, keys, values, rows, softcap, sinks, slopes)
            output[rows.tokens] = _by_token(found)
        return output

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        return self._cache.states[index].index_select(0, slots)

    def write_state(self, index: int, slots: Tensor, state: Tensor) -> None:
        self._cache.states[index].index_copy_(0, slots, state)

    def _plan(self, group: int, window: Window) -> tuple[Tensor, list[_Rows]]:
        """The slots that the pass writes, and its work. All layers of a group share both."""
        written, plan, short = [], [], []
        for number, segment in enumerate(self._segments):
            end = segment.start + segment.length
            written.append(_slots(segment, group, np.arange(segment.start, end)))
            if segment.length <= _SHORT:
                short.append(number)
                continue
            step = max(_SHORT * 8, _MOST_SCORES // (end - window.first(segment.start)))
            for skip in range(0, segment.length, step):
                plan.append(self._rows([number], group, window, 0, skip, step))
        alone = []
        for numbers, shared in [(short, 0)] if window.size else self._by_prefix(short, group):
            if shared:
                plan += self._batched(numbers, group, window, shared)
            else:
                alone += numbers
        plan += self._batched(alone, group, window, 0)
        return to_device(np.concatenate(written), self._cache.device), plan

    def _by_prefix(self, numbers: list[int], group: int, depth: int = 0) -> list[_Sharing]:
        """Grouped so that the fewest slots are read twice. A chat template begins all prompts
        alike, which must not hide a long prefix that only some of them share."""
        if len(numbers) < 2:
            return [(numbers, 0)]
        segments = [self._segments[number] for number in numbers]
        most = min(segment.start for segment in segments) // BLOCK_SIZE
        tables = np.array([segment.tables[group][:most] for segment in segments])
        same = int(np.argmin(np.append((tables == tables[0]).all(axis=0), False)))
        whole = [(numbers, same * BLOCK_SIZE if same >= _LEAST_SHARED else 0)]
        if depth == _MOST_BRANCHINGS:
            return whole
        branches = defaultdict(list)
        for number, segment in zip(numbers, segments, strict=True):
            goes_on = segment.start // BLOCK_SIZE > same
            branches[segment.tables[group][same] if goes_on else -1 - number].append(number)
        parts = [
            one for some in branches.values() for one in self._by_prefix(some, group, depth + 1)
        ]
        return max(whole, parts, key=lambda found: sum((len(n) - 1) * size for n, size in found))

    def _batched(
        self, numbers: list[int], group: int, window: Window, shared: int
    ) -> Iterator[_Rows]:
        """Rows of like length go together, so that padding at most doubles the work."""

        def keys(number: int) -> int:
            segment = self._segments[number]
            return int(segment.start + segment.length - max(shared, window.first(segment.start)))

        pending = sorted(numbers, key=keys)
        while pending:
            longest, batch = keys(pending[-1]), [pending.pop()]
            most = _MOST_SCORES // (4 * (longest + shared))
            while pending and len(batch) < most and keys(pending[-1]) + 64 >= longest / 2:
                batch.append(pending.pop())
            yield self._rows(batch, group, window, shared, 0, _SHORT)

    def _rows(
        self, numbers: list[int], group: int, window: Window, shared: int, skip: int, most: int
    ) -> _Rows:
        """For at most `most` tokens of each segment, after its first `skip`."""
        segments, device = [self._segments[number] for number in numbers], self._cache.device
        lengths = np.array([min(segment.length - skip, most) for segment in segments])
        # Padding repeats a row's last query, and its last key.
        steps = skip + np.minimum(
            np.arange(_padded(int(lengths.max()), device)), lengths[:, None] - 1
        )
        positions = np.array([segment.start for segment in segments])[:, None] + steps
        first, last = np.maximum(window.first(positions), shared), positions.copy()
        for row, segment in enumerate(segments):
            for low, high in segment.spans:
                last[row, (positions[row] >= low) & (positions[row] < high)] = high - 1
        seen = first[:, :1] + np.arange(_padded(int((last[:, -1] - first[:, 0]).max()) + 1, device))
        mask = (seen[:, None] >= first[..., None]) & (seen[:, None] <= last[..., None])
        seen = np.minimum(seen, last[:, -1:])
        slots = [_slots(one, group, row) for one, row in zip(segments, seen, strict=True)]
        tokens = np.array([self._offsets[number] for number in numbers])[:, None] + steps
        common = _slots(segments[0], group, np.arange(shared))
        return _Rows(
            _index(tokens.ravel(), device),
            _index(common, device) if shared else None,
            _index(np.concatenate(slots), device),
            to_device(mask[:, None, None], device, torch.bool),
            first[:, 0],
            positions,
            tuple(_index(one, device) for one in np.unique(tokens, True)) if shared else (),
        )


def _padded(count: int, device: torch.device) -> int:
    """On MPS and with AMX, torch compiles attention for each shape, and never frees that."""
    if count <= _SHORT or not _keeps_shapes(device):
        return count
    step = max((1 << (count - 1).bit_length()) // 16, _SHORT)
    return -(-count // step) * step


def _keeps_shapes(device: torch.device) -> bool:
    return device.type == "mps" or (device.type == "cpu" and has_instructions("amx_tile"))


def _slots(segment: Segment, group: int, positions: Ints) -> Ints:
    blocks = np.array(segment.tables[group])[positions // BLOCK_SIZE]
    slots: Ints = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
    return slots


def _index(slots: Ints, device: torch.device) -> Index:
    """Those that follow each other need no copy."""
    if (np.diff(slots) == 1).all():
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return to_device(slots, device)


def _gather(cache: Tensor, slots: Index, rows: int) -> Tensor:
    """Rows by heads by slots by features."""
    found = cache[slots] if isinstance(slots, slice) else cache.index_select(0, slots)
    return found.view(rows, -1, *cache.shape[1:]).transpose(1, 2)


def _folded(query: Tensor, rows: int, kv_heads: int) -> Tensor:
    """Rows, key heads, the heads that share those, queries, features."""
    tokens, _, features = query.shape
    return query.reshape(rows, tokens // rows, kv_heads, -1, features).permute(0, 2, 3, 1, 4)


def _by_token(folded: Tensor) -> Tensor:
    rows, kv_heads, sharing, queries, _ = folded.shape
    return folded.permute(0, 3, 1, 2, 4).reshape(rows * queries, kv_heads * sharing, -1)


def _fused(query: Tensor, keys: Tensor, values: Tensor, rows: _Rows, scale: float) -> Tensor:
    """Heads that share keys go in as more queries, which spares a copy of the keys per head."""
    count, _, sharing, queries, _ = query.shape
    found = nn.functional.scaled_dot_product_attention(
        query.flatten(2, 3),
        _gather(keys, rows.slots, count),
        _gather(values, rows.slots, count),
        rows.mask.expand(-1, -1, sharing, -1, -1).flatten(2, 3),
        scale=scale,
    )
    return torch.unflatten(found, 2, (sharing, queries))


def _cascade(query: Tensor, keys: Tensor, values: Tensor, rows: _Rows, scale: float) -> Tensor:
    """For the unpadded tokens. The CPU's kernel also gives the logarithm of a result's weight, by
    which those for the shared slots and for a row's own can be merged."""

    def attend(tokens: Index, slots: Index, count: int, mask: Tensor | None) -> list[Tensor]:
        folded = _folded(query[tokens], count, keys.shape[1])
        if mask is not None:
            mask = mask.expand(-1, -1, folded.shape[2], -1, -1).flatten(2, 3)
        given = folded.flatten(2, 3), _gather(keys, slots, count), _gather(values, slots, count)
        found = _FLASH_ON_CPU(*given, attn_mask=mask, scale=scale)
        return [_by_token(one.reshape(*folded.shape[:-1], -1)) for one in found]

    assert rows.shared is not None
    tokens, places = rows.unpadded
    bias = torch.where(rows.mask, query.new_zeros(()), -torch.inf)
    own, own_weight = (one[places] for one in attend(rows.tokens, rows.slots, len(bias), bias))
    common, weight = attend(tokens, rows.shared, 1, None)
    return own.float().lerp(common.float(), (weight - own_weight).sigmoid()).to(query.dtype)


def _unfused(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: _Rows,
    softcap: float | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
) -> Tensor:
    count, kv_heads, sharing, queries, _ = query.shape
    query = query.flatten(2, 3).float()

    def across_rows(left: Tensor, right: Tensor) -> Tensor:
        product = left.transpose(0, 1).flatten(1, 2) @ right[0].float()
        return torch.unflatten(product, 1, (count, -1)).transpose(0, 1)

    parts = [query @ _gather(keys, rows.slots, count).float().mT]
    if rows.shared is not None:
        parts.append(across_rows(query, _gather(keys, rows.shared, 1).mT))
    if softcap is not None:
        parts = [(part / softcap).tanh() * softcap for part in parts]
    if slopes is not None:
        for part, firsts in zip(parts, (rows.firsts, 0 * rows.firsts), strict=False):
            offsets = to_device(rows.positions - firsts[:, None], query.device)
            distances = offsets[:, None, None, :, None] - torch.arange(
                part.shape[-1], device=query.device
            )
            part.sub_((slopes.view(kv_heads, sharing, 1, 1) * distances).flatten(2, 3))
    own = torch.unflatten(parts[0], 2, (sharing, queries))
    parts[0] = own.masked_fill(~rows.mask, -torch.inf).flatten(2, 3)
    if sinks is not None:
        per_query = sinks.float().view(kv_heads, sharing, 1).repeat_interleave(queries, 1)
        parts.append(per_query.expand(count, -1, -1, -1))
    weights = torch.cat(parts, -1).softmax(-1).split_with_sizes([p.shape[-1] for p in parts], -1)
    found = weights[0] @ _gather(values, rows.slots, count).float()
    if rows.shared is not None:
        found += across_rows(weights[1], _gather(values, rows.shared, 1))
    return torch.unflatten(found.to(values.dtype), 2, (sharing, queries))
