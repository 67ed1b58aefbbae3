"""The attention function that our copy of a model calls, and how we learn what its layers need."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    PagedAttention,
    Window,
)

NAME = "constrained_gen"
_FAR = 1_000_003  # a position
# Models pass their own keywords on to attention, where these mean nothing.
_UNUSED = {
    *("position_ids", "cache_position", "use_cache", "return_dict", "position_embeddings"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class Unsupported(Exception):
    """The runtime cannot run the model. The message says why."""


class OwnMask(Unsupported):
    """Attention got another mask than one of those that transformers makes."""


@dataclass
class CurrentPass:
    """Layers are told apart by the order of their calls."""

    layout: CacheLayout
    paged: PagedAttention
    applies_softcap: bool
    calls: int = 0

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        index, self.calls = self.calls, self.calls + 1
        dtype = self.layout.attention[index].dtype
        packed = (one[0].transpose(0, 1).to(dtype) for one in (query, key, value))
        query, key, value = packed
        scale = given["scaling"] or query.shape[-1] ** -0.5
        softcap = given.get("softcap") if self.applies_softcap else None
        with torch.autocast(query.device.type, enabled=False):
            return self.paged.attend(index, query, key, value, scale, softcap, given.get("s_aux"))


class NoAttention:
    """Stands in for a pass whose result is of no interest."""

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        return query.new_zeros((query.shape[2], query.shape[1], value.shape[-1]))


class LayoutProbe:
    """Stands in for a pass, and notes what each call of attention asks for.

    `dtype` is that of autocast, and `cache` one that the model has filled. Indices that are
    views of `everything` select all tokens.
    """

    def __init__(self, dtype: torch.dtype | None, cache: Any, everything: Tensor):
        self.specs: list[AttentionSpec] = []
        self.inputs: list[Tensor] = []  # tokens first
        self._dtype, self._cache, self._everything = dtype, cache, everything
        self._masks: list[tuple[Tensor, Window | None]] = []
        self._sources: list[tuple[Tensor, Tensor]] = []

    def mask(self, mask_function: Any, local_size: int | None = None, **given: Any) -> Tensor:
        """A stand-in, by which `attend` knows the layer's window."""
        made = torch.zeros(
            (1, 1, 1, 1), device=given.get("device") or given["cache_position"].device
        )
        self._masks.append((made, _window_of(mask_function, local_size or 0)))
        return made

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        # It may be a view of a stand-in.
        address = mask.data_ptr() if isinstance(mask, Tensor) and not mask.any() else None
        window = next((window for made, window in self._masks if made.data_ptr() == address), None)
        indices = given.get("indices")
        if isinstance(indices, Tensor) and indices.data_ptr() == self._everything.data_ptr():
            window, given["indices"] = Window(), None
        if window is None:
            raise OwnMask("attention with a mask of its own")
        for layer in self._cache.layers[getattr(module, "layer_idx", None) or 0 :][:1]:
            if 0 < getattr(layer, "sliding_window", 0) < (window.size or math.inf):
                raise Unsupported("a cache that keeps fewer tokens than attention's mask shows")
        if given.pop("is_causal", None) is False:
            raise Unsupported("attention that is not causal")
        if given.pop("sliding_window", None) not in (None, window.size):
            raise Unsupported("attention whose sliding_window is not that of its mask")
        if given.pop("dropout"):
            raise Unsupported("dropout in attention")
        for name in sorted(given.keys() - _UNUSED - {"scaling", "softcap", "s_aux"}):
            if given[name] is not None and given[name] is not False:
                raise Unsupported(f"the attention argument {name}")
        batch, heads, tokens, key_dim = query.shape
        if batch != 1 or key.shape[2] != tokens or value.shape[:3] != key.shape[:3]:
            raise Unsupported("attention over other tokens than its queries")
        shared = (
            index
            for index, (other_key, other_value) in enumerate(self._sources)
            if other_key is key and other_value is value and self.specs[index].window == window
        )
        dtype, source = self._dtype or query.dtype, next(shared, len(self.specs))
        value_dim = value.shape[-1]
        self._sources.append((key, value))
        self.inputs += [one[0].transpose(0, 1) for one in (query, key, value)]
        self.specs.append(
            AttentionSpec(heads, key.shape[1], key_dim, value_dim, dtype, window, source)
        )
        return query.new_zeros((tokens, heads, value_dim), dtype=dtype)


def _window_of(mask_function: Any, size: int) -> Window | None:
    """The window that shows what the function shows, also far into a text."""
    queries = {size, 2 * size + 1, _FAR}
    keys = {at: {0, at - size, at - size + 1, at - 1, at, at + 1} for at in queries}
    pairs = [(query, key) for query in queries for key in keys[query] if key >= 0]
    # Scalars on the CPU, since the function may look them up in a tensor that is too short.
    try:
        shown = [bool(mask_function(*torch.tensor([0, 0, *at], device="cpu"))) for at in pairs]
    except IndexError:
        return None
    for window in (Window(size), Window(size, chunked=True)):
        if shown == [window.first(query) <= key <= query for query, key in pairs]:
            return window
    return None


_current: ContextVar[Any] = ContextVar("current_pass", default=None)


@contextmanager
def running(current: CurrentPass | LayoutProbe | NoAttention) -> Iterator[None]:
    """Not every model hands keywords down to its attention, so the pass travels beside them."""
    token = _current.set(current)
    try:
        yield
    finally:
        _current.reset(token)


def register() -> None:
    """Only models whose config names it call this implementation."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    given |= {"dropout": dropout, "scaling": scaling}
    return _current.get().attend(module, query, key, value, attention_mask, **given)[None], None


def _mask(**given: Any) -> Tensor | None:
    current = _current.get()
    return current.mask(**given) if isinstance(current, LayoutProbe) else None
