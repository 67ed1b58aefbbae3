"""Linear layers and experts over few tokens, whose time is that of reading the weights.

One launch serves up to four layers with the same input, wherever their weights lie, and may take
the activation or the residual after them. Importing this file needs Triton.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from constrained_gen.kernels.triton_launch import early_launch, limits_of, wait_for_inputs
from constrained_gen.kernels.triton_ops import activated

MOST_EXPERT_TOKENS = 128  # since each expert that is used multiplies them all


class Tiles(NamedTuple):
    tokens: int  # of a program
    features: int  # of its output
    parts: int  # of the sum, that its warps take side by side
    depth: int  # of a part, in a turn of the loop
    stages: int  # of loads

    def stages_on(self, device: torch.device, is_gated: bool) -> int:
        """As many as fit."""
        size = 2 * self.parts * self.depth * (self.tokens + self.features * (1 + is_gated))
        limits = limits_of(device)
        return min(limits.stages(self.stages), limits.shared_memory // size)


@triton.jit
def _product(
    of_x,
    weight,
    up_weight,
    feature,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    bias=None,
):
    """Features by tokens, rounded as torch would. The matrix units want the larger side first."""
    dtype: tl.constexpr = weight.dtype.element_ty
    total = tl.zeros((feature.shape[0], of_x.shape[0]), tl.float32)
    at = feature[:, None] * K + tl.arange(0, DEPTH)[None, :]
    of_x = of_x[None, :] + tl.arange(0, DEPTH)[:, None]
    if PARTS > 1:
        first = tl.arange(0, PARTS)[:, None, None] * DEPTH
        at, of_x = at[None, :, :] + first, of_x[None, :, :] + first
        total = tl.zeros((PARTS, total.shape[0], total.shape[1]), tl.float32)
    up = total
    for start in range(0, K, PARTS * DEPTH):
        some = tl.load(of_x + start)
        total = tl.dot(tl.load(weight + at + start), some, total)
        if ACTIVATION is not None:
            up = tl.dot(tl.load(up_weight + at + start), some, up)
    if PARTS > 1:
        total, up = tl.sum(total, 0), tl.sum(up, 0)
    if bias is not None:
        total += tl.load(bias + feature)[:, None]
    total = total.to(dtype)
    if ACTIVATION is not None:
        total = activated(total.to(tl.float32), ACTIVATION).to(dtype) * up.to(dtype)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x,
    out,
    residual,
    weight,
    weight_1,
    weight_2,
    weight_3,
    bias,
    bias_1,
    bias_2,
    bias_3,
    tokens,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    N3: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    first, width, before = tl.program_id(1) * FEATURES, N0, 0
    if N1 > 0 and first >= N0:
        weight, width, before = weight_1, N1, N0
        if bias is not None:
            bias = bias_1
    if N2 > 0 and first >= N0 + N1:
        weight, width, before = weight_2, N2, N0 + N1
        if bias is not None:
            bias = bias_2
    if N3 > 0 and first >= N0 + N1 + N2:
        weight, width, before = weight_3, N3, N0 + N1 + N2
        if bias is not None:
            bias = bias_3
    feature = first - before + tl.arange(0, FEATURES)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    wait_for_inputs(EARLY)
    of_x = x + tl.minimum(token, tokens - 1) * K
    found = _product(of_x, weight, weight_1, feature, K, ACTIVATION, PARTS, DEPTH, bias)
    at, is_real = token[None, :] * width + feature[:, None], token[None, :] < tokens
    if residual is not None:
        found += tl.load(residual + at, mask=is_real)
    tl.store(out + before * tokens + at, found, mask=is_real)


@triton.jit(do_not_specialize=["tokens"])
def _expert(
    x,
    out,
    weights,
    choices,
    shares,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    CHOSEN: tl.constexpr,
    RANKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """With an activation, an expert's gate and up projections; else its down projection.

    `out` has a row for each of a token's choices.
    """
    expert, token, rank = tl.program_id(1), tl.arange(0, TOKENS), tl.arange(0, RANKS)[None, :]
    is_real = (token[:, None] < tokens) & (rank < CHOSEN)
    chosen = tl.load(choices + token[:, None] * CHOSEN + rank, mask=is_real, other=-1)
    row = tl.max(tl.where(chosen == expert, token[:, None] * CHOSEN + rank, -1), 1)
    if tl.max(row) >= 0:
        feature = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
        own = tl.where(row >= 0, row, tl.max(row))  # other tokens read a row that was written
        if ACTIVATION is not None:
            weight, of_x = weights + expert.to(tl.int64) * (2 * N * K), x + own // CHOSEN * K
        else:
            weight, of_x = weights + expert.to(tl.int64) * (N * K), x + own * K
        found = _product(of_x, weight, weight + N * K, feature, K, ACTIVATION, 1, DEPTH)
        if ACTIVATION is None:
            found *= tl.load(shares + own)[None, :]
        tl.store(out + row[None, :] * N + feature[:, None], found, mask=row[None, :] >= 0)


def takes(weights: Sequence[Tensor]) -> bool:
    """Whether they are in half precision, and the kernels' tiles divide them."""
    first = weights[0]
    if not limits_of(first.device).has_matrix_units:
        return False
    return first.dtype in (torch.bfloat16, torch.float16) and all(
        type(one) is nn.Parameter
        and (one.dtype, one.is_contiguous()) == (first.dtype, True)
        and not (one.shape[-2] % 16 or one.shape[-1] % 64)
        for one in weights
    )


