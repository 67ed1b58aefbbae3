"""A second set of modules over the caller's weights, which runs packed tokens on a paged cache."""

from __future__ import annotations

import copy
import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig, PreTrainedModel, cache_utils

from constrained_gen.kernels import patch
from constrained_gen.kernels.attention.cache import CacheLayout, PagedAttention
from constrained_gen.kernels.rebinding import copy_modules
from constrained_gen.models import attention
from constrained_gen.models.attention import InlinePass, Unsupported
from constrained_gen.models.cpu_layers import PackedWeights, replace_layers
from constrained_gen.models.length_limits import bypass_indexers, tabulate_rope
from constrained_gen.models.recurrent import RecurrentLayers, RowGroup
from constrained_gen.models.support import CACHE_KEYWORDS, cache_keyword, takes

# Settings for the lengths past which a model acts differently.
_THRESHOLDS = ("sliding_window", "attention_chunk_size", "floor_scale")
_PROBE_TOKENS = 16
_CACHE_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("DynamicCompressedLayer", "LinearAttentionAndFullAttentionLayer"),
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


class PassInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    paged: PagedAttention
    row_groups: list[RowGroup]
    embedded: dict[str, Any] | None = None  # the decoder's keywords, if the pass reads images


class ModelAdapter:
    """Runs a model in two halves: its decoder on all tokens, and its head on those that need it.

    It serves one pass at a time. Raises `Unsupported`, or whatever the model's own code raises on
    being run this way. `shortened` caps sliding windows and the other `_THRESHOLDS`. `fuses` gives
    the copy our Triton kernels.
    """

    def __init__(
        self,
        model: Any,
        autocast: torch.dtype | None = None,
        shortened: int | None = None,
        fuses: bool = False,
    ):
        attention.register()
        self.device = next(model.parameters()).device
        self._autocast = autocast
        self.model = module_copy(model, shortened)
        implementation = self.model.config.get_text_config()._attn_implementation
        weights = self.model.parameters()
        self.is_quantised = any(type(one) is not nn.Parameter for one in weights)
        # transformers' sdpa ignores a soft cap, and we must give the model's own results.
        self._applies_softcap = implementation != "sdpa"
        # Given any mask of four dimensions, models make none of their own.
        self._mask = torch.empty((0, 0, 0, 0), device=self.device)
        self._zero = torch.zeros((), dtype=torch.int64, device=self.device)
        self._inline: list[attention.InlineLayer] = []
        self._reads_length = False  # whether the decoder takes positions from its cache's length
        with self.casting(), probing(self.model):
            self.decoder, self._output, self._cache = _trace(self.model, self.device)
        if fuses:
            with self.casting():
                patch(self.decoder)
        self._cache_keyword = cache_keyword(self.decoder) or "cache_params"
        self._takes_cache_position = takes(self.decoder, "cache_position")
        with self.casting(), probing(self.model):
            self.rope = tabulate_rope(self.decoder, self._output.last_hidden_state)
            self._dense_up_to = bypass_indexers(self.decoder, self._cache, self._zero)
            if self._dense_up_to and self._dense_up_to < (self.rope.longest or math.inf):
                reason = f"sparse attention, past the {self._dense_up_to:,} tokens that it selects"
                self.rope = self.rope._replace(longest=self._dense_up_to, reason=reason)
            self._decode = self.decoder.forward
            self._recurrent = RecurrentLayers(self.decoder, self._cache)
            self.layout = self._probe_layout(implementation)
        self.last_layer: Any = None  # if it can leave out tokens
        if fuses and not autocast:
            from constrained_gen.models.fused_layers import fuse_layers

            self.last_layer = fuse_layers(self.decoder, self._recurrent)
        self.packed: PackedWeights | None = None
        if self.device.type == "cpu" and not autocast:
            self.packed = replace_layers(self.model, model)
        self.needs_row_groups = bool(self._recurrent.by_rows)
        # From here on, the outer model computes only its head.
        output = self._output
        self.decoder.forward = lambda *args, **kwargs: output

    def casting(self) -> AbstractContextManager[Any]:
        enabled = self._autocast is not None
        return torch.autocast(self.device.type, self._autocast, enabled, cache_enabled=False)

    def hidden_states(self, inputs: PassInputs, kept: Tensor | None = None) -> Tensor:
        """The decoder's output for the packed tokens, of shape (tokens, features).

        If it has a `last_layer`, `kept` may index the only tokens whose output is needed.
        """
        if self.last_layer:
            self.last_layer.kept = kept
        if self._inline:
            inline = InlinePass(self._inline, inputs.paged, len(inputs.tokens))
            with self.casting():
                return self._run_inline(inputs.tokens, inputs.positions, inline)
        self._recurrent.current = inputs.paged, inputs.row_groups
        current = attention.PagedPass(self.layout, inputs.paged, self._applies_softcap)
        try:
            with self.casting(), attention.running(current):
                if inputs.embedded:
                    output = self._decode(
                        **inputs.embedded, attention_mask=self._mask, use_cache=False
                    )
                    return torch.squeeze(output.last_hidden_state, 0)
                return self._run(inputs.tokens, inputs.positions)
        finally:
            self._recurrent.current = None

    def logits(self, hidden_states: Tensor) -> Tensor:
        """By the model's own `forward`, which may scale or cap them."""
        self._output.last_hidden_state = hidden_states[None]
        tokens = self._zero.expand(1, len(hidden_states))
        with self.casting():
            logits: Tensor = self.model(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits[0]

    def linear_head(self) -> Callable[[Tensor], Tensor] | None:
        """The output layer, if `logits` only calls it, which then spares the host some work."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear or self._autocast:
            return None
        like = self._output.last_hidden_state
        # Large values too, at which a cap would show.
        given = torch.linspace(-1, 1, like.shape[-1]).outer(torch.tensor([1.0, 1e3])).T.to(like)
        given = given.contiguous()
        if given.shape[-1] == head.in_features and given.dtype == head.weight.dtype:
            ours, theirs = head(given), self.logits(given)
            return head if ours.shape == theirs.shape and bool((ours == theirs).all()) else None
        return None

    def _run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        cache = self._offsets(positions) if self._reads_length else None
        mask = self._mask_for(tokens) if mask is None else mask
        return self._call(tokens[None], positions[None], mask, cache)[0]

    def _mask_for(self, tokens: Tensor) -> Tensor:
        # Sparse models count the tokens in their mask, whatever its dimensions.
        return torch.ones_like(tokens)[None] if self._dense_up_to else self._mask

    def _run_inline(self, tokens: Tensor, positions: Tensor, paged: InlinePass) -> Tensor:
        rows, cache = tokens[:, None], None
        if self._reads_length:
            length = attention.CacheLength()
            length.positions = positions
            cache = _stateless_cache(self._cache, lambda: length)
            cache.get_mask_sizes = lambda *args, **kwargs: (1, 0)
        with paged:
            return self._call(rows, positions[:, None], torch.ones_like(rows), cache)[:, 0]

    def _call(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        given = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
        given["position_ids"] = positions
        if self._takes_cache_position and len(tokens) == 1:
            given["cache_position"] = positions[0]
        if cache is not None:
            given[self._cache_keyword] = cache
        hidden_states: Tensor = self._decode(**given).last_hidden_state
        return hidden_states

    def _offsets(self, positions: Tensor) -> Any:
        """For models that add the cache's length to a token's index, to get its position."""

        def offsets() -> Tensor:
            self._reads_length = True
            return positions - torch.arange(len(positions), device=self.device)

        return _stateless_cache(self._cache, offsets)

    def _probe_layout(self, implementation: str) -> CacheLayout:
        """Finds what each layer needs of the cache, by a pass whose attention returns zeros.

        All tokens but the first have the same id and position, so their outputs must be equal.
        """
        tokens = torch.arange(_PROBE_TOKENS, device=self.device).clamp(max=1)
        self._set_attention(attention.NAME)
        # Finds out whether the model reads the length. One that fails before that does not.
        with suppress(Exception), attention.running(attention.NoAttention()):
            two = tokens[:2]
            self._call(two[None], two[None], self._mask_for(two), self._offsets(two))
        probe, outcome = attention.LayoutProbe(self._autocast, self._cache, self._zero), []
        try:
            with attention.running(probe):
                outcome = [self._run(tokens, tokens, torch.ones_like(tokens)[None])]
        except Exception as error:
            is_refusal = isinstance(error, Unsupported) and not isinstance(error, attention.OwnMask)
            if is_refusal or probe.specs or self._recurrent.specs:
                raise
        specs, seen = probe.specs, probe.inputs
        if not specs and not self._recurrent.specs:
            # The model writes attention out itself. Its sdpa and eager code may differ (Falcon).
            self._set_attention("sdpa" if implementation == "sdpa" else "eager")
            config = self.model.config.get_text_config()
            self._inline = attention.probe_inline(
                self._call, self._cache, config, self.device, self._autocast
            )
            self._reads_length = not takes(self.decoder, "position_ids")
            inline = InlinePass(self._inline, None, len(tokens))
            outcome = [self._run_inline(tokens, tokens, inline)]
            specs, seen = [layer.spec for layer in self._inline], inline.inputs
        _check_alike([*seen, *outcome], bool(self._autocast) or self.is_quantised)
        return CacheLayout(tuple(specs), tuple(self._recurrent.specs))

    def _set_attention(self, name: str) -> None:
        for module in self.decoder.modules():
            if isinstance(config := vars(module).get("config"), PretrainedConfig):
                config._attn_implementation_internal = name


def _stateless_cache(cache: Any, length: Callable[[], Tensor | int]) -> Any:
    """A cache of the same kind that keeps nothing, and whose length differs by token."""
    cache = copy.copy(cache)
    cache.get_seq_length = lambda *args, **kwargs: length()
    cache.get_query_offset = lambda *args, **kwargs: 0
    cache.update = lambda key, value, *args, **kwargs: (key, value)
    return cache


def _check_alike(tensors: list[Tensor], is_coarse: bool) -> None:
    """Rows differ if experts have a capacity, tokens mix, or positions come from elsewhere."""
    for tensor in tensors:
        rows = tensor[1:].flatten(1).float()
        allowed = (0.06 if is_coarse or tensor.itemsize < 4 else 1e-3) * rows[0].norm()
        if ((rows - rows[0]).norm(dim=1) > allowed).any():
            raise Unsupported("layers that treat a token by its place in the batch")


def module_copy(model: Any, shortened: int | None = None) -> Any:
    """New modules and configs around the same weights, without hooks."""
    copied = copy_modules(model)
    configs: dict[int, Any] = {}
    for module in copied.modules():
        state = vars(module)
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
        if "_hf_hook" in state:  # all is on one device, so it has nothing to move
            state["forward"] = state.pop("_old_forward")
            del state["_hf_hook"]
        if isinstance(state.get("config"), PretrainedConfig):
            state["config"] = config = copy.deepcopy(state["config"], configs)
            if getattr(config, "output_router_logits", False):  # which only a loss needs
                config.output_router_logits = False
        for holder in (state, vars(state.get("config") or module)):
            for name in _THRESHOLDS:
                if shortened and type(holder.get(name)) is int and holder[name] > 0:
                    holder[name] = min(holder[name], shortened)
    return copied


def has_thresholds(model: Any) -> bool:
    config = model.config.get_text_config()
    return any(vars(config).get(name) for name in _THRESHOLDS)


def _trace(model: Any, device: torch.device) -> tuple[nn.Module, Any, Any]:
    """By a first forward pass: the model's decoder, the decoder's output, and the filled cache."""
    if not cache_keyword(model, CACHE_KEYWORDS):
        raise Unsupported("a model that takes no transformers cache")
    calls: list[tuple[Any, dict[str, Any], Any]] = []  # from the innermost model outwards
    hooks = [
        one.register_forward_hook(
            lambda module, _, given, output: calls.append((module, given, output)), with_kwargs=True
        )
        for one in model.modules()
        if isinstance(one, PreTrainedModel) and one is not model
    ]
    tokens = torch.tensor([[0, 1, *_placeholders(model)]], device=device)
    whole = model(input_ids=tokens, use_cache=True, return_dict=True)
    for hook in hooks:
        hook.remove()
    cache = _checked_cache(next((whole[name] for name in CACHE_KEYWORDS if name in whole), None))
    for module, given, output in calls:
        # A model for several modalities may embed tokens in another way than its text model does.
        embedded = given.get("inputs_embeds")
        if getattr(output, "last_hidden_state", None) is not None and (
            embedded is None or torch.equal(embedded, module.get_input_embeddings()(tokens))
        ):
            return module, output, cache
    raise Unsupported("a model with no decoder apart from its head")


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """For the passes by which we examine a model: silences their warnings, and adds `_Checks`."""
    thread, handlers = threading.get_ident(), list(logging.getLogger("transformers").handlers)

    def of_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for handler in handlers:
        handler.addFilter(of_others)
    try:
        with warnings.catch_warnings(), _Checks(model):
            warnings.simplefilter("ignore")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(of_others)


class _Checks(TorchFunctionMode):
    """Refuses an embedding index out of range, which ends a CUDA context, and edits of weights."""

    def __init__(self, model: nn.Module):
        self._weights = set(map(id, model.parameters()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is nn.functional.embedding and ((args[0] < 0) | (args[0] >= len(args[1]))).any():
            raise Unsupported("an embedding table that is too short for our check")
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if in_place and args and id(args[0]) in self._weights:
            raise Unsupported("a forward pass that changes the weights")
        return func(*args, **kwargs or {})


def _placeholders(model: Any) -> list[int]:
    """The ids that stand for images and the like. Text may hold them, and a model write them."""
    config = model.config
    text = config.get_text_config()
    if text is config:
        return []
    ids = (value for name, value in vars(config).items() if "_token_i" in name)
    return [one for one in ids if type(one) is int and 0 <= one < text.vocab_size]


def _checked_cache(cache: Any) -> Any:
    if type(cache) is cache_utils.EncoderDecoderCache:
        cache = cache.self_attention_cache  # with no encoder, the other half stays empty
    if cache is None:
        raise Unsupported("a model that keeps no transformers cache")
    if type(cache) is not cache_utils.DynamicCache:
        raise Unsupported(f"the cache {type(cache).__name__}")
    for layer in cache.layers:
        if type(layer).__name__ not in _CACHE_LAYERS:
            raise Unsupported(f"the cache layer {type(layer).__name__}")
    return cache
