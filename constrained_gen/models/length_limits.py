"""Layers that act by the length of the text: dynamic RoPE, LongRoPE and sparse attention."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from constrained_gen.models.attention import Unsupported

_BUDGETS = ("index_topk", "token_budget")  # an indexer's names for how many tokens it selects


class RopeLimits(NamedTuple):
    switch: int | None = None  # texts longer than this take LongRoPE's other factors
    longest: int | None = None  # the tokens that the table covers
    # Why longer texts take stock `generate`.
    reason: str = "RoPE that changes with the length, past the model's own context"


def changes_with_length(rope_type: Any) -> bool:
    return rope_type is not None and ("longrope" in str(rope_type) or "dynamic" in str(rope_type))


def tabulate_rope(decoder: nn.Module, like: Tensor) -> RopeLimits:
    """Replaces such RoPE by a table. `like` has the device and the type of the hidden states.

    transformers picks the angles by the longest row of a batch, which in a packed pass would let
    one sequence change the others. The model's own module fills the table: a part for short
    texts, and one for long texts, whose position ids are shifted into it.
    """
    limits = RopeLimits()
    for module in decoder.modules():
        kind = vars(module).get("rope_type")
        if not changes_with_length(kind):
            continue
        if not isinstance(kind, str):
            raise Unsupported("RoPE that changes with the length, by layer")
        config: Any = module.config
        longest = config.max_position_embeddings
        if kind == "longrope":
            given = getattr(config, "rope_parameters", None) or vars(config)
            switch = given.get("original_max_position_embeddings") or longest
            limits = RopeLimits(switch, max(longest, switch + 1))
        else:
            limits = RopeLimits(None, longest)
        _replace_by_table(module, [length for length in limits[:2] if length], like)
    return limits


def _replace_by_table(module: Any, lengths: list[int], like: Tensor) -> None:
    parts = []
    for length in lengths:
        scratch = copy.deepcopy(module)  # it rewrites its own buffers
        positions = torch.arange(length, device=like.device)[None]
        scratch(like, positions[:, :1])  # undoes what a long text may have left
        parts.append(scratch(like, positions))
    tables = [torch.cat(same, dim=1)[0] for same in zip(*parts, strict=True)]

    def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return tuple(table[position_ids].to(x.dtype) for table in tables)

    module.forward = forward


def bypass_indexers(decoder: nn.Module, cache: Any, zero: Tensor) -> int | None:
    """Makes sparse attention dense, and returns the longest text for which that is exact.

    An indexer, as in DeepSeek 3.2 and Qwen 4, selects a fixed number of tokens for each query. Up
    to that length it selects them all, so it is replaced by one that returns a view of `zero`.
    """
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
