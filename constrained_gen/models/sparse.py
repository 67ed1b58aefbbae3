"""Sparse attention, as in DeepSeek 3.2 and Qwen 4, for texts so short that it skips nothing.

An indexer selects a fixed number of tokens for each query. Up to that length it selects them all,
so attention is dense and the indexer need not run.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from constrained_gen.models.attention import Unsupported

_BUDGETS = ("index_topk", "token_budget")


def bypass_indexers(decoder: nn.Module, cache: Any, zero: Tensor) -> int | None:
    """Makes them return views of `zero`. Returns the longest text for which that is right."""
    if not any(type(layer).__name__ == "DynamicCompressedLayer" for layer in cache.layers):
        return None

    def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return zero.expand(*hidden_states.shape[:2], 1)

    budgets = []
    for module in decoder.modules():
        if (indexer := module._modules.get("indexer")) is not None:
            budgets.append(next(filter(None, map(vars(indexer).get, _BUDGETS)), 0))
            indexer.forward = forward
    if not min(budgets, default=0):
        raise Unsupported("sparse attention of an unknown build")
    return int(min(budgets))
