"""Whether the runtime may take a model as it is now, how to call it, and when it has changed."""

from __future__ import annotations

import inspect
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin, PreTrainedModel, cache_utils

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
_CACHE_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("DynamicCompressedLayer", "LinearAttentionAndFullAttentionLayer"),
    "LinearAttentionAndSlidingWindowAttentionLayer",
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


def weights_checksum(state: ModelState) -> bytes:
    """Covers every bit, since a step of training may change a few rows of one weight."""
    sums = []
    for one in {id(one): one for one in state.tensors}.values():
        if type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided and one.numel():
            data = one.detach().contiguous().view(-1).view(torch.uint8)
            is_aligned = len(data) % 8 == data.storage_offset() % 8 == 0
            sums.append((data.view(torch.int64) if is_aligned else data).sum())
    device = state.tensors[0].device
    return torch.stack([one.to(device) for one in sums]).cpu().numpy().tobytes()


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
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the device {device.type}")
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


def takes(model: Any, keyword: str) -> bool:
    # PEFT and `torch.compile` wrap the model in a `forward` that takes anything.
    inner = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)
    return keyword in inspect.signature(type(inner).forward).parameters


def cache_keyword(model: Any, among: Sequence[str] = CACHE_KEYWORDS[:2]) -> str | None:
    return next((name for name in among if takes(model, name)), None)
