"""Which device a model is loaded onto, and in which dtype."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import torch

from constrained_gen.kernels.cpu_linear import has_instructions
from constrained_gen.models.memory import free_memory

# Their activations outgrow float16, on some texts or on all.
_NEED_RANGE = ("gemma2", "gemma3", "glm4")
_AMD_WITHOUT_BFLOAT16 = ("gfx900", "gfx906", "gfx10")
_WEIGHTS_SHARE = 0.9  # of free memory, that weights can take and still leave room to run

Count = Callable[[], int] | None
"""Counts a model's parameters, which takes a moment. None for quantized weights."""


def named_device(name: Any) -> torch.device:
    """Raises unless it is here."""
    try:
        device = torch.device(name)
        if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
            return device if device.type == "cuda" else torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError):  # each backend has its own
        pass
    raise ValueError(f"There is no device {name} here. Pass --device cpu, or device='cpu'.")


def best_device(stored: torch.dtype, parameters: Count) -> torch.device:
    """The kernels of quantized weights may not exist on MPS."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    has_mps = torch.backends.mps.is_available() and torch.amp.is_autocast_available("mps")
    if has_mps and parameters:
        room = _WEIGHTS_SHARE * torch.mps.recommended_max_memory()
        if parameters() * stored.itemsize <= room:
            return torch.device("mps")
    return torch.device("cpu")


def is_fast_in(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies in that type by instructions of its own."""
    if device.type == "cpu":
        return dtype == torch.float32 or (dtype == torch.bfloat16 and _cpu_has_bfloat16())
    if dtype != torch.bfloat16:
        return True
    if device.type == "cuda" and torch.version.hip:
        name = torch.cuda.get_device_properties(device).gcnArchName
        return not name.startswith(_AMD_WITHOUT_BFLOAT16)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def best_dtype(config: Any, device: torch.device, parameters: Count) -> torch.dtype | None:
    """The checkpoint's own, unless the device is slow in it. None leaves it to transformers."""
    own = stored_dtype(config)
    if own is None or is_fast_in(device, own):
        return own or (torch.float32 if device.type == "cpu" else None)
    if device.type == "cpu":
        needed = parameters() * torch.float32.itemsize if parameters else 0
        return torch.float32 if needed <= _WEIGHTS_SHARE * free_memory(device) else own
    return wide_dtype(device) if needs_range(config) else torch.float16


def stored_dtype(config: Any) -> torch.dtype | None:
    found = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    return getattr(torch, found) if isinstance(found, str) else found


def needs_range(config: Any) -> bool:
    return bool(config.model_type.startswith(_NEED_RANGE))


def wide_dtype(device: torch.device) -> torch.dtype:
    """For a model that overflows float16. Other devices emulate bfloat16, in half the memory."""
    return torch.float32 if device.type == "mps" else torch.bfloat16


def _cpu_has_bfloat16() -> bool:
    if platform.machine() == "aarch64" and torch.backends.mkldnn.is_available():
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return has_instructions("avx512_bf16")
