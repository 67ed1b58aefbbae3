"""Linear layers on the CPU, by the kernels of torch that suit a pass of few tokens.

`nn.Linear` reorders its weight for oneDNN at every call, and torchao converts its int8 weight at
every call unless the model is compiled. With few tokens, either takes longer than the product.
"""

from __future__ import annotations

import platform
from bisect import bisect_left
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
# oneDNN keeps about a megabyte for each shape of product, up to 1,024 of them. So tokens are padded
# to one of these counts, and more go in chunks.
_COUNTS = (*range(1, 16), *range(16, 128, 4), *range(128, 257, 16))
_BASE = 128  # if oneDNN is kept from VNNI, it adds products in 16 bits, which 256 would overflow
_ZERO, _TOP = 64, 63  # the digit that stands for 0, and the largest value of a digit


def has_instructions(name: str) -> bool:
    """Those of x86, such as "avx2"."""
    return bool(getattr(torch.cpu, f"_is_{name}_supported", bool)())


def has_vnni() -> bool:
    """Without these instructions, oneDNN multiplies integers more slowly than floats."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return has_instructions("vnni") or bool(capabilities.get("avx_vnni"))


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
    return torch.backends.mkldnn.is_available() and (is_float or (is_int8(weight) and has_vnni()))


def packed(layers: Sequence[Any]) -> Linear:
    """Their outputs side by side, from one copy of their weights in oneDNN's layout."""
    weights = [layer.weight for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if is_int8(weights[0]):
        scale = torch.cat([one.scale for one in weights]).flatten().float()
        whole = torch.cat([one.qdata for one in weights])
        return partial(_in_few_shapes, _PackedInt8(whole, scale, bias))
    whole = torch.cat(weights) if weights[1:] else weights[0].detach()
    copy = torch.ops.mkldnn._reorder_linear_weight(whole, _USUAL_TOKENS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return partial(_in_few_shapes, lambda rows: product(rows, copy, bias, "none", [], ""))


def unpacked(layer: Any) -> Linear | None:
    """The layer over its weight where that lies; None if its own code is as good."""
    weight, bias = layer.weight, layer.bias
    # torch's kernel reads whole vectors, and would run past the end of other rows.
    if is_int8(weight) and weight.shape[1] % 32 == 0:
        scale = weight.scale.flatten().bfloat16()
        return partial(_in_few_shapes, partial(_int8_linear, weight.qdata, scale, bias))
    if can_pack(weight) and weight.dtype == torch.bfloat16:  # which torch gives to oneDNN too
        return partial(_in_few_shapes, lambda rows: nn.functional.linear(rows, weight, bias))
    return None


def _in_few_shapes(product: Linear, x: Tensor) -> Tensor:
    """`product` gets a matrix, whose height is one of `_COUNTS`."""
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    if (count := len(rows)) > _COUNTS[-1]:
        found = torch.cat([_in_few_shapes(product, part) for part in rows.split(_COUNTS[-1])])
    elif missing := _COUNTS[bisect_left(_COUNTS, count)] - count:
        found = product(nn.functional.pad(rows, (0, 0, 0, missing)))[:count]
    else:
        found = product(rows)
    return found if x.ndim == 2 else found.view(*x.shape[:-1], found.shape[1])


def _int8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    if len(rows) <= _FEW_TOKENS:  # x86 has vector code for bfloat16 alone
        found = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), weight, scale)
    else:
        found = (rows.float() @ weight.float().T).mul_(scale)
    return (found if bias is None else found.add_(bias)).to(rows.dtype)


class _PackedInt8:
    """Multiplies in integers, and gives each input two digits of 7 bits.

    Inputs that are rounded to one byte, as is usual, change the logits far more than the weights'
    own rounding does. With few tokens the second digit costs little, as each weight is read once.
    """

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None):
        copy = torch.ops.onednn.qlinear_prepack(weight, [2 * _USUAL_TOKENS, weight.shape[1]])
        self._operands = 1 / _TOP, _ZERO, copy, scale, torch.zeros_like(scale).long(), None
        self._bias = bias

    def __call__(self, rows: Tensor) -> Tensor:
        digits, largest = map(torch.from_numpy, _digits(rows.float().numpy()))
        high, low = torch.ops.onednn.qlinear_pointwise.default(
            digits, *self._operands, 1.0, 0, torch.float32, "none", [], ""
        ).unbind()
        found: Tensor = high.add_(low, alpha=1 / _BASE).mul_(largest)
        return (found if self._bias is None else found.add_(self._bias)).to(rows.dtype)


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
