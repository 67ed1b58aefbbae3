"""The shapes and dtypes that scores may have, and the best of them under a bitmask."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from constrained_gen.masks.bits import unpack

# By dtype: the integer type of the same size, and `-inf` read as that type. Masking works on
# integers, which carry every bit over unchanged, and because NumPy has no bfloat16.
ENCODINGS = {
    torch.bfloat16: (torch.int16, -(1 << 7)),
    torch.float16: (torch.int16, -(1 << 10)),
    torch.float32: (torch.int32, -(1 << 23)),
    torch.float64: (torch.int64, -(1 << 52)),
}


def check_scores(scores: torch.Tensor) -> None:
    """Raises unless `scores` is what transformers gives a logits processor."""
    if scores.ndim != 2 or scores.dtype not in ENCODINGS:
        raise ValueError(
            "Scores must be a floating-point tensor of shape (rows, tokens), "
            f"not {scores.dtype} of shape {tuple(scores.shape)}."
        )


def check_step(input_ids: torch.Tensor, scores: torch.Tensor) -> None:
    """Raises unless the two arguments of a logits processor belong together."""
    check_scores(scores)
    if input_ids.ndim != 2 or len(input_ids) != len(scores):
        raise ValueError(
            f"Scores with {len(scores)} rows need input_ids of shape ({len(scores)}, length), "
            f"not {tuple(input_ids.shape)}."
        )


def best_allowed(
    scores: torch.Tensor, row: int, bitmask: NDArray[np.int32], count: int
) -> list[int]:
    """The row's best-scoring ids among those of the bitmask, at most `count`, best first."""
    ids = unpack(bitmask)
    values = scores[row].detach().float().cpu().numpy()[ids]
    if count == 1:
        return [int(ids[values.argmax()])]
    top = np.argpartition(-values, min(count, len(ids)) - 1)[:count]
    best: list[int] = ids[top[np.argsort(-values[top], kind="stable")]].tolist()
    return best
