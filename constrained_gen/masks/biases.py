"""Biases on tokens and token sequences: looking them up, and adding them with no NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch


class BiasTable:
    """Each sequence biases its last token where the row ends with the others.

    The prefixes are kept reversed in a trie, so a look-up never meets one that does not match.
    The trie is flat, since pickling nested nodes recurses once per token.
    """

    def __init__(self, entries: Iterable[tuple[Sequence[int], float]]):
        self.always: dict[int, float] = {}  # the sequences of one token
        self.targets: set[int] = set()  # every last token
        self.depth = 0  # the longest prefix
        self._edges: dict[tuple[int, int], int] = {}
        self._biases = {0: self.always}
        for (*prefix, last), bias in entries:
            node = 0
            for token in reversed(prefix):
                node = self._edges.setdefault((node, token), len(self._edges) + 1)
            biases = self._biases.setdefault(node, {})
            biases[last] = biases.get(last, 0.0) + bias
            self.targets.add(last)
            self.depth = max(self.depth, len(prefix))

    def after(self, tail: Sequence[int]) -> dict[int, float]:
        """The whole bias, `always` included, of each token that completes a longer sequence."""
        found: dict[int, float] = {}
        node = 0
        for token in reversed(tail):
            node = self._edges.get((node, token), 0)
            if not node:
                break
            for last, bias in self._biases.get(node, {}).items():
                found[last] = found.get(last, self.always.get(last, 0.0)) + bias
        return found


class Biases(NamedTuple):
    """Sparse biases on a device. The rows of the scores form `groups` runs of equal length."""

    groups: int
    group: torch.Tensor
    token: torch.Tensor
    value: torch.Tensor
    bans: bool


def stage_biases(groups: Sequence[Mapping[int, float]], scores: torch.Tensor) -> Biases | None:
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
    """A copy of `scores` with the biases added. If two layers bias a token, the last one counts.

    A row that the bans would leave with no token stays unchanged, since a row of `-inf` would turn
    into NaN. So a constraint wins over a ban, whether it runs before or after.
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
