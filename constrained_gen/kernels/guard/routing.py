"""The decision made before every launch: the kernel on its tensors' device, or else torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from constrained_gen.kernels.libraries import Function, Site, device_type_for


def safe_call(site: Site) -> Function:
    """A function that calls the site's kernel where that can work, and its reference elsewhere."""
    fused, reference, name = site.fused, site.reference, site.name
    device_type = device_type_for(site.library)
    # Liger breaks the graph, and the compiler fuses the reference by itself.
    eager_only = not site.library.compiles and reference is not None
    needs = f"{name} ({site.library.name}) needs its inputs and weights together on one GPU"

    current_index = _current_index_getter(device_type)
    is_of_type = f"is_{device_type}"

    def guarded(*args: Any, **kwargs: Any) -> Any:
        # Decoding pays for this at every step, so the usual call, with everything on the current
        # device, is recognised first and in few operations.
        usual = args and not kwargs and not is_dynamo_compiling()
        if usual and current_index is not None and getattr(args[-1], is_of_type, False):
            if len(args) == 2 and isinstance(args[0], Module):
                module, x = args
                index = x.get_device()
                if index == current_index() and _module_at(index, module):
                    return fused(module, x)
            elif _all_at(current_index(), args):
                return fused(*args)
        if not (eager_only and torch.compiler.is_compiling()):
            device = launch_device(device_type, args, kwargs)
            if device is not None:
                return call_on(device, fused, args, kwargs)
        if reference is None:
            raise RuntimeError(
                f"{needs}, and has no torch version. Move the module to a GPU, or load the model "
                "without this kernel."
            )
        # The torch versions would silently run packed sequences together.
        if kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None:
            raise ValueError(f"{needs} to keep packed sequences apart. Pad the batch instead.")
        return reference(*args, **kwargs)

    return guarded


def launch_device(
    device_type: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.device | None:
    """The device of that type which holds every tensor and weight of a call, if there is one."""
    if kwargs:
        # Integers passed by keyword, such as sequence lengths, may be on the host on purpose.
        given = kwargs.values()
        args += tuple(v for v in given if not isinstance(v, Tensor) or v.is_floating_point())
    for value in args:
        if isinstance(value, Tensor):
            fits = value.device.type == device_type and _all_at(value.get_device(), args)
            return value.device if fits else None
    return None


def call_on(
    device: torch.device, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls with `device` current, since Triton launches there wherever the tensors are."""
    if is_current(device):
        return function(*args, **kwargs)
    with getattr(torch, device.type).device(device.index):
        return function(*args, **kwargs)


def is_current(device: torch.device) -> bool:
    current = getattr(getattr(torch, device.type), "current_device", None)
    return current is None or device.index is None or current() == device.index


def _current_index_getter(device_type: str | None) -> Callable[[], int] | None:
    backend = None if device_type is None else getattr(torch, device_type)
    public = getattr(backend, "current_device", None)
    # The public function first checks that CUDA has started, which a tensor on it proves.
    return getattr(torch._C, "_cuda_getDevice", public) if device_type == "cuda" else public


def _all_at(index: int, values: Iterable[Any]) -> bool:
    """Whether all tensors and weights are on that accelerator; the CPU and `meta` have index -1."""
    for value in values:
        if isinstance(value, Tensor):
            if value.get_device() != index:
                return False
        elif isinstance(value, Module):
            if not _module_at(index, value):
                return False
        elif isinstance(value, (tuple, list)) and not _all_at(index, value):
            return False
    return True


def _module_at(index: int, module: Module) -> bool:
    # This runs before every launch, and `module.parameters()` takes several times as long.
    for weight in module._parameters.values():
        if weight is not None and weight.get_device() != index:
            return False
    if module._buffers and not _all_at(index, module._buffers.values()):
        return False
    if module._modules:
        for child in module._modules.values():
            if child is not None and not _module_at(index, child):
                return False
    return True
