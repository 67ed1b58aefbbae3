"""Runs real Triton kernels on the simulated devices, with the launch rule of a real GPU.

A launch goes to the current device and fails on a tensor from anywhere else. The arithmetic is
Triton's own interpreter, which is exact in float32 only. Call `install` in a test's own process.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.simulated_devices import SimulatedTensor

POINTER_ERROR = "cannot be accessed from Triton"
#: What a launch on CPU tensors raises: with a GPU, without one, and in fla 0.4 without one.
CPU_ERRORS = f"{POINTER_ERROR}|0 active drivers|'torch.cpu' has no attribute 'device'"


class _Scalar(float):
    """The interpreter passes floats as they are; compiled kernels may convert them."""

    def to(self, dtype):
        return float(self)


def record_launches():
    """The list to which each real launch adds its kernel's name."""
    kernel_type = pytest.importorskip("triton").JITFunction
    launches, run = [], kernel_type.run

    def recording(self, *args, **kwargs):
        launches.append(self.fn.__name__)
        return run(self, *args, **kwargs)

    kernel_type.run = recording
    return launches


def install():
    """Returns the list to which each launch adds its kernel's name and device."""
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    from constrained_gen.kernels import patching

    launches = []

    def on_host(position, value):
        if not isinstance(value, torch.Tensor):
            return _Scalar(value) if isinstance(value, float) else value
        if value.is_meta:
            raise RuntimeError("an illegal memory access was encountered")
        if value.device != torch.device("sim", torch.sim.current_device()):
            raise ValueError(f"Pointer argument (at {position}) {POINTER_ERROR} (cpu tensor?)")
        return value.host.detach()

    def run(self, *args, **kwargs):
        args = [on_host(*item) for item in enumerate(args)]
        kwargs = {key: on_host(key, value) for key, value in kwargs.items()}
        launches.append((self.fn.__name__, f"sim:{torch.sim.current_device()}"))
        if "rsqrt" in self.fn.__globals__:  # The interpreter has no libdevice.
            self.fn.__globals__["rsqrt"] = lambda x: triton.language.rsqrt(x)
        InterpretedFunction(self.fn).run(*args, **kwargs)

    triton.JITFunction.run = run
    triton.JITFunction.__call__ = lambda self, *a, **k: InterpretedFunction(self.fn)(*a, **k)
    target = SimpleNamespace(backend="sim", arch=0, warp_size=32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    patching._TENSOR_TYPES += (SimulatedTensor,)
    return launches
