"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A pass over few tokens is a chain of kernels of microseconds each, and the gaps between them count.
Importing this file needs Triton.
"""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """The keywords of a launch, for a kernel that calls `wait_for_inputs`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip and hasattr(cuda, "gdc_wait")
    if is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Until every program has called this, it may write nothing, and read only what is constant
    during a pass. From then on the next kernel may start."""
    if EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
