"""Whose kernel a function is, and on which kind of device that library can launch it."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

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
        return _accelerator_type()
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


def _accelerator_type() -> str | None:
    for name in ("cuda", "xpu", "npu", "mlu", "mps"):
        is_available = getattr(getattr(torch, name, None), "is_available", None)
        if is_available is not None and is_available():
            return name
    return None


def defining_module(function: Any) -> str:
    return str(getattr(function, "__module__", None) or "")
