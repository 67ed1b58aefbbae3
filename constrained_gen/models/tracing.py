"""A first forward pass of a model, which shows its decoder and its kind of cache."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, cache_utils

from constrained_gen.models.attention import Unsupported
from constrained_gen.models.keywords import CACHE_KEYWORDS, cache_keyword

_CACHE_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("DynamicCompressedLayer", "LinearAttentionAndFullAttentionLayer"),
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


class Trace(NamedTuple):
    decoder: nn.Module  # takes token ids, and gives the hidden states that the head takes
    output: Any  # the decoder's
    cache: Any  # filled by the pass


def trace(model: Any, device: torch.device) -> Trace:
    """Runs a first forward pass, which shows the model's decoder and its kind of cache."""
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
            return Trace(module, output, cache)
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
            raise Unsupported("an embedding table that is too short for our trial")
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
