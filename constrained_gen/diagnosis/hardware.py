"""What a model computes on and in, and what would be faster on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from constrained_gen.diagnosis.report import Finding, Topic
from constrained_gen.kernels.cpu_linear import can_pack, has_vnni, is_int8
from constrained_gen.kernels.libraries import accelerator_type
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.cpu_layers import may_pack
from constrained_gen.models.devices import is_fast_in, needs_range
from constrained_gen.models.memory import free_memory
from constrained_gen.models.threads import cpu_threads
from constrained_gen.runtime.model_runner import ModelRunner

_HARDWARE = Topic("hardware")
_SPEED = Topic("speed")


def check_hardware(model: Any, runner: ModelRunner | None) -> Iterator[Finding]:
    """`runner` is None on the stock path."""
    device, has_int8 = input_device(model), any(map(is_int8, model.parameters()))
    dtype = _name(model.dtype) + " with int8 weights" * has_int8
    free = f"{free_memory(device) / 1e9:.1f} GB free"
    yield _HARDWARE.ok(f"It computes in {dtype} on {_described(device)}, with {free}.")
    yield from _faster_device(device)
    yield from _faster_dtype(model, device, has_int8)
    if runner and device.type == "cuda" and not runner.uses_triton:
        yield _SPEED.warning(
            "It runs without our kernels and CUDA graphs.",
            "Install triton and a C compiler. On Windows, use WSL.",
        )
    if runner and device.type == "cpu" and not runner.adapter.packed:
        yield from _packing(model)


def describe_path(runner: ModelRunner) -> str:
    if runner.uses_triton:
        return "our Triton kernels"
    return "packed weights" if runner.adapter.packed else "torch's kernels"


def _described(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{(count := cpu_threads())} CPU thread{'s' * (count > 1)}"
    name = getattr(getattr(torch, device.type), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


def _faster_device(device: torch.device) -> Iterator[Finding]:
    if device.type == "cpu" and (other := accelerator_type()):
        yield _SPEED.warning(
            f"This machine has a device {other}, which is likely faster.",
            f'Load the model with device="{other}", if it fits there.',
        )


def _faster_dtype(model: Any, device: torch.device, has_int8: bool) -> Iterator[Finding]:
    dtype = model.dtype
    kinds = [torch.bfloat16, *[torch.float16] * (not needs_range(model.config)), torch.float32]
    best = next(one for one in kinds if is_fast_in(device, one))
    if not is_fast_in(device, dtype):
        yield _SPEED.warning(
            f"This device only emulates {_name(dtype)}, which is slow.",
            f'Load the model with dtype="{_name(best)}", if it fits.',
        )
    elif best.itemsize < dtype.itemsize:
        yield _SPEED.ok(f'dtype="{_name(best)}" would be faster, and take half the memory.')
    elif dtype == torch.float32 and device.type == "cpu" and has_vnni() and not has_int8:
        yield _SPEED.ok('dtype="int8" would be faster, and take less memory.')
    if has_int8 and device.type != "cpu":
        yield _SPEED.ok("On this device int8 saves memory, and costs time.")


def _packing(model: Any) -> Iterator[Finding]:
    if not any(can_pack(one.weight) for one in model.modules() if type(one) is torch.nn.Linear):
        return
    if may_pack(model):
        yield _SPEED.warning(
            "There is no room for a packed copy of the weights, which would be faster.",
            'Free some memory, or load the model with dtype="int8".',
        )
    else:
        yield _SPEED.ok("cg.LLM(name) would be faster, as it packs a copy of the weights.")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
