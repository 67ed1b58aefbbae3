"""Attention that a model writes out itself, as Bloom and MPT do: a product, a softmax, a product.

The model gets each token as a row of its own, which it takes for a text of one token. We note the
operands of the first product, and give the result of paged attention for the second. What the
model does to the scores in between is measured once: a scale, a window, and ALiBi's slopes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from constrained_gen.kernels.attention.cache import AttentionSpec, PagedAttention, Window
from constrained_gen.models.attention import Unsupported

_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm")
_LONGEST_PROBE = 8192  # tokens
_PRODUCT = 1024.0  # of a query and a key in the probe; rounding a bias hardly shows beside it


class InlineLayer(NamedTuple):
    spec: AttentionSpec
    scale: float
    slopes: Tensor | None


class CacheLength(int):
    """Zero. A model that counts positions from it gets `positions` from `InlinePass`."""

    positions: Tensor


class _Interceptor(TorchFunctionMode):
    """Finds attention among torch's calls, where each row has one query."""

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
            if right.ndim > 2:  # and so no weight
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
    """Layers are told apart by the order of their calls."""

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
    """Two rows decode after a long text. Their products are set to 0, and to `_PRODUCT`."""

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
        if not (
            is_seen[-size:].all()
            and ((bias - line).abs() <= allowed).all()
            and (
                (raised - line - scale * _PRODUCT).abs() <= allowed + rounding * raised.abs()
            ).all()
        ):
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
    ripple = torch.arange(length, device=device).cos()[:, None]

    def update(key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key.expand(-1, -1, length, -1), value * ripple.to(value.dtype)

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
