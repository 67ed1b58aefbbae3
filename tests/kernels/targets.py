"""Other GPUs: their limits on the device at hand, and compiling for them without one."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

# The architecture, the shared memory of one program, the multiprocessors and the warp size.
TARGETS = {
    "T4": (75, 65536, 40, 32),
    "A10": (86, 101376, 72, 32),
    "L4": (89, 101376, 58, 32),
    "H100": (90, 232448, 132, 32),
    "MI300X": ("gfx942", 65536, 304, 64),
    "RX 7900": ("gfx1100", 65536, 48, 32),
}


@contextmanager
def limits_of(name):
    """Our launches follow that GPU's limits. Gives the list of the kernels that they launch."""
    import triton

    from constrained_gen.kernels import triton_launch, triton_linear

    limits, kernels, run = triton_launch.DeviceLimits(*TARGETS[name]), [], triton.JITFunction.run

    def recording(*args, **kwargs):
        kernels.append(run(*args, **kwargs))
        return kernels[-1]

    with ExitStack() as stack:
        for module in (triton_launch, triton_linear):
            stack.enter_context(mock.patch.object(module, "limits_of", lambda _: limits))
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", recording))
        stack.callback(triton_launch.early_launch.cache_clear)
        triton_launch.early_launch.cache_clear()
        yield kernels


def compile_for(name):
    """From now on, a launch compiles for that GPU and runs nothing. Needs a process of its own."""
    import triton
    from triton.backends.compiler import GPUTarget

    arch, _, _, warp_size = TARGETS[name]
    target = GPUTarget("hip" if isinstance(arch, str) else "cuda", arch, warp_size)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: run(*args, **kwargs | {"warmup": True})


def too_large(kernels, name):
    """Those that Triton would refuse to launch on that GPU."""
    _, shared_memory, _, warp_size = TARGETS[name]
    return {
        (kernel.name, kernel.metadata.shared, kernel.metadata.num_warps)
        for kernel in kernels
        if kernel.metadata.shared > shared_memory or kernel.metadata.num_warps * warp_size > 1024
    }
