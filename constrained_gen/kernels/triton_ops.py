"""Our Triton kernels: `rms_norm`, `gated` and `rope` in `formulas`, and those of sampling.

They round where transformers rounds, write no input in place and have no backward pass. The
caller checks shapes and makes the tensors' device current. Importing this file needs Triton.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from constrained_gen.kernels.triton_launch import early_launch, wait_for_inputs

_ELEMENTS_PER_PROGRAM, _SCORES_PER_PROGRAM = 1024, 2048


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x_ptr,
    weight_ptr,
    out_ptr,
    rows,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE_IN_FP32: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    wait_for_inputs(EARLY)
    x = tl.load(x_ptr + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + EPS)
    if not SCALE_IN_FP32:
        normed = normed.to(x_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, normed * (weight + OFFSET), mask=inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, scale_in_fp32: bool) -> Tensor:
    x = x.contiguous()
    dtype = x.dtype
    if not scale_in_fp32 and weight.dtype != dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    out = torch.empty_like(x, dtype=dtype)
    width = x.shape[-1]
    rows = x.numel() // width
    columns = _power_of_two(width)
    together = max(_ELEMENTS_PER_PROGRAM // columns, 1)
    warps = min(max(columns // 512, 4), 16)
    _rms_norm[(-(-rows // together),)](
        x,
        weight.contiguous(),
        out,
        rows,
        eps,
        offset,
        scale_in_fp32,
        width,
        columns,
        together,
        num_warps=warps,
        **early_launch(x.device),
    )
    return out


@triton.jit
def activated(gate, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        active = gate / (1.0 + tl.exp(-gate))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
        active = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        active = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    return active


@triton.jit
def _gated(gate_ptr, up_ptr, out_ptr, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < count, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < count, other=0.0).to(tl.float32)
    active = activated(gate, ACTIVATION).to(out_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + at, active * up, mask=at < count)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    gate = gate.contiguous()
    out = torch.empty_like(gate)
    count = gate.numel()
    block = _ELEMENTS_PER_PROGRAM
    _gated[(-(-count // block),)](gate, up.contiguous(), out, count, activation, block)
    return out


@triton.jit
def _rotate(source, target, angles, token, head, column, HEADS: tl.constexpr, HALF: tl.constexpr):
    cos_low, cos_high, sin_low, sin_high = angles
    source, target = source + token * (HEADS * 2 * HALF), target + token * (HEADS * 2 * HALF)
    at, inside = head * (2 * HALF) + column, (head < HEADS) & (column < HALF)
    low = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + at + HALF, mask=inside, other=0.0).to(tl.float32)
    dtype: tl.constexpr = target.dtype.element_ty
    new_low = (low * cos_low).to(dtype).to(tl.float32) - (high * sin_low).to(dtype)
    new_high = (high * cos_high).to(dtype).to(tl.float32) + (low * sin_high).to(dtype)
    tl.store(target + at, new_low, mask=inside)
    tl.store(target + at + HALF, new_high, mask=inside)


@triton.jit(do_not_specialize=["positions"])
def _rope(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    positions,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    wait_for_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    # One row of angles serves the whole batch when all sequences have the same positions.
    angle = (tl.program_id(0) % positions).to(tl.int64) * (2 * HALF) + column
    cos_low = tl.load(cos_ptr + angle, mask=column < HALF).to(tl.float32)
    cos_high = tl.load(cos_ptr + angle + HALF, mask=column < HALF).to(tl.float32)
    sin_low = tl.load(sin_ptr + angle, mask=column < HALF).to(tl.float32)
    sin_high = tl.load(sin_ptr + angle + HALF, mask=column < HALF).to(tl.float32)
    angles = cos_low, cos_high, sin_low, sin_high

    # The first programs of a token rotate its query heads, the others its key heads. Each branch
    # does its own work, since AMD's compiler fails on a choice between two pointers.
    q_programs: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    if tl.program_id(1) < q_programs:
        _rotate(q_ptr, q_out_ptr, angles, token, head, column, Q_HEADS, HALF)
    else:
        _rotate(k_ptr, k_out_ptr, angles, token, head - q_programs * HEADS, column, K_HEADS, HALF)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = _token_major(q), _token_major(k)
    dtype = q.dtype if q.dtype == cos.dtype else torch.promote_types(q.dtype, cos.dtype)
    q_out, k_out = torch.empty_like(q, dtype=dtype), torch.empty_like(k, dtype=dtype)
    batch, q_heads, tokens, width = q.shape
    k_heads = k.shape[1]
    columns = _power_of_two(width // 2)
    heads = max(_ELEMENTS_PER_PROGRAM // columns, 1)
    _rope[(batch * tokens, -(-q_heads // heads) - (-k_heads // heads))](
        q,
        k,
        cos.contiguous(),
        sin.contiguous(),
        q_out,
        k_out,
        cos.shape[0] * tokens,
        q_heads,
        k_heads,
        width // 2,
        heads,
        columns,
        # A fused multiply-add would skip the rounding of one of the two products.
        enable_fp_fusion=False,
        **early_launch(q.device),
    )
    return q_out, k_out


def _token_major(x: Tensor) -> Tensor:
    """`x` laid out as attention's projections leave it: all heads of a token together."""
    _, heads, tokens, width = x.shape
    if x.stride() == (tokens * heads * width, width, heads * width, 1):
        return x
    if tokens == 1:
        return x.contiguous()
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _power_of_two(least: int) -> int:
    # triton.next_power_of_2 takes microseconds, which count in eager decoding.
    return 1 << (least - 1).bit_length()