def linear(
    x: Tensor,
    layers: Sequence[nn.Linear],
    activation: str | None = None,
    residual: Tensor | None = None,
) -> list[Tensor] | None:
    """Each layer's output; None for so many tokens that cuBLAS is faster.

    With an `activation`, two layers without a bias give one output, that of `formulas.gated`.
    """
    depth, widths = x.shape[-1], [one.out_features for one in layers[: 1 if activation else None]]
    tokens = x.numel() // depth
    tiles = _tiles(tokens, widths, depth, len(layers))
    if tiles is None or not (stages := tiles.stages_on(x.device, bool(activation))):
        return None
    out, four = x.new_empty(tokens * sum(widths)), [*layers, *layers[:1] * 3][:4]
    _linear[(-(-tokens // tiles.tokens), sum(widths) // tiles.features)](
        *(x.contiguous(), out, residual, *(one.weight for one in four), *(o.bias for o in four)),
        *(tokens, *(*widths, 0, 0, 0)[:4], depth, activation, *tiles[:4]),
        num_warps=tiles.parts if tiles.parts > 1 else 4,
        num_stages=stages,
        enable_fp_fusion=True,
        **early_launch(x.device),
    )
    each = out.split([tokens * width for width in widths])
    return [one.view(*x.shape[:-1], -1) for one in each]


def experts(
    x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, shares: Tensor, activation: str
) -> Tensor:
    """The sum of each token's chosen experts, which all differ, weighted by its `shares`."""
    (tokens, chosen), x = choices.shape, x.contiguous()
    tiles = Tiles(max(triton.next_power_of_2(tokens), 16), 64, 1, 64, 4)
    given = choices.contiguous(), shares.contiguous(), tokens
    for weights, own in ((gate_up, activation), (down, None)):
        width, depth = weights.shape[1] // (2 if own else 1), weights.shape[2]
        out = x.new_empty((tokens, chosen, width))
        _expert[(width // tiles.features, len(weights))](
            *(x, out, weights, *given, width, depth, chosen, triton.next_power_of_2(chosen), own),
            *(tiles.tokens, tiles.features, tiles.depth),
            num_stages=tiles.stages_on(x.device, True),
            enable_fp_fusion=True,
        )
        x = out
    return x.sum(1)


def _tiles(tokens: int, widths: list[int], depth: int, layers: int) -> Tiles | None:
    """Tuned on an H200. The more layers share a launch, the more tokens it pays for."""
    padded = max(triton.next_power_of_2(tokens), 16)
    is_wide = sum(widths) >= 2048 and not (any(one % 64 for one in widths) or depth % 128)
    if layers > 1 and is_wide:
        if tokens <= 64:
            return Tiles(padded, 64, 1, 128, 3 if layers == 2 else 6)
        most = 128 if layers == 2 else 256
        return Tiles(128, 64, 1, 64, 6 if tokens <= 128 else 4) if tokens <= most else None
    # Few features need small tiles, for every multiprocessor to have one.
    step = next(one for one in (128, 64, 32, 16) if not depth % (4 * one))
    return (
        Tiles(16, 16, 4, step, 4 if layers == 1 else 3)
        if tokens <= (64 if layers > 2 else 16)
        else None
    )
