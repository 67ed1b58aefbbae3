"""The kernels of `triton_backend`. Importing this file needs Triton.

They find the cache by addresses in `meta`, the pass's one array of integers. So a CUDA graph holds
no address of the cache, and serves any cache of the same layout.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

import triton
import triton.language as tl

from constrained_gen.kernels.triton_launch import let_next_start, wait_for_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
_PLACES = ("address", "positions", "lasts", "split", "tables", "tiles")  # in `meta`


@triton.jit
def cached(meta, at, like):
    return tl.multiple_of(tl.load(meta + at).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _rotated(heads, cos, sin, column, mask, HEAD: tl.constexpr):
    """One token's heads after RoPE."""
    feature = column % HEAD
    other = column // HEAD * HEAD + (feature + HEAD // 2) % HEAD
    run: tl.constexpr = (HEAD // 2) & -(HEAD // 2)  # features that can be read at once
    other = tl.max_contiguous(tl.multiple_of(other, run), run)
    own, other = tl.load(heads + column, mask=mask), tl.load(heads + other, mask=mask)
    other = tl.where(feature < HEAD // 2, -other, other)
    return own * tl.load(cos + feature) + other * tl.load(sin + feature)


@triton.jit(do_not_specialize=["address", "positions", "tables"])
def store_kv(
    query,
    key,
    value,
    cos,
    sin,
    new_query,
    meta,
    address,
    positions,
    tables,
    query_stride,
    key_stride,
    value_stride,
    HEAD: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Given angles, it rotates a token's keys, and its further programs rotate the queries."""
    token, part, column = tl.program_id(0).to(tl.int64), tl.program_id(1) - 1, tl.arange(0, COLUMNS)
    is_key, is_value = column < KEY, column < VALUE
    if cos is not None:
        cos, sin = cos + token * HEAD, sin + token * HEAD
    if part < 0:
        position = tl.load(meta + positions + token)
        block = tl.load(meta + tl.load(meta + tables + token) + position // PAGE)
        slot = block * PAGE + position % PAGE
        keys, values = cached(meta, address, key), cached(meta, address + 1, value)
        wait_for_inputs(EARLY)
        new_value = tl.load(value + token * value_stride + column, mask=is_value)
        if cos is None:
            new_key = tl.load(key + token * key_stride + column, mask=is_key)
        else:
            new_key = _rotated(key + token * key_stride, cos, sin, column, is_key, HEAD)
        tl.store(keys + slot * KEY + column, new_key, mask=is_key)
        tl.store(values + slot * VALUE + column, new_value, mask=is_value)
    elif cos is not None:
        wait_for_inputs(EARLY)
        heads = _rotated(query + token * query_stride + part * KEY, cos, sin, column, is_key, HEAD)
        at = (token * (tl.num_programs(1) - 1) + part) * KEY + column
        tl.store(new_query + at, heads, mask=is_key)


@triton.jit(do_not_specialize=[*_PLACES, "results", "is_second", "window"])
def attend(
    query,
    out,
    partial,
    sinks,
    slopes,
    meta,
    address,
    positions,
    lasts,
    split,
    tables,
    tiles,
    results,
    is_second,
    window,
    query_stride,
    scale,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    ALIBI: tl.constexpr,
    WINDOWED: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program takes a tile of tokens, with `HEADS` of the heads that share a key head.

    A wide tile with a shared prefix holds many sequences' tokens, and attends to that prefix alone.
    Their narrow tiles merge its result with their own. Only for that do they wait, if their launch
    `is_second`. So they start while the last wide tiles are still running.

    `partial` has so many `results` for each token and head: the prefix's, and then each part's.
    """
    head, tile = tl.program_id(0) % KV_HEADS, meta + tiles + tl.program_id(0) // KV_HEADS * 4
    start, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    shared, part = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    if count > 0:
        parts = tl.load(meta + split + start).to(tl.int32)
        table = meta + tl.load(meta + tables + start)
        keys, values = cached(meta, address, query), cached(meta, address + 1, query)
        line = tl.arange(0, LINES)
        real, member = line // HEADS < count, line % HEADS
        if HEADS < SHARING:
            member += tl.program_id(1) * HEADS
            real, member = real & (member < SHARING), tl.minimum(member, SHARING - 1)
        token = start + tl.minimum(line // HEADS, count - 1)
        own_head = head * SHARING + member
        position = tl.load(meta + positions + token).to(tl.int32)
        last = tl.load(meta + lasts + token).to(tl.int32)
        if not WINDOWED:
            first = position * 0
        elif CHUNKED:
            first = position - position % window
        else:
            first = tl.maximum(position - window + 1, 0)
        lowest, end = tl.min(first), tl.max(last) + 1
        # Under a window, each sequence sees its own part of the prefix.
        if WIDE:
            end = tl.where(shared > 0, shared * (not WINDOWED), end)
            last, parts = tl.minimum(last, end - 1), tl.where(shared > 0, 1, parts)
        else:
            shared *= not WINDOWED
            lowest = tl.maximum(lowest, shared)
        begin = lowest - lowest % PAGE
        share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), parts), KEYS) * KEYS
        begin += part * share
        end = tl.minimum(begin + share, end)

        key_column, value_column = tl.arange(0, KEY_COLUMNS), tl.arange(0, VALUE_COLUMNS)
        at = (token * query_stride + own_head * KEY)[:, None] + key_column[None, :]
        is_key = key_column[None, :] < KEY
        if is_second == 0:
            wait_for_inputs(EARLY)
        let_next_start(EARLY and WIDE)
        q = tl.load(query + at, mask=is_key, other=0.0, cache_modifier=".cg")
        # Not -inf, which would give NaN for a part with no keys.
        top = tl.full((LINES,), -1e30, tl.float32)
        total = tl.zeros((LINES,), tl.float32)
        if SINKS:
            has_sink = (part == 0) & ((shared == 0) | WIDE)
            top = tl.where(has_sink, tl.load(sinks + own_head).to(tl.float32) * LOG2_E, top)
            total = tl.where(has_sink, total + 1.0, total)
        found = tl.zeros((LINES, VALUE_COLUMNS), tl.float32)
        output_row = token * (KV_HEADS * SHARING) + own_head
        is_value = value_column[None, :] < VALUE
        is_whole: tl.constexpr = KEY == KEY_COLUMNS and VALUE == VALUE_COLUMNS
        # A wide tile's keys up to `edge` are seen by all its tokens, and get a loop with no mask.
        has_unmasked: tl.constexpr = WIDE and not WINDOWED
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
                k = tl.load(key_at) if is_whole else tl.load(key_at, mask=is_key, other=0.0)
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
                if WINDOWED:
                    scores = tl.where(seen[None, :] >= first[:, None], scores, -float("inf"))
                new_top = tl.maximum(top, tl.max(scores, axis=1) * to_log2)
                shares, kept = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
                total = total * kept + tl.sum(shares, axis=1)
                # Loaded only now, so that with one stage they can take the keys' shared memory.
                v = tl.load(value_at) if is_whole else tl.load(value_at, mask=is_value, other=0.0)
                found = tl.dot(shares.to(v.dtype), v, found * kept[:, None], input_precision="ieee")
                top = new_top

        wait_for_inputs(EARLY and not WIDE)
        # Results are followed by the logarithm of their weight.
        begun = partial + output_row * results * (VALUE + 4)
        if not WIDE:  # noqa: SIM102
            if (shared > 0) & (part == 0):
                weight = tl.load(begun + VALUE)
                other = tl.load(begun[:, None] + value_column[None, :], mask=is_value, other=0.0)
                new_top = tl.maximum(top, weight)
                kept, weight, top = tl.exp2(top - new_top), tl.exp2(weight - new_top), new_top
                found = found * kept[:, None] + other * weight[:, None]
                total = total * kept + weight
        total = tl.maximum(total, 1e-30)
        found = found / total[:, None]
        stored = real[:, None] & is_value
        if (parts > 1) | ((shared > 0) & WIDE):
            # One tensor holds both, since AMD's compiler aborts on a choice between two pointers.
            own = begun + tl.where(parts > 1, 1 + part, 0) * (VALUE + 4)
            tl.store(own[:, None] + value_column[None, :], found, mask=stored)
            tl.store(own + VALUE, top + tl.log2(total), mask=real)
        else:
            tl.store(out + output_row[:, None] * VALUE + value_column[None, :], found, mask=stored)
    else:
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
        at = partial + ((token * HEADS + head) * (1 + PARTS) + 1 + part) * (VALUE + 4)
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
