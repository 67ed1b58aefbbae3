"""What our kernels and those of Liger and fla compute, in torch, rounding as transformers does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from constrained_gen.kernels.libraries import Function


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


def reference_for(forward: Function) -> Function | None:
    """The torch version of the `forward` of a Liger or fla module, found by its class's name."""
    owner = getattr(forward, "__qualname__", "").partition(".")[0]
    return _liger_rms_norm if owner.startswith("LigerRMSNorm") else _BY_CLASS.get(owner)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: None = None,
    activation: str | None = None,
) -> Tensor:
    """Older transformers writes this inline, and so has no torch function to fall back on."""
    channels, taps = weight.shape
    padded = functional.pad(x.to(weight.dtype), (taps - 1, 0))
    out = functional.conv1d(padded, weight[:, None], bias, groups=channels)
    return (out if activation is None else functional.silu(out)).to(x.dtype)


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """For custom models that imported the function after Liger had replaced it."""
    if unsqueeze_dim != 1 or cos.ndim != 3 or cos.shape[-1] != q.shape[-1]:
        raise RuntimeError("This use of Liger's RoPE has no torch version. Run it on a GPU.")
    return rope(q, k, cos, sin)


def _liger_rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    offset = getattr(self, "offset", 0.0)
    in_fp32 = getattr(self, "casting_mode", "llama") == "gemma"
    return rms_norm(hidden_states, self.weight, self.variance_epsilon, offset, in_fp32)


def _gated_rms_norm(
    self: Any,
    x: Tensor,
    g: Tensor,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x.float() + residual
    gate = g.float().sigmoid() if self.activation == "sigmoid" else functional.silu(g.float())
    # transformers 4.57 builds this module on the GPU, wherever the rest of the model is.
    weight = None if self.weight is None else self.weight.to(x.device)
    out = (rms_norm(total, weight, self.eps) * gate).to(x.dtype)
    if not prenorm:
        return out
    if residual is not None:
        return out, total.to(residual.dtype)
    return out, total.float() if residual_in_fp32 else total


def _layer_norm(self: Any, hidden_states: Tensor) -> Tensor:
    shape = self.weight.shape
    return functional.layer_norm(
        hidden_states, shape, self.weight, self.bias, self.variance_epsilon
    )


def _swiglu(self: Any, x: Tensor) -> Any:
    return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), "silu"))


def _geglu(self: Any, x: Tensor) -> Any:
    return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), "gelu_tanh"))


def _scaled_swiglu(self: Any, x: Tensor) -> Any:
    gate = self.gate_proj(x) * self.gate_multiplier
    return self.down_proj(gated(gate, self.up_proj(x), "silu")) * self.down_multiplier


def _joined_swiglu(self: Any, x: Tensor) -> Any:
    gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
    return self.down_proj(gated(gate, up, "silu"))


def _numbered_swiglu(self: Any, x: Tensor) -> Any:
    return self.w2(gated(self.w1(x), self.w3(x), "silu"))


def _experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tokens = hidden_states.flatten(0, -2)
    chosen, shares = top_k_index.flatten(0, -2), top_k_weights.flatten(0, -2)
    out = torch.zeros_like(tokens)
    for expert in sorted(set(chosen.flatten().tolist()) - {self.num_experts}):
        rows, ranks = torch.where(chosen == expert)
        gate, up = functional.linear(tokens[rows], self.gate_up_proj[expert]).chunk(2, dim=-1)
        answer = functional.linear(gated(gate, up, "silu"), self.down_proj[expert])
        out.index_add_(0, rows, (answer * shares[rows, ranks, None]).to(out.dtype))
    return out.view_as(hidden_states)


def _relu_squared(self: Any, x: Tensor) -> Tensor:
    return functional.relu(x).square()


_BY_CLASS: dict[str, Function] = {
    "FusedRMSNormGated": _gated_rms_norm,
    "LigerBlockSparseTop2MLP": _numbered_swiglu,
    "LigerExperts": _experts,
    "LigerFalconH1MLP": _scaled_swiglu,
    "LigerFalconH1SwiGLUMLP": _scaled_swiglu,
    "LigerGEGLUMLP": _geglu,
    "LigerHunyuanV1SwiGLUMLP": _swiglu,
    "LigerLayerNorm": _layer_norm,
    "LigerMLP": _swiglu,
    "LigerPhi3SwiGLUMLP": _joined_swiglu,
    "LigerQwen3MoeSwiGLUMLP": _swiglu,
    "LigerReLUSquared": _relu_squared,
    "LigerSwiGLUMLP": _swiglu,
    "LigerTiledGEGLUMLP": _geglu,
    "LigerTiledSwiGLUMLP": _swiglu,
}
