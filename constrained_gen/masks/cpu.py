"""Masking on the CPU, a row at a time, touching as few scores as the row's mask permits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import bits

# NumPy has no bfloat16, and integers of the same size carry every bit over unchanged.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def mask_on_cpu(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`apply_mask` for CPU scores that need no gradient."""
    integers = _INTEGERS[scores.element_size()]
    masked = torch.empty(scores.shape, dtype=scores.dtype, device=scores.device)
    banned = scores.new_full((1,), -math.inf).view(integers).numpy()[0]
    sources, targets = scores.detach().view(integers).numpy(), masked.view(integers).numpy()
    for source, row, target in zip(sources, mask.numpy(), targets, strict=True):
        _mask_row(source, row[: bits.words(len(source))], target, banned)
    return masked


def _mask_row(source: NDArray[Any], row: NDArray[np.int32], out: NDArray[Any], banned: Any) -> None:
    covered = min(len(source), 32 * len(row))
    few = len(row) // 8
    if np.count_nonzero(row) <= few:
        out.fill(banned)
        legal = _ids_below(row, covered)
        kept = source[legal]
        out[legal] = kept if (kept != banned).any() else 0
        return
    out[covered:] = banned
    source, out = source[:covered], out[:covered]
    if np.count_nonzero(~row) <= few:
        out[:] = source
        out[_ids_below(~row, covered)] = banned
    else:
        # Branch-free, which beats np.where on a mask without long runs.
        np.bitwise_xor(source, banned, out=out)
        out *= bits.to_flags(row)[:covered]
        out ^= banned
    # A short look nearly always finds a live token and saves a pass over the row.
    start = 32 * int((row != 0).argmax())
    if (out[start : start + 1024] == banned).all() and (out == banned).all():
        out[_ids_below(row, covered)] = 0


def _ids_below(row: NDArray[np.int32], limit: int) -> NDArray[np.intp]:
    ids = bits.unpack(row)
    return ids[: ids.searchsorted(limit)]
