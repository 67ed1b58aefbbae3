"""Masking on a CUDA device: by the Triton kernel where that runs, else by plain torch."""

from __future__ import annotations

import warnings

import torch

from constrained_gen.errors import first_line
from constrained_gen.masks.portable import mask_portably

# Per process, like Triton itself. A failed import or compilation is slow, and would fail again.
_without_triton: set[torch.device] = set()


def mask_on_cuda(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`apply_mask` for a mask that is already on the scores' device."""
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
        _disable_triton(device, error)
    return masked


def _disable_triton(device: torch.device, error: Exception) -> None:
    first = not _without_triton
    _without_triton.add(device)
    if first:
        reason = first_line(error)
        warnings.warn(
            f"Triton cannot run on {device} ({type(error).__name__}: {reason}). Masks are applied "
            "in plain torch, which gives the same scores more slowly. The kernel needs the "
            "triton package and a C compiler.",
            stacklevel=2,
        )
