"""What a launch may use of its GPU. Importing this file needs Triton."""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may have."""
    if device.type != "cuda":
        return 2**16
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """The keywords for programmatic dependent launch, of a kernel that calls `wait_for_inputs`.

    It shortens the gaps in a chain of small kernels. A small one should not `let_next_start`:
    programs then crowd onto the multiprocessors that are free, and the pass takes longer.
    """
    is_nvidia = device.type == "cuda" and not torch.version.hip and hasattr(cuda, "gdc_wait")
    if is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Every program must call it. Before that it may only read what is constant during a pass."""
    if EARLY:
        cuda.gdc_wait()


@triton.jit
def let_next_start(EARLY: tl.constexpr):
    """Call it after `wait_for_inputs`. The next kernel may then read those without waiting."""
    if EARLY:
        cuda.gdc_launch_dependents()
