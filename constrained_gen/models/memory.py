"""The memory that is left beside a model."""

from __future__ import annotations

import torch

from constrained_gen.container import available_memory

EXPECTED_TOKENS = 512  # of an output, that memory is set aside for until it turns out longer
_DEFAULT_SHARE, _LARGEST_SHARE = 0.25, 0.8  # of free memory
# These hand out more than there is, and the system then swaps or ends the process.
_OVERCOMMITTING = ("cpu", "mps")


def cache_memory(device: torch.device, limit: int | None) -> int:
    """What a cache may take. Without a `limit`, that leaves room for the caller's other work."""
    if limit is None:
        return int(_DEFAULT_SHARE * free_memory(device))
    return min(limit, largest_cache(device, 0)) if device.type in _OVERCOMMITTING else limit


def largest_cache(device: torch.device, present: int) -> int:
    """For one that replaces a cache of `present` bytes."""
    spare = int(_LARGEST_SHARE * free_memory(device))
    # Pages that were never written still count as free.
    return max(present, spare) if device.type in _OVERCOMMITTING else present + spare


def free_memory(device: torch.device) -> int:
    backend = getattr(torch, device.type, None)
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, used = (
            stats[f"{one}_bytes"]["all"]["current"] for one in ("reserved", "allocated")
        )
        return int(torch.cuda.mem_get_info(device)[0] + reserved - used)
    if device.type == "mps":  # which has a share of the host's memory
        spare = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return max(min(spare, available_memory()), 0)
    if backend and hasattr(backend, "memory_allocated"):  # not every XPU has `mem_get_info`
        total = backend.get_device_properties(device).total_memory
        return int(total - backend.memory_allocated(device))
    return available_memory()


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has a class of its own.
    words = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(word in str(error).lower() for word in words)
