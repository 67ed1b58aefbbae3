"""Where a model computes, and moving inputs there. Under accelerate, weights may be elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def input_device(model: nn.Module) -> torch.device:
    """The device that `input_ids` must be on: the one where the embeddings are looked up.

    `model.device` is not enough: it is `meta` when the first layer is offloaded, and a vision
    tower's device when that comes first.
    """
    embeddings = _embeddings(model)
    start = model if embeddings is None else embeddings
    # The nearest hook decides: one on an ancestor may move the weights before they are used.
    hooked = filter(None, map(hook_device, (start, *_ancestors(start, model))))
    if device := next(hooked, None) or execution_device(start) or execution_device(model):
        return device
    if next(chain(model.parameters(), model.buffers()), None) is None:
        return torch.device("cpu")
    raise ValueError(
        "The model's weights are on the meta device and no accelerate hook loads them. "
        "Load it with from_pretrained(), or pass it to accelerate.dispatch_model()."
    )


def on_device(inputs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """A model's inputs, with those that are tensors moved to `device`."""
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def execution_device(module: nn.Module) -> torch.device | None:
    """The device on which `module` starts to compute; None if nothing says so."""
    return next(filter(None, map(own_device, module.modules())), None)


def own_device(module: nn.Module) -> torch.device | None:
    """The device named by the module's hook, or else that of its own tensors."""
    device = hook_device(module)
    if device is not None:
        return device
    tensors = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def hook_device(module: nn.Module) -> torch.device | None:
    """The device to which an accelerate hook sends the module's inputs."""
    for hook in hooks(module):
        device = getattr(hook, "execution_device", None)
        if device is not None and device not in ("meta", "disk", torch.device("meta")):
            return torch.device(device)
    return None


def hooks(module: nn.Module) -> Iterator[Any]:
    """The accelerate hooks on a module, with chains of hooks taken apart."""
    pending: list[Any] = [vars(module).get("_hf_hook")]
    while pending:
        hook = pending.pop(0)
        if hasattr(hook, "hooks"):
            pending[:0] = hook.hooks
        elif hook is not None:
            yield hook


def _embeddings(model: Any) -> nn.Module | None:
    try:
        embeddings = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embeddings if isinstance(embeddings, nn.Module) else None


def _ancestors(module: nn.Module, root: nn.Module) -> Iterator[nn.Module]:
    """The modules that hold `module`, nearest first."""
    name = next((name for name, part in root.named_modules() if part is module), "")
    while name:
        name = name.rpartition(".")[0]
        yield root.get_submodule(name)


def accept_inputs_from_anywhere(model: nn.Module) -> None:
    """Makes a model move its inputs to its device. PEFT's calls reach its base model first."""
    outer = transformers_model(model)
    if outer is None:
        return
    for part in (outer, getattr(outer, "base_model", outer)):
        has_embeddings = isinstance(getattr(_embeddings(part), "weight", None), Tensor)
        if has_embeddings and _move_inputs not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_move_inputs, with_kwargs=True, prepend=True)


def transformers_model(model: nn.Module) -> nn.Module | None:
    """The outermost transformers model beneath wrappers such as PEFT's and torch.compile's."""
    # Wrappers forward the attributes of what they wrap, but not those of its class.
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix")), None)


# Pickled models name this hook.
def _move_inputs(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    tokens = args[0] if args else kwargs.get("input_ids")
    if tokens is None:
        tokens = kwargs.get("inputs_embeds")
    if not isinstance(tokens, Tensor):
        return None
    embeddings = model.get_input_embeddings()
    source, target = tokens.device, embeddings.weight.device
    if source == target or target.type == "meta":
        return None
    if hasattr(model, "_hf_hook") or hasattr(embeddings, "_hf_hook"):
        return None  # Accelerate's hooks move inputs themselves.
    return _moved(args, source, target), _moved(kwargs, source, target)


def _moved(value: Any, source: torch.device, target: torch.device) -> Any:
    """What lies on a third device was put there on purpose, and stays."""
    if isinstance(value, Tensor):
        return value.to(target) if value.device == source else value
    if type(value) is dict:
        return {key: _moved(item, source, target) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, source, target) for item in value)
    return value


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Through pinned memory on CUDA, so that the host does not wait for the pass under way."""
    if device.type != "cuda":
        return torch.tensor(np.asarray(values), dtype=dtype, device=device)
    return pinned(values, dtype).to(device, non_blocking=True)


def pinned(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy in pinned memory. `Tensor.pin_memory` takes ten times as long."""
    given = np.asarray(values)
    host = torch.empty(given.shape, dtype=dtype, device="cpu", pin_memory=True)
    host.numpy()[...] = given
    return host


class AsyncCopy:
    """A tensor on its way to the host. Reading it does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor):
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)  # others get no event to wait on
        self._done: Any = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.get_device()).record_event()

    def numpy(self) -> NDArray[Any]:
        if self._done:
            self._done.synchronize()
        return self._host.numpy()
