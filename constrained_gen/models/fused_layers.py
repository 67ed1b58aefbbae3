"""Decoder layers of known families in fewer kernels, for our own copy of a model's modules.

Projections with one input share a launch, and the residual is added by the projection that ends a
block. Adapted or quantized projections run their own code. Importing this file needs Triton.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from constrained_gen.kernels import triton_delta_net, triton_linear, triton_ops
from constrained_gen.kernels.libraries import library_of
from constrained_gen.kernels.patching import activation_of, family_of, with_rope
from constrained_gen.kernels.rebinding import method_of, swap_of
from constrained_gen.models.recurrent import RecurrentLayers

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")


def fuse_layers(decoder: Any, recurrent: RecurrentLayers) -> _FusedLayer | None:
    """Call it after `patch`, whose kernels show which modules compute what we know them to.

    Returns the last layer, if it is fused and only a norm follows it.
    """
    layers = [one for one in decoder.modules() if type(one).__name__.endswith("DecoderLayer")]
    for layer in filter(_is_known, layers):
        layer.forward = _FusedLayer(layer, recurrent, layer is layers[0])
    count = family_of(decoder) and decoder.config.get_text_config().num_hidden_layers
    last = layers[-1].forward if len(layers) == count else None
    return last if isinstance(last, _FusedLayer) else None


def _is_known(layer: Any) -> bool:
    family, is_stock = family_of(layer), method_of(layer) is type(layer).forward
    if not (family and family.is_pre_norm and is_stock and not library_of(type(layer).forward)):
        return False
    if "self_attn" in layer._modules:
        return family_of(layer.self_attn) is family
    return family_of(layer.linear_attn) is family and triton_delta_net.takes(layer.linear_attn)


class _FusedLayer:
    """`x += mixer(norm(x))` and then `x += mlp(norm(x))`, for the packed tokens of a pass."""

    def __init__(self, layer: Any, recurrent: RecurrentLayers, is_first: bool):
        self.kept: Tensor | None = None  # the indices of the only tokens to finish
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._is_first, self._attention = is_first, layer._modules.get("self_attn")
        mixer, names = (
            (self._attention, _ATTENTION) if self._attention else (layer.linear_attn, _DELTA_NET)
        )
        *inputs, output = (getattr(mixer, name) for name in names)
        self._inputs, self._output = _Linears(inputs), _Linears([output])
        if self._attention is None:
            self._recur = recurrent.replace(mixer, triton_delta_net.delta_net)
        # Paged attention rotates queries and keys, in the kernel that stores the keys.
        self._defers_rope = _is_patched(mixer)
        if self._defers_rope:
            mixer.forward = partial(with_rope(type(mixer).forward, lambda q, k, *_: (q, k)), mixer)
        self._mlp = mlp = layer.mlp
        self._activation = activation_of(mlp.act_fn) if _is_patched(mlp) else None
        if self._activation:
            self._gate_up = _Linears([mlp.gate_proj, mlp.up_proj])
            self._down = _Linears([mlp.down_proj])
        elif "experts" in mlp._modules:
            _fuse_experts(mlp.experts)

    def __call__(self, hidden_states: Tensor, **given: Any) -> Tensor:
        x = hidden_states.clone() if self._is_first else hidden_states  # embeddings may be kept
        projected = self._inputs(self._norms[0](x))
        mixed = self._attend(x, projected, given) if self._attention else self._recur(projected)
        if self.kept is not None:
            x, mixed = x[:, self.kept], mixed[:, self.kept]
        x = self._output.added_to(x, mixed)
        normed = self._norms[1](x)
        if self._activation:
            return self._down.added_to(x, self._gate_up.gated(normed, self._activation))
        found: Tensor = self._mlp(normed)
        return x + (found[0] if isinstance(found, tuple) else found)

    def _attend(self, x: Tensor, projected: list[Tensor], given: dict[str, Any]) -> Any:
        """By attention's own code, to which the projections only hand their results."""
        state = vars(self._attention)
        state.update(zip(_ATTENTION, (partial(_first, one) for one in projected), strict=False))
        state["o_proj"] = _first
        angles = given["position_embeddings"] if self._defers_rope else None
        try:
            return self._attention(hidden_states=x, angles=angles, **given)[0]
        finally:
            for name in _ATTENTION:
                del state[name]


class _Linears:
    """Linear layers with one input."""

    def __init__(self, layers: list[Any]):
        self._layers = layers
        self._are_ordinary = all(map(_is_ordinary, layers))
        self._has_kernel = (
            self._are_ordinary
            and len({one.bias is None for one in layers}) == 1
            and triton_linear.takes([one.weight for one in layers])
        )

    def __call__(self, x: Tensor) -> list[Tensor]:
        return self._launch(x) or [one(x) for one in self._layers]

    def gated(self, x: Tensor, activation: str) -> Tensor:
        if (
            self._has_kernel
            and self._layers[0].bias is None
            and (found := self._launch(x, activation))
        ):
            return found[0]
        gate, up = self(x)
        return triton_ops.gated(gate, up, activation)

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """May write to `residual`."""
        (layer,) = self._layers
        if found := self._launch(x, None, residual.contiguous()):
            return found[0]
        if self._are_ordinary and layer.bias is None:
            residual[0].addmm_(x[0], layer.weight.T)
            return residual
        own: Tensor = layer(x)
        return residual + own

    def _launch(self, x: Tensor, *more: Any) -> list[Tensor] | None:
        takes = self._has_kernel and x.dtype == self._layers[0].weight.dtype
        return triton_linear.linear(x, self._layers, *more) if takes else None


def _fuse_experts(experts: Any) -> None:
    """For those of transformers 5, whose weights lie in one tensor for each projection."""
    weights = [experts._parameters.get(name) for name in ("gate_up_proj", "down_proj")]
    if not family_of(experts) or any(one is None for one in weights):
        return
    own, activation = experts.forward, activation_of(experts.act_fn) or ""

    def forward(x: Tensor, choices: Tensor, shares: Tensor) -> Any:
        if len(x) > triton_linear.MOST_EXPERT_TOKENS:
            return own(x, choices, shares)
        return triton_linear.experts(x, weights[0], weights[1], choices, shares, activation)

    if activation and triton_linear.takes(weights):
        experts.forward = forward


def _first(*given: Tensor) -> Tensor:
    return given[0]


def _is_patched(module: nn.Module) -> bool:
    swap = swap_of(method_of(module))
    return swap is not None and swap.author == "patch"


def _is_ordinary(layer: nn.Module) -> bool:
    is_stock = type(layer) is nn.Linear and method_of(layer) is nn.Linear.forward
    return is_stock and type(getattr(layer, "weight", None)) is nn.Parameter
