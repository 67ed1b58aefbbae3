"""The decision made before every launch: the kernel on its tensors' device, or else torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.kernels.forwards import Function
from constrained_gen.kernels.libraries import device_type_for
from constrained_gen.kernels.sites import Site


def safe_call(site: Site) -> Function:
    """A function that calls the site's kernel where that can work, and its reference elsewhere."""
    fused, reference, name = site.fused, site.reference, site.name
    device_type = device_type_for(site.library)
    # Liger breaks the graph, and the compiler fuses the reference by itself.
    eager_only = not site.library.compiles and reference is not None
    needs = f"{name} ({site.library.name}) needs its inputs and weights together on one GPU"

    def guarded(*args: Any, **kwargs: Any) -> Any:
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
            device = value.device
            return device if device.type == device_type and _all_on(device, args) else None
    return None


def call_on(
    device: torch.device, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls with `device` current, since Triton launches there wherever the tensors are."""
    backend = getattr(torch, device.type)
    if not hasattr(backend, "current_device") or backend.current_device() == device.index:
        return function(*args, **kwargs)
    with backend.device(device.index):
        return function(*args, **kwargs)


def _all_on(device: torch.device, values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if value.device != device:
                return False
        elif isinstance(value, nn.Module):
            if not _module_on(device, value):
                return False
        elif isinstance(value, (tuple, list)) and not _all_on(device, value):
            return False
    return True


def _module_on(device: torch.device, module: nn.Module) -> bool:
    # This runs before every launch, and `module.parameters()` takes several times as long.
    for weight in module._parameters.values():
        if weight is not None and weight.device != device:
            return False
    for buffer in module._buffers.values():
        if buffer is not None and buffer.device != device:
            return False
    for child in module._modules.values():
        if child is not None and not _module_on(device, child):
            return False
    return True
