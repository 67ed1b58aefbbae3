"""Random numbers that depend only on a seed per row. Importing this file needs Triton."""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _exponential(seeds, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    uniform = tl.rand(tl.load(seeds + row), column) + 2e-10
    # Small values decide the draw, and there `1 - uniform` would round them away.
    value = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
    tl.store(out + row * WIDTH + column, value, mask=column < WIDTH)


def exponential(seeds: Tensor, width: int) -> Tensor:
    """A row of `width` draws from the exponential distribution for each seed."""
    out = torch.empty((len(seeds), width), dtype=torch.float32, device=seeds.device)
    _exponential[(len(seeds), -(-width // _COLUMNS))](
        seeds, out, width, _COLUMNS, enable_fp_fusion=True
    )
    return out
