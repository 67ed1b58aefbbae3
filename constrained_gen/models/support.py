"""Whether the runtime may take a model as it is now, when it has changed, and its keywords."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import GenerationMixin, PreTrainedModel

from constrained_gen.kernels.placement import hooks
from constrained_gen.kernels.rebinding import is_stock_or_kernel, method_of, swap_of
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.length_limits import changes_with_length

_SCALARS = {bool, int, float, str}
_CONTAINERS = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict}
# transformers' own record outputs on request, and ours move inputs to the model.
_HARMLESS_HOOKS = ("transformers.utils", "constrained_gen.")
# Gradient checkpointing leaves these on the embeddings.
_GRADIENT_HOOKS = (
    "transformers.modeling_utils.make_inputs_require_grads",
    "peft.peft_model.make_inputs_require_grad",
    "peft.utils.other.make_inputs_require_grad",
)
# transformers 5.27 renamed `past_key_values` to `cache`. Recurrent models have the third.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class ModelState(NamedTuple):
    """A snapshot of a model, by which its runner is looked up."""

    model: Any  # without the wrappers of PEFT and `torch.compile`
    autocast: torch.dtype | None
    key: tuple[Any, ...]  # changes when our copy of the modules, or a CUDA graph, goes stale
    tensors: list[Tensor]


def inspect_model(model: Any) -> ModelState:
    """Raises `Unsupported` for what shows without a forward pass."""
    model = _unwrapped(model)
    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False):
        raise Unsupported("an encoder-decoder")
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention that is not causal")
    if config.output_hidden_states or config.output_attentions:
        raise Unsupported("a config that asks for hidden states or attentions")
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        raise Unsupported("a hook on all modules")
    key: list[Any] = [config._attn_implementation, *_scalars(vars(config))]
    tensors: list[Tensor] = []
    modules = [model]
    for module in modules:  # a third of the time of `model.modules()`
        if module is None:
            continue
        state = vars(module)
        modules += state["_modules"].values()
        if type(module) in _CONTAINERS:  # PEFT adds seven to each layer that it adapts
            tensors += state["_parameters"].values()
            continue
        key += id(module), _checked_forward(module)
        if changes_with_length(state.get("rope_type")):
            continue  # stock `generate` rewrites its buffers, and we use a table instead
        key += _scalars(state)
        if "_active_adapter" in state:
            key += _adapter_state(state)
        tensors += state["_parameters"].values()
        tensors += state["_buffers"].values()
    tensors = [one for one in tensors if one is not None]
    device = _device_of([one for one in tensors if isinstance(one, nn.Parameter)])
    casting = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if casting else None
    key += [autocast, *map(id, tensors), *(tensor.data_ptr() for tensor in tensors)]
    return ModelState(model, autocast, tuple(key), tensors)


def weights_version(state: ModelState) -> bytes:
    """torch's counts of edits in place. They miss fused optimizers, `.data` and custom kernels."""
    return repr([0 if one.is_inference() else one._version for one in state.tensors]).encode()


def weights_checksum(state: ModelState) -> Tensor:
    """Covers every bit, since a step of training may change a few rows of one weight."""
    sums = []
    for one in {id(one): one for one in state.tensors}.values():
        if type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided and one.numel():
            data = one.detach().contiguous().view(-1).view(torch.uint8)
            is_aligned = len(data) % 8 == data.storage_offset() % 8 == 0
            sums.append((data.view(torch.int64) if is_aligned else data).sum())
    device = state.tensors[0].device
    return torch.stack([one.to(device) for one in sums]) if sums else torch.zeros(0, device=device)


def _unwrapped(model: Any) -> Any:
    while not isinstance(model, PreTrainedModel):
        _checked_forward(model)
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(model, "get_base_model") and hasattr(model, "peft_config"):
            _check_adapters(model.peft_config)
            model = model.get_base_model()
        else:
            raise Unsupported(f"the model's class, {type(model).__name__}")
    if (
        "generate" in vars(model)
        or getattr(type(model), "generate", None) is not GenerationMixin.generate
    ):
        raise Unsupported(f"a generate of its own in {type(model).__name__}")
    _check_adapters(vars(model).get("peft_config", {}))
    return model


def _check_adapters(configs: dict[str, Any]) -> None:
    for config in configs.values():
        # Other kinds act on the inputs, and not only inside the layers that they replace.
        is_layerwise = getattr(config.peft_type, "value", None) in ("LORA", "IA3")
        if not is_layerwise or getattr(config, "alora_invocation_tokens", None):
            raise Unsupported(f"the adapter's kind, {type(config).__name__}")


def _checked_forward(module: nn.Module) -> Any:
    """The function that the module runs. Hooks and wrappers would not run in a CUDA graph."""
    state, kind = vars(module), type(module)
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in chain(module._forward_hooks.values(), module._forward_pre_hooks.values()):
            name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__name__', '')}"
            if not name.startswith(_HARMLESS_HOOKS) and name not in _GRADIENT_HOOKS:
                raise Unsupported(f"a hook on {kind.__name__}")
    if module.training and (isinstance(module, PreTrainedModel) or state.get("p")):
        raise Unsupported("training mode; call model.eval()")
    if "forward" not in state and "_hf_hook" not in state:
        return kind.forward
    for hook in hooks(module):
        if type(hook).__name__ != "AlignDevicesHook" or hook.offload:
            raise Unsupported("offloading or several devices")
    forward = method_of(module)
    if _is_compiled(module):
        return kind.forward
    if not (swap_of(forward) or is_stock_or_kernel(module, forward)):
        raise Unsupported(f"a replaced forward of {kind.__name__}")
    return forward


def _is_compiled(module: nn.Module) -> bool:
    """Whether its `forward` is what `torch.compile` made of its own."""
    wrapped = getattr(module.forward, "_torchdynamo_orig_callable", None)
    return (
        hasattr(module, "_orig_mod") or getattr(wrapped, "__func__", None) is type(module).forward
    )


def _device_of(weights: list[nn.Parameter]) -> torch.device:
    if any(type(one).__name__ == "DTensor" for one in weights):
        raise Unsupported("sharded weights")
    device, *others = {one.device for one in weights}
    if others or device.type == "meta":
        raise Unsupported("offloading or several devices")
    if not torch.amp.is_autocast_available(device.type):
        raise Unsupported(f"the device {device.type}, for which this torch has no autocast")
    return device


def _adapter_state(state: dict[str, Any]) -> tuple[Any, ...]:
    """What PEFT keeps beside the weights, on each layer that it adapts."""
    scaling = state.get("scaling")
    return (
        tuple(state["_active_adapter"] or ()),
        state.get("_disable_adapters"),
        tuple(state.get("merged_adapters", ())),
        tuple(scaling.values()) if isinstance(scaling, dict) else None,
    )


def _scalars(state: dict[str, Any]) -> list[Any]:
    return [value for name, value in state.items() if type(value) in _SCALARS and name[0] != "_"]


def takes(model: Any, keyword: str) -> bool:
    # PEFT and `torch.compile` wrap the model in a `forward` that takes anything.
    inner = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)
    return keyword in inspect.signature(type(inner).forward).parameters


def cache_keyword(model: Any, among: Sequence[str] = CACHE_KEYWORDS[:2]) -> str | None:
    return next((name for name in among if takes(model, name)), None)
