"""The kernel behind `attention.by_kernel`. Importing this file needs Triton."""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

_QUERIES = 16  # per program, the fewest that the matrix units take
_BLOCK_BYTES = 16384  # of keys, per turn of the loop
# Few tokens with long ranges would leave most of the GPU idle, so such ranges are cut into parts.
_UNCUT, _PART, _MOST_PARTS, _PROGRAMS = 1024, 256, 32, 1024


@triton.jit(do_not_specialize=["count", "capacity", "parts"])
def _attend(
    query,
    keys,
    values,
    firsts,
    slots,
    out,
    weights,
    scale,
    count,
    capacity,
    parts,
    GROUPS: tl.constexpr,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    CUT: tl.constexpr,
):
    token, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(firsts + token).to(tl.int32)
    slot = tl.load(slots + token).to(tl.int32)
    before = tl.load(slots + token - 1, mask=token > 0, other=-2)
    # Neighbours in a text see nearly the same keys, so the first of a few works for them all.
    TOGETHER: tl.constexpr = QUERIES // GROUPS
    place = (slot - first) % TOGETHER
    if (place == 0) | (before != slot - 1):
        line = tl.arange(0, QUERIES)
        step = line // GROUPS
        near = (place + step < TOGETHER) & (token + step < count)
        own = tl.load(slots + token + step, mask=near, other=-1)
        near &= (own == slot + step) & (tl.load(firsts + token + step, mask=near) == first)
        own = tl.where(near, own, slot).to(tl.int32)
        end = tl.max(own) + 1

        heads = tl.num_programs(1) * GROUPS
        at = (token + step).to(tl.int64) * heads + head * GROUPS + line % GROUPS
        column = tl.arange(0, COLUMNS)[None, :]
        inside = near[:, None] & (column < FEATURES)
        q = tl.load(query + at[:, None] * FEATURES + column, mask=inside, other=0.0)

        share = tl.cdiv(tl.cdiv(end - first, parts), BLOCK) * BLOCK
        start = first + part * share
        # Not -inf, which would give NaN for a part with no keys.
        top = tl.full((QUERIES,), -1e30, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        found = tl.zeros((QUERIES, COLUMNS), tl.float32)
        for block in range(start, tl.minimum(start + share, end), BLOCK):
            seen = block + tl.arange(0, BLOCK)
            where = (head.to(tl.int64) * capacity + seen)[:, None] * FEATURES + column
            there = (seen < end)[:, None] & (column < FEATURES)
            k = tl.load(keys + where, mask=there, other=0.0)
            v = tl.load(values + where, mask=there, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(seen[None, :] <= own[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, axis=1))
            shares, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            total = total * kept + tl.sum(shares, axis=1)
            found = found * kept[:, None] + tl.dot(shares.to(v.dtype), v, input_precision="ieee")
            top = new_top
        total = tl.maximum(total, 1e-30)
        at = at * parts + part
        tl.store(out + at[:, None] * FEATURES + column, found / total[:, None], mask=inside)
        if CUT:
            tl.store(weights + at, top + tl.log(total), mask=near)


@triton.jit(do_not_specialize=["parts"])
def _join(
    pieces, weights, out, parts, FEATURES: tl.constexpr, COLUMNS: tl.constexpr, MOST: tl.constexpr
):
    line = tl.program_id(0).to(tl.int64)
    part, column = tl.arange(0, MOST), tl.arange(0, COLUMNS)
    weight = tl.load(weights + line * parts + part, mask=part < parts, other=-float("inf"))
    weight = tl.exp(weight - tl.max(weight))
    inside = (part < parts)[:, None] & (column < FEATURES)[None, :]
    at = (line * parts + part)[:, None] * FEATURES + column[None, :]
    piece = tl.load(pieces + at, mask=inside, other=0.0)
    joined = tl.sum(piece * weight[:, None], axis=0) / tl.sum(weight)
    tl.store(out + line * FEATURES + column, joined, mask=column < FEATURES)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    first: Tensor,
    slots: Tensor,
    longest: int,
) -> Tensor:
    """The tokens of one text must be next to each other, in order."""
    query = query.transpose(0, 1).contiguous()
    count, heads, features = query.shape
    key_heads, capacity, _ = keys.shape
    groups, columns = heads // key_heads, max(triton.next_power_of_2(features), 16)
    parts = 1
    if longest > _UNCUT:
        parts = max(min(longest // _PART, _MOST_PARTS, _PROGRAMS // count), 1)
    out = pieces = weights = torch.empty_like(query)
    if parts > 1:
        pieces = query.new_empty((count * heads, parts, features), dtype=torch.float32)
        weights = query.new_empty((count * heads, parts), dtype=torch.float32)
    _attend[(count, key_heads, parts)](
        query,
        keys.contiguous(),
        values.contiguous(),
        first,
        slots,
        pieces,
        weights,
        scale,
        count,
        capacity,
        parts,
        GROUPS=groups,
        FEATURES=features,
        COLUMNS=columns,
        QUERIES=max(triton.next_power_of_2(groups), _QUERIES),
        BLOCK=min(max(_BLOCK_BYTES // (columns * keys.itemsize), 16), 128),
        CUT=parts > 1,
        num_stages=2,
        enable_fp_fusion=True,  # Triton 3.9 warns unless told.
    )
    if parts > 1:
        _join[(count * heads,)](pieces, weights, out, parts, features, columns, _MOST_PARTS)
    return out
