"""The gated delta net of Qwen3.5 over packed tokens, with its states updated in the cache.

A program takes whole segments, one token after another. Importing this file needs Triton.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from constrained_gen.kernels.attention.triton_backend import TritonAttention
from constrained_gen.kernels.attention.triton_kernels import cached
from constrained_gen.kernels.triton_ops import activated

_SEGMENTS = 64  # that run side by side
_CHANNELS, _TOKENS, _VALUES = 128, 16, 16  # of a program at a time


@triton.jit
def _span(ends, segment):
    """Empty after the last segment."""
    return tl.load(ends + segment - 1, mask=segment > 0, other=0), tl.load(ends + segment)


@triton.jit
def _inputs(x, state, start, at, channel, inside, WIDTH: tl.constexpr, KEPT: tl.constexpr):
    """A segment's inputs by their index in it. Those before its start are in the state."""
    new = tl.load(x + (start + at) * WIDTH + channel, mask=inside & (at >= 0), other=0.0)
    old = tl.load(state + channel * KEPT + KEPT + at, mask=inside & (at < 0), other=0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["address", "slots", "ends", "size"])
def _convolve(
    x,
    weight,
    out,
    address,
    like,
    slots,
    ends,
    size,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    line, is_channel = tl.arange(0, TOKENS)[:, None], channel < WIDTH
    for segment in range(tl.program_id(1), size, tl.num_programs(1)):
        start, end = _span(ends, segment)
        if end > start:
            state = cached(address, 0, like) + tl.load(slots + segment) * (WIDTH * KEPT)
            for first in range(0, end - start, TOKENS):
                at = first + line
                inside, total = (
                    is_channel & (at < end - start),
                    tl.zeros((TOKENS, CHANNELS), tl.float32),
                )
                for tap in tl.static_range(TAPS):
                    some = _inputs(
                        x, state, start, at + tap + 1 - TAPS, channel, inside, WIDTH, KEPT
                    )
                    total += some * tl.load(weight + channel * TAPS + tap, mask=is_channel)
                total = activated(total.to(out.dtype.element_ty).to(tl.float32), "silu")
                tl.store(out + (start + at) * WIDTH + channel, total, mask=inside)
            is_kept = is_channel & (line < KEPT)
            last = _inputs(
                x, state, start, end - start - KEPT + line, channel, is_kept, WIDTH, KEPT
            )
            tl.debug_barrier()
            tl.store(state + channel * KEPT + line, last, mask=is_kept)


@triton.jit(do_not_specialize=["address", "slots", "ends", "size"])
def _delta_rule(
    mixed,
    rates,
    strengths,
    log_decay,
    rate_bias,
    out,
    address,
    like,
    slots,
    ends,
    size,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A program holds some columns of one head's state."""
    head, part = tl.program_id(0) // (VALUE // VALUES), tl.program_id(0) % (VALUE // VALUES)
    row, column = tl.arange(0, KEY), part * VALUES + tl.arange(0, VALUES)
    of_query = mixed + head // (HEADS // KEY_HEADS) * KEY + row
    of_value = mixed + 2 * KEY_HEADS * KEY + head * VALUE + column
    width: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    decay, shift = -tl.exp(tl.load(log_decay + head).to(tl.float32)), tl.load(rate_bias + head)
    for segment in range(tl.program_id(1), size, tl.num_programs(1)):
        start, end = _span(ends, segment)
        if end > start:
            held = (
                cached(address, 0, like) + (tl.load(slots + segment) * HEADS + head) * KEY * VALUE
            )
            held += row[:, None] * VALUE + column[None, :]
            state = tl.load(held).to(tl.float32)
            for token in tl.range(start, end, num_stages=3):
                query = tl.load(of_query + token * width).to(tl.float32)
                key = tl.load(of_query + token * width + KEY_HEADS * KEY).to(tl.float32)
                value = tl.load(of_value + token * width).to(tl.float32)
                rate = tl.load(rates + token * HEADS + head).to(tl.float32) + shift
                strength = tl.sigmoid(tl.load(strengths + token * HEADS + head).to(tl.float32))
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                # Softplus. `1 + small` would round a slow decay away.
                small = tl.exp(-tl.abs(rate))
                rate = tl.maximum(rate, 0) + tl.where(small < 1e-4, small, tl.log(1 + small))
                state *= tl.exp(decay * rate)
                change = (value - tl.sum(state * key[:, None], 0)) * strength
                state += key[:, None] * change[None, :]
                found = tl.sum(state * query[:, None], 0)
                tl.store(out + (token * HEADS + head) * VALUE + column, found)
            tl.store(held, state)


@triton.jit
def _gated_norm(x, gate, weight, EPS: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    wide = tl.load(x + at).to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS)).to(x.dtype.element_ty)
    scaled = normed * tl.load(weight + tl.arange(0, WIDTH))
    tl.store(x + at, scaled * activated(tl.load(gate + at).to(tl.float32), "silu"))


def takes(layer: Any) -> bool:
    """The kernels read the weights of its convolution and its norm, so no adapter may wrap them."""
    conv, norm, sizes = layer.conv1d, layer.norm, (layer.head_k_dim, layer.head_v_dim)
    return (
        type(conv) is torch.nn.Conv1d
        and type(norm).__name__.endswith("RMSNormGated")
        and layer.activation == getattr(norm, "activation", "silu") == "silu"
        and conv.bias is None
        and layer.conv_kernel_size <= _TOKENS
        and all(size.bit_count() == 1 for size in sizes)
    )


def delta_net(layer: Any, projected: list[Tensor], paged: TritonAttention, index: int) -> Tensor:
    """All that the layer does between its projections. Its two states begin at `index`."""
    x, gate, strengths, rates = (one.contiguous() for one in projected)
    (size, width), heads, value = x.shape[-2:], layer.num_v_heads, layer.head_v_dim
    mixed, out = torch.empty_like(x), torch.zeros_like(gate)  # padding is never written

    def states(at: int) -> tuple[Any, ...]:
        address, spec = paged.state(at)
        like = x.new_empty(1, dtype=spec.dtype)
        return address, like, paged.field("state_slots"), paged.field("ends"), size

    segments, kept = min(size, _SEGMENTS), paged.state(index)[1].shape[-1]
    _convolve[(-(-width // _CHANNELS), segments)](
        *(x, layer.conv1d.weight.contiguous(), mixed, *states(index)),
        *(width, layer.conv_kernel_size, kept, _CHANNELS, _TOKENS),
        enable_fp_fusion=True,
    )
    values = min(value, _VALUES)
    _delta_rule[(heads * value // values, segments)](
        *(mixed, rates, strengths, layer.A_log, layer.dt_bias, out, *states(index + 1)),
        *(layer.num_k_heads, heads, layer.head_k_dim, value, values),
        num_warps=1,
        enable_fp_fusion=True,
    )
    _gated_norm[(size * heads,)](
        *(out, gate, layer.norm.weight, layer.layer_norm_epsilon, value),
        num_warps=1,
        enable_fp_fusion=True,
    )
    return out
