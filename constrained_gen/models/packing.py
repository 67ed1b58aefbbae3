"""Faster linear layers for our copy of a model's modules on the CPU.

Packed weights are a second copy, so only a model that we loaded gets them, and only if they fit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from constrained_gen.container import available_memory
from constrained_gen.kernels import cpu_linear
from constrained_gen.kernels.placement import transformers_model
from constrained_gen.kernels.rebinding import method_of
from constrained_gen.models.support import (
    ModelState,
    inspect_model,
    weights_checksum,
    weights_version,
)

_LARGEST_SHARE = 0.4  # of available memory, which counts weights that are mapped from their file
_ONE_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PackedWeights:
    """Those of one model, for all its runners. Each is packed when it is first used."""

    def __init__(self) -> None:
        self.by_ids: dict[tuple[int, ...], cpu_linear.Linear] = {}  # of weights and biases
        self._made_from: tuple[Any, ...] = ()

    def verify(self, state: ModelState, checksum: Tensor) -> None:
        """Drops them if any of the model's weights has changed."""
        places = [(id(one), one.data_ptr()) for one in state.tensors]
        if (now := (places, weights_version(state), checksum.tolist())) != self._made_from:
            self.by_ids, self._made_from = {}, now


class _Joined:
    """Layers that are likely to get one input, and whose outputs then take one product."""

    def __init__(self, layers: list[Any], packed: PackedWeights):
        self.layers, self._packed = layers, packed
        self._ids = tuple(id(part) for one in layers for part in (one.weight, one.bias))
        self._widths = [len(one.weight) for one in layers]
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    @property
    def unpacked_bytes(self) -> int:
        stored = (getattr(one.weight, "qdata", one.weight) for one in self.layers)
        return 0 if self._ids in self._packed.by_ids else sum(one.nbytes for one in stored)

    def forward(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._unclaimed:
            if (linear := self._packed.by_ids.get(self._ids)) is None:
                linear = self._packed.by_ids[self._ids] = cpu_linear.packed(self.layers)
            if len(self.layers) == 1:
                return linear(x)
            self._unclaimed = dict(enumerate(linear(x).split_with_sizes(self._widths, -1)))
        found = self._unclaimed.pop(index)
        self._input = x if self._unclaimed else None
        return found.contiguous()


# Only runners keep the copies alive, so that they go when the model moves.
_allowed: weakref.WeakKeyDictionary[Any, Callable[[], PackedWeights | None]]
_allowed = weakref.WeakKeyDictionary()


def allow_packing(model: Any) -> None:
    _allowed[transformers_model(model)] = lambda: None


def replace_linears(copy: Any, model: Any) -> PackedWeights | None:
    """In a copy of the model's modules. Returns the packed weights, if it now runs on those."""
    layers = [one for one in copy.modules() if method_of(one) is nn.Linear.forward]
    for layer in layers:
        if forward := cpu_linear.unpacked_int8(layer.weight, layer.bias):
            layer.forward = forward
    if model not in _allowed:
        return None
    packed, state = _allowed[model]() or PackedWeights(), inspect_model(model)
    packed.verify(state, weights_checksum(state))
    packable = {one for one in layers if cpu_linear.can_pack(one.weight)}
    groups = [_Joined(group, packed) for group in _grouped(copy, packable)]
    needed = sum(group.unpacked_bytes for group in groups)
    if not groups or needed > _LARGEST_SHARE * available_memory():
        return None
    for group in groups:
        for index, layer in enumerate(group.layers):
            layer.forward = partial(group.forward, index)
    _allowed[model] = weakref.ref(packed)
    return packed


def _grouped(model: Any, layers: set[Any]) -> Iterator[list[Any]]:
    def kind(layer: Any) -> tuple[Any, ...]:
        return type(layer.weight), layer.weight.dtype, layer.weight.shape[1], layer.bias is None

    for module in model.modules():
        for names in _ONE_INPUT:
            group = [module._modules.get(name) for name in names]
            if layers.issuperset(group) and len(set(map(kind, group))) == 1:
                layers = layers.difference(group)
                yield group
    yield from ([one] for one in layers)
