"""Where a model computes, which under accelerate is not where its weights rest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn


def input_device(model: nn.Module) -> torch.device:
    """The device that `input_ids` must be on: the one where the embeddings are looked up.

    `model.device` is not enough: it is `meta` when the first layer is offloaded, and a vision
    tower's device when that comes first.
    """
    for start in (_embeddings(model), model):
        device = None if start is None else execution_device(start, within=model)
        if device is not None:
            return device
    if next(chain(model.parameters(), model.buffers()), None) is None:
        return torch.device("cpu")
    raise ValueError(
        "The model's weights are on the meta device and no accelerate hook loads them. "
        "Load it with from_pretrained(), or pass it to accelerate.dispatch_model()."
    )


def execution_device(module: nn.Module, within: nn.Module | None = None) -> torch.device | None:
    """The device on which `module` starts to compute; None if nothing says so.

    `within` is a model that holds it, since an ancestor's hook may be what brings in the weights.
    """
    # The nearest hook decides: one on an ancestor may move the weights before they are used.
    for holder in (module, *_ancestors(module, module if within is None else within)):
        device = hook_device(holder)
        if device is not None:
            return device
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
