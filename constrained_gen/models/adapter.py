"""A second set of modules over the caller's weights, which runs packed tokens on a paged cache."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, cache_utils

from constrained_gen.kernels.attention.cache import CacheLayout, PagedAttention
from constrained_gen.kernels.copies import twin
from constrained_gen.models import attention
from constrained_gen.models.attention import CurrentPass, LayoutProbe, Unsupported
from constrained_gen.models.recurrent import RecurrentLayers, RowGroup
from constrained_gen.models.rope import tabulate_rope

# Lengths past which a model acts differently.
_THRESHOLDS = ("sliding_window", "attention_chunk_size", "floor_scale")
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CACHE_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


class PassInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    paged: PagedAttention
    row_groups: list[RowGroup]


class ModelAdapter:
    """Runs a model in two halves: its decoder on all tokens, and its head on those that need it.

    It serves one pass at a time. Raises `Unsupported`, or whatever the model's own code raises on
    being run this way. With `shortened`, windows and the like are at most that long. `fuse` may
    patch kernels into the copy.
    """

    def __init__(
        self,
        model: Any,
        autocast: torch.dtype | None = None,
        shortened: int | None = None,
        fuse: Callable[[nn.Module], object] | None = None,
    ):
        attention.register()
        self.device = next(model.parameters()).device
        self._autocast = autocast
        self.model = module_copy(model, shortened)
        implementation = self.model.config.get_text_config()._attn_implementation
        weights = self.model.parameters()
        self.is_quantised = any(type(one) is not nn.Parameter for one in weights)
        # As the model's own attention does.
        self._applies_softcap = implementation != "sdpa"
        with self.casting():
            self.decoder, self._output, cache = _trace(self.model, self.device)
            for module in self.decoder.modules():
                if isinstance(config := vars(module).get("config"), PretrainedConfig):
                    config._attn_implementation_internal = attention.NAME
            if fuse:
                fuse(self.decoder)
            self.rope = tabulate_rope(self.decoder, self._output.last_hidden_state)
            self._decode = self.decoder.forward
            self._recurrent = RecurrentLayers(self.decoder, cache)
            self.layout = self._probe_layout()
        # From here on, the outer model computes only its head.
        output = self._output
        self.decoder.forward = lambda *args, **kwargs: output
        # Given any mask of four dimensions, models make none of their own.
        self._mask = torch.empty((0, 0, 0, 0), device=self.device)

    def casting(self) -> AbstractContextManager[Any]:
        enabled = self._autocast is not None
        return torch.autocast(self.device.type, self._autocast, enabled, cache_enabled=False)

    def hidden_states(self, inputs: PassInputs) -> Tensor:
        """Tokens by features."""
        self._recurrent.current = inputs.paged, inputs.row_groups
        current = CurrentPass(self.layout, inputs.paged, self._applies_softcap)
        try:
            with self.casting(), attention.running(current):
                return self._run(inputs.tokens, inputs.positions, self._mask)
        finally:
            self._recurrent.current = None

    def logits(self, hidden_states: Tensor) -> Tensor:
        """By the model's own `forward`, which may scale or cap them."""
        self._output.last_hidden_state = hidden_states[None]
        tokens = self._mask.new_empty((1, len(hidden_states)), dtype=torch.int64)
        with self.casting():
            logits: Tensor = self.model(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits[0]

    def _run(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        given = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask}
        hidden_states: Tensor = self._decode(**given, use_cache=False).last_hidden_state
        return hidden_states[0]

    def _probe_layout(self) -> CacheLayout:
        positions, probe = torch.arange(2, device=self.device), LayoutProbe(self._autocast)
        with attention.running(probe):
            self._run(positions, positions, torch.ones_like(positions)[None])
        if not probe.specs and not self._recurrent.specs:
            raise Unsupported("attention that does not go through transformers' AttentionInterface")
        return CacheLayout(tuple(probe.specs), tuple(self._recurrent.specs))


def module_copy(model: Any, shortened: int | None = None) -> Any:
    """New modules and configs around the same weights, without hooks."""
    copied = twin(model)
    configs: dict[int, Any] = {}
    for module in copied.modules():
        state = vars(module)
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
        if "_hf_hook" in state:  # all is on one device, so it has nothing to move
            state["forward"] = state.pop("_old_forward")
            del state["_hf_hook"]
        if isinstance(state.get("config"), PretrainedConfig):
            state["config"] = copy.deepcopy(state["config"], configs)
        for holder in (state, vars(state.get("config") or module)):
            for name in _THRESHOLDS:
                if shortened and type(holder.get(name)) is int and holder[name] > 0:
                    holder[name] = min(holder[name], shortened)
    return copied


def has_thresholds(model: Any) -> bool:
    config = model.config.get_text_config()
    return any(vars(config).get(name) for name in _THRESHOLDS)


def _trace(model: Any, device: torch.device) -> tuple[nn.Module, Any, Any]:
    """From a forward pass: the innermost model that it runs, that one's output, and its cache."""
    outputs: list[tuple[nn.Module, Any]] = []
    inner = (
        one for one in model.modules() if isinstance(one, PreTrainedModel) and one is not model
    )
    hooks = [one.register_forward_hook(lambda m, _, out: outputs.append((m, out))) for one in inner]
    tokens = torch.arange(2, device=device)[None]
    whole = model(input_ids=tokens, use_cache=True, return_dict=True)
    for hook in hooks:
        hook.remove()
    if not outputs or getattr(outputs[0][1], "last_hidden_state", None) is None:
        raise Unsupported("a model with no decoder apart from its head")
    cache = next((whole[name] for name in _CACHE_NAMES if name in whole), None)
    if type(cache) is not cache_utils.DynamicCache:
        raise Unsupported("no cache" if cache is None else f"the cache {type(cache).__name__}")
    for layer in cache.layers:
        if type(layer).__name__ not in _CACHE_LAYERS:
            raise Unsupported(f"the cache layer {type(layer).__name__}")
    return *outputs[0], cache
