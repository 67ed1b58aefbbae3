"""Sends the attention of our copy of a model to the paged cache, and finds what its layers need.

Most models call the attention function that their config names, and we register one.

Some write attention out inline, as Bloom and MPT do: a product, a softmax, a product. Such a model
gets each token as a row of its own, which it treats as a text of one token. We keep the operands of
the first product, and give the result of paged attention for the second. What the model does to
the scores in between is measured once: a scale, a window, and ALiBi's slopes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    PagedAttention,
    Window,
)

NAME = "constrained_gen"
_FAR = 1_000_003  # a position far past any window
# Models pass their own keywords on to attention, where these mean nothing.
_UNUSED = {
    *("position_ids", "cache_position", "use_cache", "return_dict", "position_embeddings"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm")
_LONGEST_PROBE = 8192  # tokens
_PRODUCT = 1024.0  # of a query and a key in the probe; large beside a bias's rounding error


class Unsupported(Exception):
    """The runtime cannot run the model. The message says why."""


class OwnMask(Unsupported):
    """Attention got another mask than one of those that transformers makes."""


class AttentionHandler:
    """What the model's calls for attention and for its mask go to."""

    def mask(self, mask_function: Any, local_size: int | None = None, **given: Any) -> Any:
        return None

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        raise RuntimeError("Attention was called outside a pass of the decoder.")


class NoAttention(AttentionHandler):
    """For a pass whose result is of no interest."""

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        return query.new_zeros((query.shape[2], query.shape[1], value.shape[-1]))


@dataclass
class PagedPass(AttentionHandler):
    """Attends over the paged cache. Layers are told apart by the order of their calls."""

    layout: CacheLayout
    paged: PagedAttention
    applies_softcap: bool
    calls: int = 0

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        index, self.calls = self.calls, self.calls + 1
        dtype = self.layout.attention[index].dtype
        query, key, value = (one[0].transpose(0, 1).to(dtype) for one in (query, key, value))
        scale = given["scaling"] or query.shape[-1] ** -0.5
        softcap = given.get("softcap") if self.applies_softcap else None
        sinks, angles = given.get("s_aux"), given.get("angles")
        with torch.autocast(query.device.type, enabled=False):
            return self.paged.attend(index, query, key, value, scale, softcap, sinks, None, angles)


class LayoutProbe(AttentionHandler):
    """Records the shapes and window of each attention call, and refuses what we cannot compute.

    `dtype` is that of autocast, and `cache` one that the model has filled. A sparse model's
    indices select all tokens if they are a view of `everything`; see `bypass_indexers`.
    """

    def __init__(self, dtype: torch.dtype | None, cache: Any, everything: Tensor):
        self.specs: list[AttentionSpec] = []
        self.inputs: list[Tensor] = []  # tokens first
        self._dtype, self._cache, self._everything = dtype, cache, everything
        self._masks: list[tuple[Tensor, Window | None]] = []
        self._sources: list[tuple[Tensor, Tensor]] = []

    def mask(self, mask_function: Any, local_size: int | None = None, **given: Any) -> Tensor:
        """A placeholder, by whose address `attend` looks up the layer's window."""
        made = torch.zeros(
            (1, 1, 1, 1), device=given.get("device") or given["cache_position"].device
        )
        self._masks.append((made, _window_of(mask_function, local_size or 0)))
        return made

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
    ) -> Tensor:
        # The model may pass a view of the placeholder.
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
        # Layers that share keys and values pass the very same tensors.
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
    """The window that equals the mask function, also far into a text; None if there is none."""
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


_IDLE = AttentionHandler()
_current: ContextVar[AttentionHandler] = ContextVar("attention_handler", default=_IDLE)


@contextmanager
def running(handler: AttentionHandler) -> Iterator[None]:
    """Not every model hands keywords down to its attention, so a context variable is used."""
    token = _current.set(handler)
    try:
        yield
    finally:
        _current.reset(token)


