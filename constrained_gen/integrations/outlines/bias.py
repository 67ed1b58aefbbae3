"""outlines' `bias_logits`, for ids of any range on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from constrained_gen.hf.allowed_tokens import AllowedTokens
from constrained_gen.masks.scores import check_scores


def bias_logits(logits: torch.Tensor, allowed_token_ids: Sequence[Any]) -> torch.Tensor:
    """A copy of `logits` with `-inf` outside each row's ids. None allows a whole row.

    Ids that the logits do not have are dropped with a warning. `DeadEnd` if a row keeps none.
    """
    check_scores(logits)
    rows, width = logits.shape
    if len(allowed_token_ids) != rows:
        raise ValueError(
            f"There are {len(allowed_token_ids)} entries of allowed ids for {rows} rows of logits. "
            "Give one per row, with None for a free one."
        )

    def allowed(row: int, _: torch.Tensor) -> Any:
        return range(width) if allowed_token_ids[row] is None else allowed_token_ids[row]

    return AllowedTokens(allowed)(torch.empty(rows, 0, dtype=torch.long), logits)
