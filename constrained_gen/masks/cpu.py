"""Masking on the CPU, a row at a time so that each row stays in the cache between passes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrained_gen.masks import bits
from constrained_gen.masks.scores import ENCODINGS


def mask_on_cpu(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`apply_mask` for CPU scores that need no gradient."""
    # After a forward pass caches are cold, and each call of torch costs as much as masking a row.
    dtype, table = scores.dtype, _table(scores.dtype)
    scores = scores.detach() if scores.requires_grad else scores
    given = (scores.view(torch.int16) if dtype is torch.bfloat16 else scores).numpy()
    masked = np.empty(given.shape, given.dtype)
    rows = np.ascontiguousarray(mask.numpy()[:, : bits.words(given.shape[1])], dtype="<i4")
    for source, row, out in zip(
        given.view(table.dtype), rows, masked.view(table.dtype), strict=True
    ):
        sparse = 16 * np.count_nonzero(row) <= len(row)
        if sparse or not _mask_by_table(source, row, out, table):
            _mask_by_ids(source, row, out, banned=table[0, 0])
    found = torch.from_numpy(masked)
    return found.view(dtype) if dtype is torch.bfloat16 else found


def _mask_by_ids(
    source: NDArray[Any], row: NDArray[np.int32], out: NDArray[Any], banned: Any
) -> None:
    """Right for every row, and the faster way when few tokens are legal."""
    legal = bits.unpack(row)
    legal = legal[: legal.searchsorted(len(source))]
    kept = source[legal]
    out.fill(banned)
    out[legal] = kept if (kept != banned).any() else 0


def _mask_by_table(
    source: NDArray[Any], row: NDArray[np.int32], out: NDArray[Any], table: NDArray[Any]
) -> bool:
    """Branch-free at any density. False for the rare rows that it cannot settle.

    Read as an unsigned integer, `-inf` is above every float but a NaN with its sign bit set. So the
    maximum of a score and 0 keeps it, and the maximum of a score and `-inf` bans it.
    """
    banned = table[0, 0]
    octets = row.view(np.uint8)
    whole = min(len(source) // 8, len(octets))
    # "clip" only spares NumPy a buffer for errors: a byte cannot be out of the table's range.
    table.take(octets[:whole], axis=0, out=out[: 8 * whole].reshape(whole, 8), mode="clip")
    out[8 * whole :] = table[octets[whole], : len(out) % 8] if whole < len(octets) else banned
    np.maximum(out, source, out=out)
    # A short look nearly always finds a live token and saves a pass over the row.
    alive = out[:1024].min() < banned or out.min() < banned
    return bool(alive and out.max() <= banned)


@functools.cache
def _table(dtype: torch.dtype) -> NDArray[Any]:
    """For each byte of a mask, its eight tokens: 0 where legal and `-inf` where banned."""
    integers, minus_infinity = ENCODINGS[dtype]
    legal = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.where(legal, 0, np.array([minus_infinity])).astype(f"u{integers.itemsize}")
