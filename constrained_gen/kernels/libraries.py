"""Whose kernel a function is, and launching it on its tensors' device, or else running torch."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

Function = Callable[..., Any]


@dataclass(frozen=True)
class Library:
    name: str
    #: Whether it makes the tensors' device current before every launch.
    selects_device: bool = False
    #: Whether its kernels are worth keeping under `torch.compile`.
    compiles: bool = True


LIGER = Library("Liger", compiles=False)
FLA = Library("flash-linear-attention", selects_device=True)
HUB = Library("Hub kernels")
_BY_PACKAGE = {
    "liger_kernel": LIGER,
    "fla": FLA,
    "causal_conv1d": Library("causal-conv1d", selects_device=True),
    "mamba_ssm": Library("mamba-ssm", selects_device=True),
}
# A Hub kernel is imported under a made-up name, from a folder named after its build.
_HUB_BUILD = re.compile(r"[/\\]torch\d*-(cxx\d+|cpu|cuda|metal|npu|rocm|universal|xpu)\b")


@dataclass(frozen=True)
class Site:
    """A third-party kernel that a module calls, and the torch function that computes the same."""

    library: Library
    name: str
    fused: Function
    reference: Function | None
    #: Whether transformers already avoids the kernel for CPU tensors.
    avoids_cpu: bool = False


def library_of(function: Any) -> Library | None:
    """The kernel package that defines `function`."""
    return _BY_PACKAGE.get(defining_module(function).partition(".")[0])


def library_of_forward(module: nn.Module, forward: Any) -> Library | None:
    """The library whose kernel `forward` launches when it runs as the forward of `module`."""
    library = library_of(forward)
    if library is not None:
        # Liger's forwards for whole models differ in the training loss alone.
        whole_model = defining_module(forward).startswith("liger_kernel.transformers.model.")
        return None if whole_model else library
    if not hasattr(type(module), "kernel_layer_name") or forward is type(module).forward:
        return None
    name = str(getattr(forward, "__qualname__", ""))
    path = getattr(getattr(forward, "__code__", None), "co_filename", "")
    from_hub = (
        # That attribute stays when somebody, accelerate for one, wraps the kernel's forward.
        ("_kernel_repo" in vars(module) and name.endswith(".forward"))
        or defining_module(forward).startswith("kernels.")
        or _HUB_BUILD.search(path)
    )
    return HUB if from_hub else None


def device_type_for(library: Library) -> str | None:
    """The kind of device on which the library's kernels run; None if they cannot run here."""
    if library is HUB:
        return accelerator_type()
    # If its driver probe failed at import, fla stays bound to the CPU and fails on a GPU too.
    if library is FLA and getattr(sys.modules.get("fla.utils"), "device_platform", "") == "cpu":
        return None
    if library in (LIGER, FLA):
        return triton_device_type()
    return "cuda" if torch.cuda.is_available() else None


@functools.cache
def triton_device_type() -> str | None:
    """The kind of device that Triton launches on; None without Triton or a working driver."""
    try:
        from triton.runtime import driver

        backend = str(driver.active.get_current_target().backend)
    except Exception:  # No GPU, no C compiler, no libcuda: each raises something else.
        return None
    return {"hip": "cuda", "cpu": None}.get(backend, backend)


def accelerator_type() -> str | None:
    for name in ("cuda", "xpu", "npu", "mlu", "mps"):
        is_available = getattr(getattr(torch, name, None), "is_available", None)
        if is_available is not None and is_available():
            return name
    return None


def defining_module(function: Any) -> str:
    return str(getattr(function, "__module__", None) or "")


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
