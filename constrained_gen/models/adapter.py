"""A second set of modules over the caller's weights, which our loop is free to change."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from constrained_gen.kernels.attention import ranges as attention
from constrained_gen.kernels.copies import twin
from constrained_gen.models.keywords import cache_keyword
from constrained_gen.models.kv_cache import Layers, Store

_ATTENTION = "constrained_gen"


def prefill(model: Any, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Layers]:
    """The logits for each row's first token, and the prompt's cache, as `generate` makes them."""
    cache = DynamicCache()
    output = model(
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=(attention_mask.long().cumsum(-1) - 1).clamp(min=0),
        use_cache=True,
        logits_to_keep=1,
        **{str(cache_keyword(model)): cache},
    )
    layers: Any = cache.layers
    return output.logits[:, 0], [(layer.keys, layer.values) for layer in layers]


class ModelAdapter:
    def __init__(self, model: Any):
        AttentionInterface.register(_ATTENTION, _attend)
        config = copy.copy(model.config)
        config._attn_implementation_internal = _ATTENTION
        self.model = twin(model)
        for module in self.model.modules():
            if vars(module).get("config") is model.config:
                module.config = config
        self._keyword = str(cache_keyword(model))
        heads = config.num_attention_heads
        self.groups = heads // (getattr(config, "num_key_value_heads", None) or heads)

    def __call__(self, store: Store, table: Tensor, span: int, longest: int = 0) -> Tensor:
        """Logits after each token, row after row.

        `table` stacks three tensors of rows by tokens: their ids, the first slot that each one
        sees, and its own. With `longest`, the most slots that a token sees, our kernel attends.
        """
        tokens, first, slots = table
        if longest:
            attend = partial(attention.by_kernel, first=first, slots=slots, longest=longest)
        else:
            mask = attention.mask_of(first, slots, span, self.groups, store.pairs[0][0].dtype)
            attend = partial(attention.by_torch, mask=mask)
        store.aim(slots, span)
        output = self.model(
            input_ids=tokens,
            # Given any mask of four dimensions, models make none of their own.
            attention_mask=torch.empty((0, 0, 0, 0), device=tokens.device),
            position_ids=slots - first,
            use_cache=True,
            return_dict=True,
            attend=attend,
            **{self._keyword: store},
        )
        logits: Tensor = output.logits
        return logits.flatten(0, 1)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *unused: Any,
    scaling: float,
    attend: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    return attend(query, key, value, scaling), None
