"""The cores and the memory that this process may use, which cgroups may limit, as in Docker."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
from cachetools.func import ttl_cache

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@ttl_cache(1, ttl=1)  # each pass on the CPU asks
def usable_cores() -> int:
    """A quota is rounded down, since a thread that is throttled holds up the others."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # "max" and -1 mean no limit
                counts.append(max(int(quota) // int(period), 1))
    return min(counts)


def available_memory() -> int:
    """The bytes that can be taken before the kernel swaps, or ends the process."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limits = _words(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        amounts += (int(limit) - _used(group) for limit in limits if limit.isdigit())
    return max(int(min(amounts)), 0)


def _used(group: Path) -> int:
    """Cached files give way, except those that are mapped, as weights may be."""
    words = _words(group, "memory.stat")
    # Version 1 gives the figures with those of subgroups last, under a prefix.
    stat = dict(zip((one.removeprefix("total_") for one in words[::2]), words[1::2], strict=False))
    cached = int(stat.get("active_file", 0)) + int(stat.get("inactive_file", 0))
    mapped = int(stat.get("file_mapped", stat.get("mapped_file", 0)))
    usage = sum(map(int, _words(group, "memory.current", "memory.usage_in_bytes")))
    return usage - max(cached - mapped, 0)


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it, whose limits all apply. A container mounts its own at the top."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, mount = Path(path.lstrip("/")), _MOUNT / (controllers and controller)
            yield from (mount / group for group in (own, *own.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(group / name).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:  # each version of cgroups has files of its own, and other systems have none
        return ""
