"""Runs our kernels on the calls that they are right for, and returns None for all others."""

from __future__ import annotations

import importlib.util
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.kernels import formulas
from constrained_gen.kernels.guard.routing import call_on
from constrained_gen.kernels.libraries import triton_device_type

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Subclasses (sharded, quantized or fake tensors) do not keep their values at their data pointer.
_TENSOR_TYPES = (Tensor, nn.Parameter)
_WIDEST_NORM = 32768


class Launcher:
    """Launches our kernels on the calls that they support, and returns None for all others.

    `ops` is `triton_ops`. Where Triton cannot run, `formulas` takes its place in comparisons.
    """

    def __init__(self, ops: ModuleType, device_type: str | None):
        self._ops = ops
        self.device_type = device_type

    @classmethod
    def for_this_machine(cls) -> Launcher:
        device_type = triton_device_type()
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if device_type is None and interpreted and importlib.util.find_spec("triton"):
            device_type = "cpu"
        if device_type is None:
            return cls(formulas, None)
        from constrained_gen.kernels.fused import triton_ops

        return cls(triton_ops, device_type)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, offset: float, scale_in_fp32: bool
    ) -> Any:
        if self._takes(x, weight) and weight.shape == x.shape[-1:] <= (_WIDEST_NORM,):
            return call_on(
                x.device, self._ops.rms_norm, (x, weight, eps, offset, scale_in_fp32), {}
            )
        return None

    def gated(self, gate: Tensor, up: Tensor, activation: str) -> Any:
        if self._takes(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype:
            return call_on(gate.device, self._ops.gated, (gate, up, activation), {})
        return None

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if not self._takes(q, k, cos, sin) or q.ndim != 4 or k.ndim != 4:
            return None
        batch, _, tokens, width = q.shape
        if (
            width % 2 == 0
            and k.shape == (batch, k.shape[1], tokens, width)
            and cos.shape == sin.shape in ((1, tokens, width), (batch, tokens, width))
            and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
        ):
            return call_on(q.device, self._ops.rope, (q, k, cos, sin), {})
        return None

    def _takes(self, *tensors: Tensor) -> bool:
        # A tracer would not see the launch; torch.compile fuses the reference by itself.
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return False
        if torch._C._are_functorch_transforms_active():
            return False
        device = tensors[0].device
        recording = torch.is_grad_enabled()
        for tensor in tensors:
            if (
                type(tensor) not in _TENSOR_TYPES
                or tensor.device != device
                or tensor.dtype not in _DTYPES
                or (recording and tensor.requires_grad)
            ):
                return False
        return device.type == self.device_type and tensors[0].numel() > 0
