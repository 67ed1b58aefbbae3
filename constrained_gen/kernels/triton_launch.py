"""What a launch may use of its GPU. Importing this file needs Triton."""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


class DeviceLimits(NamedTuple):
    arch: int | str  # as Triton names it: 75 for NVIDIA's sm75, or AMD's "gfx942"
    shared_memory: int  # the bytes that one program may have
    multiprocessors: int
    warp_size: int = 32

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def is_hopper_or_later(self) -> bool:
        return not self.is_amd and self.arch >= 90

    @property
    def has_matrix_units(self) -> bool:
        """For `tl.dot` in half precision. Triton does not use those of a V100 or a T4."""
        if self.is_amd:
            return not self.arch.startswith(("gfx900", "gfx906", "gfx10"))
        return self.arch >= 80

    def stages(self, wanted: int) -> int:
        """Two are the default of AMD's compiler, and its GPUs have little shared memory."""
        return min(wanted, 2) if self.is_amd else wanted


@cache
def limits_of(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":  # Triton's interpreter, or another vendor's backend
        return DeviceLimits(80, 2**16, 132)
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target, found = driver.get_current_target(), driver.get_current_device()
    own = driver.utils.get_device_properties(found)
    return DeviceLimits(
        target.arch, own["max_shared_mem"], own["multiprocessor_count"], target.warp_size
    )


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """The keywords for programmatic dependent launch, of a kernel that calls `wait_for_inputs`.

    It shortens the gaps in a chain of small kernels. A small one should not `let_next_start`:
    programs then crowd onto the multiprocessors that are free, and the pass takes longer.
    """
    if limits_of(device).is_hopper_or_later and hasattr(cuda, "gdc_wait"):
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