def attend_paged(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """For a layer of our own, in place of the model's next call. Tokens come first."""
    current = _current.get()
    assert isinstance(current, PagedPass)
    current.calls += 1
    return current.paged.attend(current.calls - 1, query, key, value, scale, None, None)


def register() -> None:
    """Only models whose config names it call this implementation."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, lambda **given: _current.get().mask(**given))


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


class InlineLayer(NamedTuple):
    spec: AttentionSpec
    scale: float
    slopes: Tensor | None


class CacheLength(int):
    """A cache length of zero. `InlinePass` answers `torch.arange(length, ...)` with `positions`."""

    positions: Tensor


class _Interceptor(TorchFunctionMode):
    """Finds inline attention among torch's calls, in `rows` rows of one query and `length` keys."""

    def __init__(self, rows: int, length: int):
        self.rows, self.length = rows, length
        self._operands: tuple[Tensor, Tensor] | None = None
        self._scores: Tensor | None = None

    def operands(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return query, key

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> Tensor:
        """All are rows by heads by features; of keys and values, those of the last token."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return self._fused(*args, **kwargs)
        if func is torch.tensor and type(args[0]) in (int, float):
            return torch.full((), args[0], **kwargs)  # a graph cannot copy from the host
        if func is torch.arange and args and isinstance(args[0], CacheLength):
            return args[0].positions[:, None]
        if name == "softmax" and self._operands and args[0].shape[-2:] == (1, self.length):
            self._scores = args[0]
        elif name in _PRODUCTS:
            named = [kwargs.pop(key) for key in ("batch1", "batch2") if key in kwargs]
            *bias, left, right = list(args) + named
            if self._operands and self._scores is not None:
                found = self._attend(*self._operands, right, self._scores)
                self._operands = self._scores = None
                return found
            if right.ndim > 2:  # a projection's weight has two dimensions
                left, right = self._operands = self.operands(left, right)
            args = *bias, left, right
        return func(*args, **kwargs)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            raise Unsupported("attention with a mask of its own")
        query, key = self.operands(query, key.mT)
        scores = query @ key * (scale or query.shape[-1] ** -0.5)
        if attn_mask is not None:
            is_bias = attn_mask.is_floating_point()
            scores = scores + attn_mask if is_bias else scores.masked_fill(~attn_mask, -math.inf)
        return self._attend(query, key, value, scores)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> Tensor:
        parts = query, key[..., -1], value[..., -1, :], scores
        found = self.attend(*(one.reshape(self.rows, -1, one.shape[-1]) for one in parts))
        leading = query.shape[:-2] if value.ndim == query.ndim else scores.shape[:-2]
        return found.to(value.dtype).reshape(*leading, 1, -1)


class InlinePass(_Interceptor):
    """Attends over the paged cache. Layers are told apart by the order of their calls."""

    def __init__(self, layers: list[InlineLayer], paged: PagedAttention | None, rows: int):
        super().__init__(rows, 1)
        self._layers, self._paged = enumerate(layers), paged
        self.inputs: list[Tensor] = []  # kept by a probe, which has no `paged`

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> Tensor:
        index, (spec, scale, slopes) = next(self._layers)
        if self._paged is None:
            self.inputs += [query, key, value]
            return query.new_zeros((self.rows, spec.heads, spec.value_dim))
        query, key, value = (one.to(spec.dtype) for one in (query, key, value))
        with torch.autocast(query.device.type, enabled=False):
            return self._paged.attend(index, query, key, value, scale, None, None, slopes)


class _ScoreProbe(_Interceptor):
    """Measures each layer's scale, window and slopes, as two rows decode after a long text.

    All query-key products are 0 in the first row, so its scores are the bias and the mask. They
    are `_PRODUCT` in the second, so the difference between the rows shows the scale.
    """

    def __init__(self, length: int, dtype: torch.dtype | None):
        super().__init__(2, length)
        self.layers: list[InlineLayer] = []
        self._dtype = dtype  # of autocast

    def operands(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        query = torch.zeros_like(query)
        query[len(query) // 2 :, ..., 0] = _PRODUCT
        return query, key.new_ones(()).expand_as(key)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> Tensor:
        dtype = self._dtype or value.dtype
        rounding = 4 * torch.finfo(dtype).eps
        bias, raised = scores.float()
        is_seen = bias[0] > torch.finfo(torch.float16).min / 2
        size = int(is_seen.sum())
        bias, raised = bias[:, -size:], raised[:, -size:]
        slopes = (bias[:, -1] - bias[:, 0]) / max(size - 1, 1)
        line = bias[:, :1] + slopes[:, None] * torch.arange(size, device=bias.device)
        nearest = bias.abs().argmin()
        scale = float((raised - bias).flatten()[nearest]) / _PRODUCT
        if math.isclose(scale, usual := query.shape[-1] ** -0.5, rel_tol=rounding):
            scale = usual
        allowed = rounding * bias.abs().amax(1, keepdim=True)
        is_linear = (bias - line).abs() <= allowed
        is_scaled = (raised - line - scale * _PRODUCT).abs() <= allowed + rounding * raised.abs()
        if not (is_seen[-size:].all() and is_linear.all() and is_scaled.all()):
            raise Unsupported("attention with a mask or a bias of its own")
        heads, window = query.shape[1], Window(size if size < self.length else 0)
        sizes = heads, key.shape[1], key.shape[2], value.shape[2]
        spec = AttentionSpec(*sizes, dtype, window, len(self.layers))
        self.layers.append(InlineLayer(spec, scale, slopes if slopes.any() else None))
        return value.new_zeros((2, heads, spec.value_dim))


def probe_inline(
    decode: Callable[[Tensor, Tensor, Tensor, Any], Tensor],
    cache: Any,
    config: Any,
    device: torch.device,
    autocast: torch.dtype | None,
) -> list[InlineLayer]:
    """`decode` takes tokens, positions, a mask and a cache. `cache` is one that it has filled."""
    context = getattr(config, "max_position_embeddings", 0) or getattr(config, "max_seq_len", 0)
    length = min(context or _LONGEST_PROBE, _LONGEST_PROBE)
    # Unequal values show a bias that depends on them.
    varying = torch.arange(length, device=device).cos()[:, None]

    def update(key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key.expand(-1, -1, length, -1), value * varying.to(value.dtype)

    long = copy.copy(cache)
    long.update = update
    long.get_seq_length = long.get_query_offset = lambda *args, **kwargs: length - 1
    long.get_mask_sizes = lambda *args, **kwargs: (length, 0)
    zeros = torch.zeros((2, 1), dtype=torch.int64, device=device)
    probe = _ScoreProbe(length, autocast)
    try:
        with probe:
            decode(zeros, zeros, zeros.new_ones((2, length)), long)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unsupported("attention of an unknown build") from error
    if len(probe.layers) != len(cache.layers):
        raise Unsupported("attention of an unknown build")
    return probe.layers
