"""A second set of modules over the caller's weights, which our loop is free to change."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from constrained_gen.decoding.store import Layers, Store
from constrained_gen.integrations.keywords import cache_keyword
from constrained_gen.kernels.copies import twin

_ATTENTION = "constrained_gen"


def read_prompt(model: Any, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Layers]:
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
    return output.logits, [(layer.keys, layer.values) for layer in layers]


class Twin:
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
        self._groups = heads // (getattr(config, "num_key_value_heads", None) or heads)

    def __call__(self, store: Store, inputs: Tensor, span: int) -> Tensor:
        """Logits after each token. A row of `inputs`: its first slot, its next, then tokens."""
        first, tokens = inputs[:, :1], inputs[:, 2:]
        slots = inputs[:, 1:2] + torch.arange(tokens.shape[1], device=inputs.device)
        columns = torch.arange(span, device=inputs.device)
        hidden = (columns < first[:, :, None]) | (columns > slots[:, :, None])
        mask = store.pairs[0][0].new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        store.aim(slots, span)
        output = self.model(
            input_ids=tokens,
            attention_mask=mask[:, None].repeat(1, 1, self._groups, 1),
            position_ids=slots - first,
            use_cache=True,
            return_dict=True,
            **{self._keyword: store},
        )
        logits: Tensor = output.logits
        return logits


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Heads that share keys go in as more queries, which spares a copy of the cache per head."""
    rows, heads, count, features = query.shape
    folded = query.reshape(rows, key.shape[1], -1, features)
    output = nn.functional.scaled_dot_product_attention(
        folded, key, value, attention_mask, scale=scaling
    )
    return output.reshape(rows, heads, count, -1).transpose(1, 2), None
