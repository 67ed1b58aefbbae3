"""Whether a kernel's answer is the reference's, up to rounding."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.kernels import formulas
from constrained_gen.kernels.fused.fusions import Fusion
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.kernels.placement import execution_device

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def distance(got: Any, expected: Any) -> float:
    """The relative error of the worst row; infinite for NaN or another shape."""
    if isinstance(expected, tuple | list) and isinstance(got, tuple | list):
        return max(map(distance, got, expected), default=0.0)
    if not isinstance(expected, Tensor) or expected.numel() == 0:
        return 0.0
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return math.inf
    lengths = expected.float().norm(dim=-1)
    # A row that is almost zero has no meaningful relative error.
    lengths = lengths.clamp(min=max(float(lengths.mean()) * 0.1, 1e-30))
    error = float(((got.float() - expected.float()).norm(dim=-1) / lengths).max())
    return math.inf if math.isnan(error) else error


def mismatch(fusion: Fusion, module: nn.Module, launcher: Launcher) -> str | None:
    """Why one of our kernels must not replace the module's own code; None if it may."""
    if launcher.device_type is None:
        launcher = Launcher(formulas, "cpu")
    device = execution_device(module)
    if device is None or device.type != launcher.device_type:
        device = torch.device(launcher.device_type or "cpu")
    # Float32 shows small differences in the formula; the module's own type shows its rounding.
    in_use = {torch.float32, *(weight.dtype for weight in module.parameters())}
    for dtype, tolerance in TOLERANCES.items():
        if dtype not in in_use:
            continue
        try:
            got, expected = _outputs(fusion, launcher, device, dtype)
        except Exception as error:  # Triton's compiler has errors of many kinds.
            return f"it cannot be compared ({type(error).__name__}: {error})"
        if got is None:
            return "it does not support this shape"
        if (found := distance(got, expected)) > tolerance:
            return f"it disagrees with the reference (relative error {found:.2g} in {dtype})"
    return None


def _outputs(
    fusion: Fusion, launcher: Launcher, device: torch.device, dtype: torch.dtype
) -> tuple[Any, Any]:
    # A generator of our own leaves the user's random stream where it was.
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return fusion.outputs(launcher, draw)
