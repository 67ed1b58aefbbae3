"""The memory that is left beside a model."""

from __future__ import annotations

import psutil
import torch

EXPECTED_TOKENS = 512  # of an output, that memory is set aside for until it turns out longer
_DEFAULT_SHARE = 0.25


def default_memory(device: torch.device) -> int:
    """What we take unless told otherwise. It leaves room for the caller's other work."""
    return int(_DEFAULT_SHARE * free_memory(device))


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    idle = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return int(torch.cuda.mem_get_info(device)[0] + idle)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has a class of its own.
    words = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(word in str(error).lower() for word in words)
