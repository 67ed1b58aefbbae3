"""From a mask on the host to masked scores, by the fastest path that the device has."""

from __future__ import annotations

import torch

from constrained_gen.masks.cpu import mask_on_cpu
from constrained_gen.masks.cuda import mask_on_cuda
from constrained_gen.masks.portable import mask_portably
from constrained_gen.masks.scores import check_scores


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
