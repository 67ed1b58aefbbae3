"""Faster layers for our copy of a model's modules on the CPU.

Packed weights are a second copy, so only a model that we loaded gets them, and only if they fit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.container import available_memory
from constrained_gen.kernels import cpu_linear, formulas
from constrained_gen.kernels.cpu_linear import Linear
from constrained_gen.kernels.patching import activation_of, family_of
from constrained_gen.kernels.placement import transformers_model
from constrained_gen.kernels.rebinding import method_of
from constrained_gen.models import attention
from constrained_gen.models.support import (
    ModelState,
    inspect_model,
    weights_checksum,
    weights_version,
)

_LARGEST_SHARE = 0.4  # of available memory, which counts weights that are mapped from their file
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3")


class PackedWeights:
    """Those of one model, for all its runners. Each is packed when it is first used."""

    def __init__(self) -> None:
        self.by_ids: dict[tuple[int, ...], Linear] = {}  # of weights and biases
        self._made_from: tuple[Any, ...] = ()

    def verify(self, state: ModelState, checksum: Tensor) -> None:
        """Drops them if any of the model's weights has changed."""
        places = [(id(one), one.data_ptr()) for one in state.tensors]
        if (now := (places, weights_version(state), checksum.tolist())) != self._made_from:
            self.by_ids, self._made_from = {}, now

    def linear(self, *layers: Any) -> Linear:
        """For layers with one input: their outputs, side by side."""
        ids = tuple(id(part) for one in layers for part in (one.weight, one.bias))
        return partial(self._multiply, ids, layers)

    def _multiply(self, ids: tuple[int, ...], layers: tuple[Any, ...], x: Tensor) -> Tensor:
        if (linear := self.by_ids.get(ids)) is None:
            linear = self.by_ids[ids] = cpu_linear.packed(layers)
        return linear(x)


# Only runners keep the copies alive, so that they go when the model moves.
_allowed: weakref.WeakKeyDictionary[Any, Callable[[], PackedWeights | None]]
_allowed = weakref.WeakKeyDictionary()


def allow_packing(model: Any) -> None:
    _allowed[transformers_model(model)] = lambda: None


def may_pack(model: Any) -> bool:
    return model in _allowed


def replace_layers(copy: Any, model: Any) -> PackedWeights | None:
    """In a copy of the model's modules. Returns the packed weights, if it now runs on those."""
    linears = [one for one in copy.modules() if method_of(one) is nn.Linear.forward]
    packable = [one for one in linears if may_pack(model) and cpu_linear.can_pack(one.weight)]
    packed = _packed_weights(model, packable) if packable else None
    for layer in copy.modules():
        if packed and _is_like_llama(layer):
            layer.forward = _LlamaLayer(layer, packed)
    for layer in linears:
        if packed and cpu_linear.can_pack(layer.weight):
            layer.forward = packed.linear(layer)
        elif forward := cpu_linear.unpacked(layer):
            layer.forward = forward
    return packed


def _packed_weights(model: Any, layers: list[Any]) -> PackedWeights | None:
    packed, state = _allowed[model]() or PackedWeights(), inspect_model(model)
    packed.verify(state, weights_checksum(state))
    held = {one for ids in list(packed.by_ids) for one in ids}
    new = (getattr(one.weight, "qdata", one.weight) for one in layers if id(one.weight) not in held)
    if sum(one.nbytes for one in new) > _LARGEST_SHARE * available_memory():
        return None
    _allowed[model] = weakref.ref(packed)
    return packed


def _is_like_llama(layer: Any) -> bool:
    """With no adapter, and with nothing in it that another library has replaced."""
    family = family_of(layer)
    if not family or family.prefix not in _LIKE_LLAMA or "self_attn" not in layer._modules:
        return False
    linears = [one for one in layer.modules() if type(one) is nn.Linear]
    others = (one for one in layer.modules() if one not in linears and not activation_of(one))
    return (
        all(method_of(one) is type(one).forward for one in layer.modules())
        and all(family_of(one) is family for one in others)
        and activation_of(layer.mlp.act_fn) is not None
        and all(cpu_linear.can_pack(one.weight) for one in linears)
        and len({(type(one.weight), one.weight.dtype) for one in linears}) == 1
    )


class _LlamaLayer:
    """The layer in fewer operators. In a small pass, calling them takes as long as the products."""

    def __init__(self, layer: Any, packed: PackedWeights):
        mixer, mlp = layer.self_attn, layer.mlp
        self._inputs = packed.linear(mixer.q_proj, mixer.k_proj, mixer.v_proj)
        self._gate_up = packed.linear(mlp.gate_proj, mlp.up_proj)
        self._output, self._down = packed.linear(mixer.o_proj), packed.linear(mlp.down_proj)
        self._norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(one) for name, one in mixer.named_children() if "_norm" in name]
        self._activation, self._scale = activation_of(mlp.act_fn) or "", mixer.scaling
        self._width = width = mixer.head_dim
        self._heads = len(mixer.q_proj.weight) // width, len(mixer.k_proj.weight) // width
        self._signs = layer.input_layernorm.weight.new_ones(width)
        self._signs[: width // 2] = -1

    def __call__(self, hidden_states: Tensor, position_embeddings: Any, **given: Any) -> Tensor:
        x, heads, width = hidden_states[0], self._heads, self._width
        projected = self._inputs(self._norms[0](x)).view(len(x), -1, width)
        rotated, value = projected.split_with_sizes([sum(heads), heads[1]], 1)
        if self._head_norms:
            pairs = zip(self._head_norms, rotated.split_with_sizes(heads, 1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in pairs], 1)
        cos, sin = (one.transpose(0, 1) for one in position_embeddings)
        rotated = (rotated * cos).addcmul_(rotated.roll(width // 2, -1), sin * self._signs)
        query, key = rotated.split_with_sizes(heads, 1)
        mixed = attention.attend_paged(query, key, value, self._scale)
        x = self._output(mixed.flatten(1)).add_(x)
        gate, up = self._gate_up(self._norms[1](x)).chunk(2, -1)
        return self._down(formulas.gated(gate, up, self._activation)).add_(x)[None]


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, eps = module.weight, module.variance_epsilon
    return lambda x: torch.rms_norm(x, weight.shape, weight, eps)
