"""Awkward scores and masks, and a slow reference that every path must match bit for bit."""

import math

import numpy as np
import pytest
import torch

from constrained_gen.masks.apply import host_mask
from constrained_gen.masks.bits import words

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INTEGERS = {
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float64: torch.int64,
}


def awkward(width, dtype, extra_words=0, device="cpu", seed=0):
    """CPU scores and a host mask for `device`: every kind of mask over every kind of scores."""
    random = np.random.default_rng(seed)
    size = 32 * max(words(width) + extra_words, 0)
    positions = np.arange(size)
    masks = [random.random(size) < share for share in (0, 0.002, 0.5, 0.99, 1)]
    masks += [positions == width - 1, positions >= width]

    def ordinary():
        return torch.from_numpy(random.normal(size=width)).to(dtype)

    def any_bits():  # NaNs of both signs, with payloads, and subnormals
        noise = random.integers(0, 256, width * dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(noise).view(dtype)

    scores, flags = [], []
    for mask in masks:
        legal = np.flatnonzero(mask[:width])
        stuck = ordinary()
        stuck[legal] = -math.inf
        rows = [ordinary(), any_bits(), stuck, torch.full((width,), -math.inf, dtype=dtype)]
        for survivor, value in ((legal[:1], -0.0), (legal[-1:], math.inf), (legal[-1:], math.nan)):
            rows.append(stuck.clone())
            rows[-1][survivor] = value
        scores += rows
        flags += [mask] * len(rows)
    packed = host_mask(len(flags), size // 32, torch.device(device))
    weights = 1 << np.arange(32, dtype=np.uint64)
    sums = (np.array(flags).reshape(len(flags), size // 32, 32) * weights).sum(axis=2)
    packed.numpy()[:] = sums.astype(np.uint32).view(np.int32)
    return torch.stack(scores), packed


def reference(scores, mask):
    integers = INTEGERS[scores.dtype]
    expected = torch.full(scores.shape, -math.inf, dtype=scores.dtype)
    tokens = torch.arange(min(scores.shape[1], 32 * mask.shape[1]))
    for row, packed in enumerate(mask):
        legal = tokens[(packed[tokens // 32] >> (tokens % 32)) & 1 == 1]
        if scores[row, legal].isneginf().all():
            expected[row, legal] = 0
        else:
            expected.view(integers)[row, legal] = scores.view(integers)[row, legal]
    return expected


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    integers = INTEGERS[expected.dtype]
    different = found.detach().cpu().view(integers) != expected.view(integers)
    assert not different.any(), f"(row, token) {different.nonzero()[:5].tolist()} differ"


def allowed(scores):
    return [row.isfinite().nonzero().flatten().tolist() for row in scores.cpu()]