@triton.jit
def _noise(seed, column):
    uniform = tl.rand(seed, column) + 2e-10
    # Small values decide the draw, and there `1 - uniform` would round them away.
    return tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))


@triton.jit
def _exponential(seeds, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    seed = tl.load(seeds + row)
    value = tl.where(seed < 0, 1.0, _noise(seed, column))
    tl.store(out + row * WIDTH + column, value, mask=column < WIDTH)


def exponential(seeds: Tensor, width: int) -> Tensor:
    """A row of `width` draws from the exponential distribution for each seed; 1 if negative."""
    out = torch.empty((len(seeds), width), dtype=torch.float32, device=seeds.device)
    _exponential[(len(seeds), -(-width // _ELEMENTS_PER_PROGRAM))](
        seeds, out, width, _ELEMENTS_PER_PROGRAM, enable_fp_fusion=True
    )
    return out


@triton.jit
def _ordered(score):
    """An integer that sorts as the float32 does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit(do_not_specialize=["stride"])
def _gumbel_max(
    scores, temperatures, noise, picks, stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    key = tl.load(scores + row * WIDTH + column, mask=column < WIDTH, other=-float("inf"))
    key = tl.where(key == key, key.to(tl.float32), float("inf"))
    temperature = tl.load(temperatures + row * stride)
    # The noise is nearly all of the work, and a block that is banned whole needs none.
    if (temperature > 0) & (tl.max(key) > -float("inf")):
        if noise.dtype.element_ty == tl.int64:
            drawn = _noise(tl.load(noise + row), column)
        else:
            drawn = tl.load(noise + row * WIDTH + column, mask=column < WIDTH, other=1.0)
        key = key / temperature - tl.log(drawn)
    best = tl.max(key)
    token = tl.min(tl.where(key == best, column, WIDTH))
    token = tl.where(tl.abs(best) < float("inf"), token, -1)
    # A row's programs find their best by a positive number, and the last to end unpacks it.
    packed = ((_ordered(best) + 2**31) << 31) + (2**30 - token)
    highest, ended = picks + row + tl.num_programs(0), picks + row + 2 * tl.num_programs(0)
    tl.atomic_max(highest, packed)
    if tl.atomic_add(ended, 1) == tl.num_programs(1) - 1:
        tl.store(picks + row, 2**30 - (tl.atomic_max(highest, 0) & 0x7FFFFFFF))


def gumbel_max(scores: Tensor, temperatures: Tensor, noise: Tensor) -> Tensor:
    """A sample of each row. `noise` is that of `exponential`, or its seeds, to spare storing it.

    A temperature of 0 is greedy. A row gives -1 if it holds NaN or infinity, or only `-inf`.
    """
    rows, width = scores.shape
    picks = scores.new_zeros(3 * rows, dtype=torch.int64)
    _gumbel_max[rows, -(-width // _SCORES_PER_PROGRAM)](
        *(scores.contiguous(), temperatures, noise.contiguous(), picks),
        *(temperatures.stride(0), width, _SCORES_PER_PROGRAM),
        enable_fp_fusion=True,
    )
    return picks[:rows]


@triton.jit
def _sort_keys(scores, column, WIDTH: tl.constexpr):
    """Integers that sort as the scores do, with NaN highest, and the first of equals higher."""
    score = tl.load(scores + column, mask=column < WIDTH, other=-float("inf")).to(tl.float32)
    return (_ordered(tl.where(score == score, score, float("inf"))) << 32) - column


@triton.jit(do_not_specialize=["count"])
def _top_scores(
    scores,
    best,
    tokens,
    totals,
    count,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Tokens are dealt into groups, and a group is read again only when its best has been taken."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * WIDTH
    tile = tl.arange(0, 8)[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
    keys = tl.full((GROUPS,), -(2**63), tl.int64)
    for start in range(0, WIDTH, 8 * GROUPS):
        keys = tl.maximum(keys, tl.max(_sort_keys(scores, start + tile, WIDTH), axis=0))

    top = tl.load(scores + (-tl.max(keys) & 0x7FFFFFFF)).to(tl.float32)
    odds = tl.zeros((GROUPS,), tl.float32)
    for start in range(0, WIDTH, 8 * GROUPS):
        some = tl.load(scores + start + tile, mask=start + tile < WIDTH, other=-float("inf"))
        odds += tl.sum(tl.exp(some.to(tl.float32) - top), axis=0)
    tl.store(totals + row, top + tl.log(tl.sum(odds)))

    for rank in range(count):
        key = tl.max(keys)
        token = -key & 0x7FFFFFFF
        tl.store(tokens + row * count + rank, token)
        tl.store(best + row * count + rank, tl.load(scores + token))
        group = _sort_keys(scores, token % GROUPS + GROUPS * tl.arange(0, SIZE), WIDTH)
        keys = tl.where(keys == key, tl.max(tl.where(group < key, group, -(2**63))), keys)


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`topk`, which reads a wide row many times; and a column of each row's `logsumexp`."""
    rows, width = scores.shape
    best, tokens = (
        scores.new_empty((rows, count), dtype=one) for one in (scores.dtype, torch.int64)
    )
    totals = scores.new_empty((rows, 1), dtype=torch.float32)
    size = _power_of_two(-(-width // _ELEMENTS_PER_PROGRAM))
    _top_scores[(rows,)](
        *(scores.contiguous(), best, tokens, totals, count, width, _ELEMENTS_PER_PROGRAM, size),
        enable_fp_fusion=True,
    )
    return best, tokens, totals
