"""The kernels of `triton_backend`. Importing this file needs Triton.

They find the cache by addresses in `meta`, the pass's one array of integers. So a CUDA graph holds
no address of the cache, and serves any cache of the same layout.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

import triton
import triton.language as tl

from constrained_gen.kernels.triton_launch import wait_for_inputs

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def cached(meta, at, like):
    return tl.multiple_of(tl.load(meta + at).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def rotated(head, feature, mask, cos, sin, token, WIDTH: tl.constexpr):
    """The features of heads that begin at `head`; after RoPE, if there are angles."""
    found = tl.load(head + feature, mask=mask, other=0.0)
    if cos is not None:
        other = tl.load(head + (feature + WIDTH // 2) % WIDTH, mask=mask, other=0.0)
        other = tl.where(feature < WIDTH // 2, -other, other)
        found *= tl.load(cos + token * WIDTH + feature, mask=mask, other=0.0)
        found += other * tl.load(sin + token * WIDTH + feature, mask=mask, other=0.0)
    return found


@triton.jit(do_not_specialize=["address", "positions", "tables"])
def store_kv(
    key,
    value,
    cos,
    sin,
    meta,
    address,
    positions,
    tables,
    key_stride,
    value_stride,
    HEAD: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    EARLY: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(meta + positions + token)
    block = tl.load(meta + tl.load(meta + tables + token) + position // PAGE)
    slot, column = block * PAGE + position % PAGE, tl.arange(0, COLUMNS)
    wait_for_inputs(EARLY)
    heads = key + token * key_stride + column // HEAD * HEAD
    new_key = rotated(heads, column % HEAD, column < KEY, cos, sin, token, HEAD)
    new_value = tl.load(value + token * value_stride + column, mask=column < VALUE)
    tl.store(cached(meta, address, key) + slot * KEY + column, new_key, mask=column < KEY)
    values = cached(meta, address + 1, value)
    tl.store(values + slot * VALUE + column, new_value, mask=column < VALUE)


@triton.jit(
    do_not_specialize=["address", "positions", "lasts", "split", "tables", "tiles", "most_parts"]
)
def attend(
    query,
    cos,
    sin,
    out,
    partial,
    prefix,
    sinks,
    slopes,
    meta,
    address,
    positions,
    lasts,
    split,
    tables,
    tiles,
    most_parts,
    query_stride,
    scale,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    ALIBI: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program takes a tile of tokens at a time, with all heads that share a key head.

    A wide tile with a shared prefix holds many sequences' tokens, and attends to that prefix alone.
    Their narrow tiles go on from its result, which is in `prefix`.
    """
    head, step = tl.program_id(0), 4 * tl.num_programs(1)
    own_tile = tl.load(meta + tiles).to(tl.int32) + 4 * tl.program_id(1)
    for tile in range(own_tile, tl.load(meta + tiles + 1).to(tl.int32), step):
        start, count = tl.load(meta + tile), tl.load(meta + tile + 1).to(tl.int32)
        shared, part = tl.load(meta + tile + 2).to(tl.int32), tl.load(meta + tile + 3).to(tl.int32)
        parts = tl.load(meta + split + start).to(tl.int32)
        table = meta + tl.load(meta + tables + start)
        keys, values = cached(meta, address, query), cached(meta, address + 1, query)
        line = tl.arange(0, LINES)
        real = line // SHARING < count
        token = start + tl.minimum(line // SHARING, count - 1)
        own_head = head * SHARING + line % SHARING
        position = tl.load(meta + positions + token).to(tl.int32)
        last = tl.load(meta + lasts + token).to(tl.int32)
        if WINDOW == 0:
            first = position * 0
        elif CHUNKED:
            first = position - position % WINDOW
        else:
            first = tl.maximum(position - WINDOW + 1, 0)
        lowest, end = tl.min(first), tl.max(last) + 1
        # Under a window, each sequence sees its own part of the prefix.
        if WIDE:
            end = tl.where(shared > 0, shared * (WINDOW == 0), end)
            last, parts = tl.minimum(last, end - 1), tl.where(shared > 0, 1, parts)
        else:
            shared *= WINDOW == 0
            lowest = tl.maximum(lowest, shared)
        begin = lowest - lowest % PAGE
        share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), parts), KEYS) * KEYS
        begin += part * share
        end = tl.minimum(begin + share, end)

        key_column, value_column = tl.arange(0, KEY_COLUMNS), tl.arange(0, VALUE_COLUMNS)
        heads, is_key = query + token * query_stride + own_head * KEY, key_column[None, :] < KEY
        wait_for_inputs(EARLY)
        q = rotated(heads[:, None], key_column[None, :], is_key, cos, sin, token[:, None], KEY)
        # Not -inf, which would give NaN for a part with no keys.
        top = tl.full((LINES,), -1e30, tl.float32)
        total = tl.zeros((LINES,), tl.float32)
        if SINKS:
            top = tl.where(part == 0, tl.load(sinks + own_head).to(tl.float32) * LOG2_E, top)
            total = tl.where(part == 0, total + 1.0, total)
        found = tl.zeros((LINES, VALUE_COLUMNS), tl.float32)
        output_row, is_value = (
            token * (KV_HEADS * SHARING) + own_head,
            value_column[None, :] < VALUE,
        )
        # Results are followed by the logarithm of their weight.
        begun = prefix + output_row * (VALUE + 4)
        if not WIDE:  # noqa: SIM102
            if (shared > 0) & (part == 0):
                top, total = tl.load(begun + VALUE), total * 0 + 1
                found = tl.load(begun[:, None] + value_column[None, :], mask=is_value, other=0.0)
        # A wide tile's keys up to `edge` are seen by all its tokens, and get a loop with no mask.
        has_unmasked: tl.constexpr = WIDE and WINDOW == 0
        edge, to_log2 = begin, scale * LOG2_E
        if has_unmasked:
            edge += tl.maximum(tl.minimum(tl.min(last) + 1, end) - begin, 0) // KEYS * KEYS
        for masked in tl.static_range(0 if has_unmasked else 1, 2):
            for base in range(edge if masked else begin, end if masked else edge, KEYS):
                seen = tl.multiple_of(base, PAGE) + tl.arange(0, KEYS)
                # Slots outside the range are read as its ends, since they may hold anything.
                inside = tl.minimum(tl.maximum(seen, lowest), end - 1) if masked else seen
                page = tl.load(table + inside // PAGE).to(tl.int32)
                slot = (page * PAGE + inside % PAGE).to(tl.int64) * KV_HEADS + head
                key_at = keys + slot[:, None] * KEY + key_column[None, :]
                value_at = values + slot[:, None] * VALUE + value_column[None, :]
                if KEY == KEY_COLUMNS and VALUE == VALUE_COLUMNS:
                    k, v = tl.load(key_at), tl.load(value_at)
                else:
                    k = tl.load(key_at, mask=is_key, other=0.0)
                    v = tl.load(value_at, mask=is_value, other=0.0)
                # They are scaled last, in one multiply-add with the subtraction of `top`.
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if SOFTCAP > 0:
                    cap = SOFTCAP / scale
                    scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
                if ALIBI:
                    slope = tl.load(slopes + own_head) / scale
                    scores += slope[:, None] * (seen[None, :] - position[:, None])
                if masked:
                    scores = tl.where(seen[None, :] <= last[:, None], scores, -float("inf"))
                if WINDOW > 0:
                    scores = tl.where(seen[None, :] >= first[:, None], scores, -float("inf"))
                new_top = tl.maximum(top, tl.max(scores, axis=1) * to_log2)
                shares, kept = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
                total = total * kept + tl.sum(shares, axis=1)
                found = tl.dot(shares.to(v.dtype), v, found * kept[:, None], input_precision="ieee")
                top = new_top

        total = tl.maximum(total, 1e-30)
        found = found / total[:, None]
        stored = real[:, None] & is_value
        if (parts > 1) | ((shared > 0) & WIDE):
            own = partial + (output_row * most_parts + part) * (VALUE + 4)
            own = tl.where(parts > 1, own, begun)
            tl.store(own[:, None] + value_column[None, :], found, mask=stored)
            tl.store(own + VALUE, top + tl.log2(total), mask=real)
        else:
            tl.store(out + output_row[:, None] * VALUE + value_column[None, :], found, mask=stored)
    wait_for_inputs(EARLY)


@triton.jit(do_not_specialize=["split"])
def merge_parts(
    partial,
    out,
    meta,
    split,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """`split` has the number of parts of each token. One that has a single part is in `out`."""
    token, part, column = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, COLUMNS)
    parts = tl.load(meta + split + token)
    is_real, is_value = part < parts, column < VALUE
    wait_for_inputs(EARLY)
    for head in range(tl.program_id(1), tl.where(parts > 1, HEADS, 0), tl.num_programs(1)):
        at = partial + ((token * HEADS + head) * PARTS + part) * (VALUE + 4)
        weight = tl.load(at + VALUE, mask=is_real, other=-float("inf"))
        mask = is_real[:, None] & is_value[None, :]
        each = tl.load(at[:, None] + column[None, :], mask=mask, other=0.0)
        weight = tl.exp2(weight - tl.max(weight))
        merged = tl.sum(each * weight[:, None], axis=0) / tl.sum(weight)
        tl.store(out + (token * HEADS + head) * VALUE + column, merged, mask=is_value)


@triton.jit(do_not_specialize=["address"])
def copy_state(
    rows, slots, meta, address, SIZE: tl.constexpr, COLUMNS: tl.constexpr, WRITE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stored = cached(meta, address, rows) + tl.load(slots + row) * SIZE + column
    given, inside = rows + row * SIZE + column, column < SIZE
    if WRITE:
        tl.store(stored, tl.load(given, mask=inside), mask=inside)
    else:
        tl.store(given, tl.load(stored, mask=inside), mask=inside)
