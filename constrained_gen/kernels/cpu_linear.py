"""Linear layers on the CPU, by the kernels of torch that suit a pass of few tokens.

`nn.Linear` reorders its weight for oneDNN at every call, and torchao converts its int8 weight at
every call unless the model is compiled. With few tokens, either takes longer than the product.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Linear = Callable[[Tensor], Tensor]

_USUAL_TOKENS = 16  # oneDNN chooses a layout for so many
_FEW_TOKENS = 48  # up to which converting int8 weights as they are read beats converting them first
_CHUNK_TOKENS = 256  # at once, so that their sums stay in the CPU's cache
_BASE = 128  # without VNNI, pairs of products are added in 16 bits, which 256 could overflow
_ZERO, _TOP = 64, 63  # the digit that stands for 0, and the largest value of a digit


def has_instructions(name: str) -> bool:
    """Those of x86, such as "avx2"."""
    return bool(getattr(torch.cpu, f"_is_{name}_supported", bool)())


def is_int8(weight: Any) -> bool:
    """Whether torchao holds it in int8, with a scale for each row, and leaves inputs unrounded."""
    if type(weight).__name__ != "Int8Tensor" or weight.ndim != 2:
        return False
    is_symmetric = weight.zero_point is None or not weight.zero_point.any()
    keeps_inputs = weight.act_quant_kwargs is None and weight.act_pre_scale is None
    return is_symmetric and keeps_inputs and weight.scale.shape == (len(weight), 1)


def can_pack(weight: Tensor) -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    is_native = weight.dtype == torch.bfloat16 and has_instructions("avx512_bf16")
    is_float = type(weight) is nn.Parameter and (is_native or weight.dtype == torch.float32)
    return torch.backends.mkldnn.is_available() and (is_float or is_int8(weight))


def packed(layers: Sequence[Any]) -> Linear:
    """Their outputs side by side, from one copy of their weights in oneDNN's layout."""
    weights = [layer.weight for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if is_int8(weights[0]):
        scale = torch.cat([one.scale for one in weights]).flatten().float()
        return _PackedInt8(torch.cat([one.qdata for one in weights]), scale, bias)
    joined = torch.cat(weights) if weights[1:] else weights[0].detach()
    copy = torch.ops.mkldnn._reorder_linear_weight(joined, _USUAL_TOKENS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, copy, bias, "none", [], "")


def unpacked_int8(weight: Any, bias: Tensor | None) -> Linear | None:
    # torch's kernel reads whole vectors, and would run past the end of other rows.
    if not is_int8(weight) or weight.shape[1] % 32:
        return None
    return partial(_int8_linear, weight.qdata, weight.scale.flatten().bfloat16(), bias)


def _int8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if 0 < len(rows) <= _FEW_TOKENS:  # x86 has vector code for bfloat16 alone
        found = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), weight, scale)
    else:
        found = (rows.float() @ weight.float().T).mul_(scale)
    return _as_output(found, bias, x)


class _PackedInt8:
    """Multiplies in integers, and gives each input two digits of 7 bits.

    Inputs that are rounded to one byte, as is usual, change the logits far more than the weights'
    own rounding does. With few tokens the second digit costs little, as each weight is read once.
    """

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None):
        copy = torch.ops.onednn.qlinear_prepack(weight, [2 * _USUAL_TOKENS, weight.shape[1]])
        self._operands = 1 / _TOP, _ZERO, copy, scale, torch.zeros_like(scale).long(), None
        self._bias, self._width = bias, len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if not len(rows):  # as an expert may get
            return x.new_empty((*x.shape[:-1], self._width))
        if len(rows) > _CHUNK_TOKENS:
            parts = [self(part) for part in rows.split(_CHUNK_TOKENS)]
            return _as_output(torch.cat(parts), None, x)
        digits, largest = map(torch.from_numpy, _digits(rows.float().numpy()))
        high, low = torch.ops.onednn.qlinear_pointwise.default(
            digits, *self._operands, 1.0, 0, torch.float32, "none", [], ""
        ).unbind()
        return _as_output(high.add_(low, alpha=1 / _BASE).mul_(largest), self._bias, x)


def _digits(rows: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """High and low, and each row's largest magnitude. NumPy has cheaper calls than torch."""
    largest = np.abs(rows).max(1, keepdims=True, initial=1e-30)
    with np.errstate(invalid="ignore"):  # such a row comes out as NaN, by its `largest`
        scaled = rows * (_TOP * _BASE / largest)
        scaled += _ZERO * _BASE + _ZERO + 0.5
        whole = scaled.astype(np.uint16)
    digits = np.empty((2, *rows.shape), np.uint8)
    digits[0], digits[1] = whole // _BASE, whole & (_BASE - 1)
    return digits, largest


def _as_output(rows: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = rows if bias is None else rows.add_(bias)
    return rows.to(x.dtype).view(*x.shape[:-1], rows.shape[1])
