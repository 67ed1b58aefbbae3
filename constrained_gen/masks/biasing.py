"""Adding biases to scores on any device, without ever making a NaN."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch


class Biases(NamedTuple):
    """A bias for some tokens in each of `groups` equal runs of rows."""

    groups: int
    group: torch.Tensor
    token: torch.Tensor
    value: torch.Tensor
    bans: bool


def stage(groups: Sequence[Mapping[int, float]], scores: torch.Tensor) -> Biases | None:
    """The biases that fall within the scores' width, on their device. None if there are none."""
    width = scores.shape[1]
    entries = [
        (group, token, bias)
        for group, biases in enumerate(groups)
        for token, bias in biases.items()
        if 0 <= token < width
    ]
    if not entries:
        return None
    group, token, value = (np.array(column) for column in zip(*entries, strict=True))
    dtype = torch.promote_types(scores.dtype, torch.float32)
    largest = torch.finfo(dtype).max
    banned = np.isneginf(value)
    value = np.where(banned, value, value.clip(-largest, largest))
    # These may be kept, and a tensor made in inference mode cannot later take part in autograd.
    with torch.inference_mode(False):
        indices = torch.from_numpy(np.stack([group, token]).astype(np.int64)).to(scores.device)
        values = torch.from_numpy(value[:, None]).to(dtype).to(scores.device)
        return Biases(len(groups), indices[0], indices[1], values, bool(banned.any()))


def add_biases(scores: torch.Tensor, layers: Sequence[Biases]) -> torch.Tensor:
    """A copy of `scores` with the biases added. Where layers name one token, the last counts.

    A row that the bans would leave with no token stays as it came: whatever allowed only those
    tokens wins, as it would by running later. A row of `-inf` would turn into NaN.
    """
    biased = scores.clone(memory_format=torch.contiguous_format)
    limit = torch.finfo(scores.dtype).max
    changes = [(layer, _grouped(biased, layer)[layer.group, :, layer.token]) for layer in layers]
    for layer, old in changes:
        wide = old.to(layer.value.dtype)
        # Finite stays finite: 1e5 would overflow float16, and +inf is NaN after a softmax.
        new = torch.where(wide.isinf(), wide, (wide + layer.value).clamp(-limit, limit))
        new = new.masked_fill(layer.value == -math.inf, -math.inf)
        _grouped(biased, layer)[layer.group, :, layer.token] = new.to(scores.dtype)
    if any(layer.bans for layer in layers):
        emptied = biased.detach().amax(dim=1) == -math.inf
        for layer, old in changes:
            rows = _grouped(biased, layer)
            undo = emptied.view(layer.groups, -1)[layer.group]
            rows[layer.group, :, layer.token] = torch.where(
                undo, old, rows[layer.group, :, layer.token]
            )
    return biased


def _grouped(scores: torch.Tensor, layer: Biases) -> torch.Tensor:
    return scores.view(layer.groups, len(scores) // layer.groups, scores.shape[1])
