"""What the fused kernels compute, in plain torch, rounding where transformers rounds."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, scale_in_fp32: bool = False
) -> Tensor:
    """Llama rounds before it scales by `offset + weight`; Gemma scales in float32."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if scale_in_fp32:
        return (normed * (offset + weight.float())).to(x.dtype)
    return (weight + offset if offset else weight) * normed.to(x.dtype)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `k` are (batch, heads, tokens, width); `cos` and `sin` lack the heads."""

    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]

    return rotated(q), rotated(k)
