"""From a mask on the host to masked scores, by the fastest path that the device has."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrained_gen.errors import first_line
from constrained_gen.masks import bits
from constrained_gen.masks.scores import ENCODINGS, check_scores

# Devices on which Triton failed to import or compile. That is slow, and would fail again.
_without_triton: set[torch.device] = set()


def host_mask(rows: int, words: int, device: torch.device) -> torch.Tensor:
    """An uninitialised mask to fill on the host, for scores on `device`.

    Take a new one for every step: the copy of the last may still be under way. torch's host
    allocator hands pinned memory out again only once that copy is over.
    """
    pinned = torch.device(device).type == "cuda"
    return torch.empty((rows, words), dtype=torch.int32, device="cpu", pin_memory=pinned)


def apply_mask(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A copy of `scores` with `-inf` for each token whose bit is not set.

    Bits past the scores' width are ignored and tokens past the mask's end are banned. If all legal
    tokens of a row are at `-inf` already, they get 0. The host never waits for the device.
    """
    check_scores(scores)
    if mask.ndim != 2 or mask.dtype != torch.int32 or mask.shape[0] != scores.shape[0]:
        raise ValueError(
            f"The mask must be an int32 tensor of shape ({len(scores)}, words), "
            f"not {mask.dtype} of shape {tuple(mask.shape)}."
        )
    if not mask.numel() or not scores.numel():
        return torch.full_like(scores, -torch.inf)
    if not (scores.is_cpu and mask.is_cpu):
        # Only CUDA's allocator is known to keep the source alive until the copy has read it.
        mask = mask.to(scores.device, non_blocking=scores.is_cuda)
    if not (scores.requires_grad and torch.is_grad_enabled()):
        if scores.is_cuda:
            return mask_on_cuda(scores, mask)
        if scores.is_cpu:
            return mask_on_cpu(scores, mask)
    return mask_portably(scores, mask)


def mask_on_cuda(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """By the Triton kernel where that runs, else by torch. The mask is on the scores' device."""
    device = scores.device
    if device in _without_triton:
        return mask_portably(scores, mask)
    mask = mask.contiguous()
    masked = torch.empty(scores.shape, dtype=scores.dtype, device=device)
    try:
        from constrained_gen.masks.triton_kernel import launch

        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device.index):
            launch(scores, mask, masked)
    except Exception as error:  # Triton, its C compiler and the driver each have their own kinds.
        # This comes first so that a fault of the device is raised and not blamed on Triton.
        masked = mask_portably(scores, mask)
        is_first = not _without_triton
        _without_triton.add(device)
        if is_first:
            warnings.warn(
                f"Triton cannot run on {device} ({type(error).__name__}: {first_line(error)}). "
                "Masks are applied in torch, which gives the same scores more slowly. The kernel "
                "needs the triton package and a C compiler.",
                stacklevel=1,
            )
    return masked


def mask_on_cpu(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """By NumPy, a row at a time so that each row stays in the CPU's cache. Has no gradient."""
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
    """Equally fast for any number of legal tokens. False if `_mask_by_ids` must redo the row.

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
    # The first tokens nearly always hold a score above -inf, which saves a pass over the row.
    alive = out[:1024].min() < banned or out.min() < banned
    return bool(alive and out.max() <= banned)


@functools.cache
def _table(dtype: torch.dtype) -> NDArray[Any]:
    """For each byte of a mask, its eight tokens: 0 where legal and `-inf` where banned."""
    integers, minus_infinity = ENCODINGS[dtype]
    legal = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.where(legal, 0, np.array([minus_infinity])).astype(f"u{integers.itemsize}")


def mask_portably(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """By torch operations: any device, and differentiable. The mask is on the scores' device."""
    width = scores.shape[1]
    # Bytes rather than words keep the intermediate tensor at one byte per token.
    octets = mask.contiguous().view(torch.uint8)
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=mask.device)
    legal = (octets.unsqueeze(2) & bit_values).flatten(1)[:, :width] != 0
    if legal.shape[1] < width:
        legal = torch.cat([legal, legal.new_zeros(len(legal), width - legal.shape[1])], dim=1)
    all_banned = ~(legal & (scores != -math.inf)).any(dim=1, keepdim=True)
    return torch.where(legal, scores.masked_fill(all_banned, 0.0), -math.inf)
