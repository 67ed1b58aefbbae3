"""Results as Markdown, under a line that says where they were measured."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import torch


def environment(device, packages):
    """The hardware and the versions of `packages`, in one line."""
    hardware = [f"{_cpu_name()}, torch threads: {torch.get_num_threads()}"]
    if device.type == "cuda":
        hardware.insert(0, torch.cuda.get_device_name(device))
    versions = []
    for package in ("torch", *packages):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return "; ".join([*hardware, ", ".join(versions)])


def table(rows):
    """A Markdown table of dicts that have the same keys."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def _cpu_name():
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
