"""The three fused forwards, and how each is put beside its reference for a comparison."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from constrained_gen.kernels import rebinding
from constrained_gen.kernels.copies import detached_copy
from constrained_gen.kernels.forwards import Function
from constrained_gen.kernels.fused.families import Family, activation_of, family_of
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.kernels.guard.sites import torch_version

#: Makes a random tensor of the given shape, on the device and in the type under test.
Draw = Callable[..., Tensor]
_ROPE = "apply_rotary_pos_emb"


class NoKernel(Exception):
    """No kernel fits the module; the message says why."""


class Fusion(Protocol):
    kernel: str

    def forward(self, launcher: Launcher) -> Function:
        """A forward that uses the kernel when the launcher takes the call, and torch when not."""

    def outputs(self, launcher: Launcher, draw: Draw) -> tuple[Any, Any]:
        """The kernel's and the module's own answer to random inputs and weights.

        The real weights may be offloaded or quantized, and a norm's may be all ones.
        """


def fusion_for(module: nn.Module) -> Fusion | None:
    """None for the parts of a known family that have nothing to fuse."""
    family = family_of(module)
    if family is None:
        raise NoKernel("not a known class")
    role = type(module).__name__.removeprefix(family.prefix)
    if role == "RMSNorm":
        return _Norm(module, family)
    if role == "MLP":
        return _GatedMLP(module)
    return _Rotary(module) if role == "Attention" else None


class _Norm:
    kernel = "RMSNorm"

    def __init__(self, module: Any, family: Family):
        self._module, self._family = module, family

    def forward(self, launcher: Launcher) -> Function:
        reference = type(self._module).forward
        eps, offset, in_fp32 = self._family.eps, self._family.offset, self._family.scale_in_fp32

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                out = launcher.rms_norm(args[0], self.weight, getattr(self, eps), offset, in_fp32)
                if out is not None:
                    return out
            return reference(self, *args, **kwargs)

        return forward

    def outputs(self, launcher: Launcher, draw: Draw) -> tuple[Any, Any]:
        norm, family = detached_copy(self._module), self._family
        width = norm.weight.shape[-1]
        weight = norm.weight = nn.Parameter(draw(width))
        # Epsilon only matters in rows of small values.
        x = torch.cat([draw(1, 3, width), draw(1, 3, width) * 1e-3])
        eps = getattr(norm, family.eps)
        fused = launcher.rms_norm(x, weight, eps, family.offset, family.scale_in_fp32)
        return fused, type(norm).forward(norm, x)


class _GatedMLP:
    def __init__(self, module: Any):
        activation = activation_of(module.act_fn)
        if activation is None:
            raise NoKernel(f"no kernel for the activation {type(module.act_fn).__name__}")
        self._module, self._activation = module, activation
        self.kernel = "SwiGLU" if activation == "silu" else "GeGLU"

    def forward(self, launcher: Launcher) -> Function:
        activation, act_type = self._activation, type(self._module.act_fn)

        def forward(self: Any, x: Tensor) -> Any:
            gate, up, act = self.gate_proj(x), self.up_proj(x), self.act_fn
            out = None
            # Whoever has hooked or replaced the activation expects it to be called.
            if type(act) is act_type and not act._forward_hooks and not act._forward_pre_hooks:
                out = launcher.gated(gate, up, activation)
            return self.down_proj(act(gate) * up if out is None else out)

        return forward

    def outputs(self, launcher: Launcher, draw: Draw) -> tuple[Any, Any]:
        mlp = detached_copy(self._module)
        mlp.act_fn = detached_copy(mlp.act_fn)
        x, gate, up, down = draw(2, 3, 176), draw(176) * 2, draw(176), draw(176)
        mlp.gate_proj, mlp.up_proj, mlp.down_proj = _Scale(gate), _Scale(up), _Scale(down)
        fused = launcher.gated(x * gate, x * up, self._activation)
        return None if fused is None else fused * down, type(mlp).forward(mlp, x)


class _Scale(nn.Module):
    """Takes the place of a projection, whose own rounding is not under test."""

    def __init__(self, factors: Tensor):
        super().__init__()
        self.factors = factors

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors


class _Rotary:
    kernel = "RoPE"

    def __init__(self, module: Any):
        self._module = module
        self._forward = type(module).forward
        reference = None
        if isinstance(self._forward, FunctionType):
            self._body = rebinding.body_of(self._forward)
            if _ROPE in self._body.__code__.co_names:
                reference = torch_version(_ROPE, self._body)
        if reference is None:
            raise NoKernel(f"its forward does not call a known {_ROPE}")
        self._reference = reference

    def forward(self, launcher: Launcher) -> Function:
        reference = self._reference

        def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
            out = launcher.rope(*args) if len(args) == 4 and not kwargs else None
            return reference(*args, **kwargs) if out is None else out

        namespace = rebinding.private_globals(self._body)
        namespace[_ROPE] = apply_rotary_pos_emb
        return rebinding.rebound(self._forward, namespace)

    def outputs(self, launcher: Launcher, draw: Draw) -> tuple[Any, Any]:
        config, width = self._module.config, self._module.head_dim
        q = draw(2, 3, config.num_attention_heads, width).transpose(1, 2)
        k = draw(2, 3, config.num_key_value_heads, width).transpose(1, 2)
        cos, sin = draw(2, 3, width), draw(2, 3, width)
        return launcher.rope(q, k, cos, sin), self._reference(q, k, cos, sin)
