"""Masking in torch operations: any device, and differentiable."""

from __future__ import annotations

import math

import torch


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
