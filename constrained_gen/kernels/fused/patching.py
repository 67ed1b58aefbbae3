"""`patch` and `unpatch`: our own fused kernels, on one model at a time."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from constrained_gen.kernels.forwards import (
    Function,
    Swap,
    hook_is_lost,
    method_of,
    restore_hook,
    swap_in,
    swap_of,
    swap_out,
)
from constrained_gen.kernels.fused.agreement import mismatch
from constrained_gen.kernels.fused.families import activation_of
from constrained_gen.kernels.fused.fusions import NoKernel, fusion_for
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.kernels.guard.guarding import modules_of
from constrained_gen.kernels.libraries import library_of, library_of_forward

_NOTHING_TO_FUSE = (
    nn.Linear,
    nn.Embedding,
    nn.Dropout,
    nn.Identity,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
)


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by module name."""

    #: The kind of device on which the kernels run; None if this machine has none.
    device_type: str | None
    #: The kernel that each patched module got.
    patched: dict[str, str] = field(default_factory=dict)
    #: Known modules whose kernel failed its comparison, and how.
    rejected: dict[str, str] = field(default_factory=dict)
    #: Modules for which there is no kernel, and why.
    unknown: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = {"Patched": self.patched, "Rejected": self.rejected, "Left alone": self.unknown}
        lines = [
            f"{title}: {count} × {what}"
            for title, modules in parts.items()
            for what, count in Counter(modules.values()).items()
        ]
        if self.device_type is None:
            lines.append("Triton has no device here, so every module runs its torch code.")
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Gives this model fused RMSNorm, SwiGLU or GeGLU, and RoPE; `unpatch` takes them out.

    Each kernel is compared with the module's own code first, and left out with a warning if they
    disagree. A patched module still runs its own code on the CPU, under `torch.compile` and when
    gradients are recorded. Weights, the state dict and other models stay as they are.
    """
    modules = modules_of(model)
    launcher = Launcher.for_this_machine()
    if launcher.device_type is None and torch.cuda.is_available():
        warnings.warn(
            "Triton is missing or cannot use the GPU, so patch() will not speed anything up. "
            "Install triton and a C compiler.",
            stacklevel=2,
        )
    report = PatchReport(launcher.device_type)
    # Layers of one kind share a function, or torch.compile would treat each as new code.
    forwards: dict[tuple[Any, ...], Function] = {}
    for name, module in modules.items():
        if hook_is_lost(module):
            restore_hook(module)
        swap_out(module, "patch")
        if isinstance(module, _NOTHING_TO_FUSE) or activation_of(module) is not None:
            continue
        kind = type(module)
        try:
            fusion = fusion_for(module)
            if fusion is None:
                continue
            previous = _replaceable_forward(module)
        except NoKernel as unknown:
            report.unknown[name] = f"{kind.__name__}: {unknown}"
            continue
        if (fault := mismatch(fusion, module, launcher)) is not None:
            report.rejected[name] = f"{fusion.kernel} for {kind.__name__}: {fault}"
            continue
        key = (kind, previous, type(getattr(module, "act_fn", None)))
        if key not in forwards:
            forwards[key] = fusion.forward(launcher)
        swap_in(module, forwards[key], Swap("patch", previous, fusion.kernel))
        report.patched[name] = fusion.kernel
    for reason, count in Counter(report.rejected.values()).items():
        warnings.warn(f"Left out in {count} module(s): {reason}.", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module back the forward that it had before `patch`."""
    for module in modules_of(model).values():
        swap_out(module, "patch")


def _replaceable_forward(module: nn.Module) -> Function:
    """The module's present forward, provided that it only does what its class does."""
    own, forward = type(module).forward, method_of(module)
    if library_of(own) is not None:
        raise NoKernel("another library has replaced the forward of its class")
    if forward is None or not (
        forward is own or swap_of(forward) or library_of_forward(module, forward)
    ):
        raise NoKernel("it has been given a custom forward")
    return forward
