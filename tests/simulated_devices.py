"""Two simulated devices, `sim:0` and `sim:1`, that hold real values and refuse to be mixed.

    from tests.simulated_devices import SIM0, SIM1, with_simulated_devices

    @with_simulated_devices
    def test_something():
        model = tiny_model().to(SIM1)
        model.generate(torch.tensor([[1, 2]], device=SIM1), max_new_tokens=3).tolist()

A backend cannot be unregistered and becomes torch's accelerator, so the decorator runs the test
in a process of its own. Its arguments (parameters, fixtures) must pickle. `in_own_process` does
the same without the devices. The first such test pays for importing torch and transformers once
more; later ones start in a fraction of a second.

As on CUDA, operands must share a device, except for CPU scalars, CPU indices and `copy_`, and
`.numpy()` is refused. `torch.sim` has `current_device()`, `set_device()`, `device()` and a random
generator of its own. There are no streams, events or pinned memory, and no backward pass.
`imitate_mps()` adds the limits of Apple's GPUs.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import re
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

SIM0, SIM1 = "sim:0", "sim:1"

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_TAKE_CPU_INDICES = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
#: Imported once for all test processes; a test module may add what is slow to import.
PRELOADED = [__name__, "transformers.modeling_utils", "transformers.generation.utils"]
_kept_alive = []
_checks = []  # each sees every operation on a simulated device


class SimulatedTensor(torch.Tensor):
    """Claims to be on a simulated device and keeps its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device=None, requires_grad=False):
        if device is None:  # accelerate rebuilds a parameter by calling its type.
            return torch.nn.Parameter(host, requires_grad)
        # A view of a normal tensor must be a normal tensor, also under inference mode.
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=device,
            )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.host.numpy()

    # These two make `Module.to` swap whole tensors; assigning `.data` would leave `host` behind.
    def __tensor_flatten__(self):
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, size, stride):
        return SimulatedTensor(inner["host"], device)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        # Inference mode hands this one over whole, with the device among its positional arguments.
        if op.overloadpacket is _aten.to:
            return op.decompose(*args, **(kwargs or {}))
        return _run(op, *args, **(kwargs or {}))


def _indexed(device):
    if device.type == "sim" and device.index is None:
        return torch.device("sim", torch.sim.current_device())
    return device


def _common_device(op, args, tensors):
    if op.overloadpacket is _aten.copy_:
        return args[0].device
    if op.overloadpacket in _TAKE_CPU_INDICES:
        on_host = {id(index) for index in args[1] if index is not None and index.device == _CPU}
        tensors = [tensor for tensor in tensors if id(tensor) not in on_host]
    devices = {t.device for t in tensors if t.ndim or t.device != _CPU}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")
    return devices.pop() if devices else _CPU


def _run(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = _indexed(kwargs.get("device") or _common_device(op, args, tensors))
    if kwargs.get("device") is not None and device.type == "sim":
        kwargs = {**kwargs, "device": _CPU}
    given = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors}

    def unwrap(leaf):
        return leaf.host if isinstance(leaf, SimulatedTensor) else leaf

    def wrap(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if op._schema.is_mutable and id(leaf) in given:
            return _reshaped_like(given[id(leaf)], leaf)
        return SimulatedTensor(leaf, device) if device.type == "sim" else leaf

    for check in _checks:
        check(op, tensors, kwargs)
    is_random = device.type == "sim" and torch.Tag.nondeterministic_seeded in op.tags
    with torch.sim.drawing() if is_random else contextlib.nullcontext():
        return tree_map(wrap, op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


def _reshaped_like(tensor, host):
    """Follows operations such as `unsqueeze_` and `out=`, which change a shape in place."""
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        tensor.data = SimulatedTensor(host, tensor.device)
    return tensor


class _FromData(TorchFunctionMode):
    """`torch.tensor` and its kin copy to the device with Python dispatch switched off."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor):
            device = kwargs.get("device")
            if device is None and func is torch.Tensor.new_tensor:
                device = args[0].device
            if device is not None and torch.device(device).type == "sim":
                return func(*args, **{**kwargs, "device": _CPU}).to(device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_sim:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(_list_as_index(part) for part in index)
            values = [torch.as_tensor(v, dtype=args[0].dtype) for v in args[2:]]
            args = (args[0], index, *values)
        return func(*args, **kwargs)


def _list_as_index(part):
    if not isinstance(part, list | range):
        return part
    return torch.tensor(part) if part else torch.zeros(0, dtype=torch.long)


class _Backend:
    """What `torch.sim` offers."""

    current = 0
    generator = torch.Generator()

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    @contextlib.contextmanager
    def drawing(self):
        """Lends the CPU's generator the state of ours."""
        host = torch.get_rng_state()
        torch.set_rng_state(self.get_rng_state())
        yield
        self.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(host)

    def device_count(self):
        return 2

    def current_device(self):
        return self.current

    def set_device(self, device):
        self.current = device if isinstance(device, int) else torch.device(device).index

    def synchronize(self, device=None):
        """Nothing runs behind the host's back."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextlib.contextmanager
    def device(self, device):
        previous = self.current
        self.set_device(device)
        try:
            yield
        finally:
            self.current = previous


def install() -> None:
    """Registers the devices for the rest of this process's life."""
    if hasattr(torch, "sim"):
        return
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
    library = torch.library.Library("aten", "IMPL")
    # Every other factory function allocates through these and then fills the result.
    for op in (
        _aten.empty.memory_format,
        _aten.empty_strided.default,
        _aten.arange.default,
        _aten.arange.start,
        _aten.arange.start_step,
    ):
        library.impl(op, functools.partial(_run, op), "PrivateUse1")
    # accelerate calls this, and it asserts on a backend that has no allocator.
    torch.accelerator.empty_cache = lambda: None
    _kept_alive.extend([library, _FromData().__enter__()])
    threading.Thread.run = _with_mode(threading.Thread.run)


def _with_mode(run):
    """A mode holds only for the thread that entered it."""

    def wrapped(thread):
        with _FromData():
            run(thread)

    return wrapped


def imitate_mps() -> None:
    """Refuses what fails on MPS: float64, an operator for which this torch lists no MPS kernel, a
    copy to the host that nothing waits for, and use by two threads at once."""
    from constrained_gen.kernels.attention import torch_backend
    from constrained_gen.models import threads

    torch_backend._keeps_shapes = lambda device: device.type == "sim"
    threads._ONE_AT_A_TIME += ("sim",)
    missing, busy = _missing_on_mps(), threading.Lock()

    def check(op, tensors, kwargs):
        assert op.name() not in missing, f"MPS has no {op}"
        dtypes = [kwargs.get("dtype"), *(one.dtype for one in tensors if one.is_sim)]
        assert torch.float64 not in dtypes, f"{op} in float64"
        assert not (kwargs.get("non_blocking") and kwargs.get("device") == _CPU), "a late copy"
        if threading.active_count() > 1:
            assert busy.acquire(blocking=False), f"{op} beside another thread's operation"
            time.sleep(0)  # lets the other thread in, if nothing keeps it out
            busy.release()

    _checks.append(check)


def _missing_on_mps():
    import torchgen
    import yaml

    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    listed = yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader)
    entries = {one["func"].partition("(")[0]: one for one in listed}

    def runs(entry):
        keys = " ".join([*entry.get("dispatch", ()), *entry.get("ufunc_inner_loop", ())])
        if re.search(r"\b(MPS|Composite)", keys):
            return True
        delegate = entry.get("structured_delegate")
        return runs(entries[delegate]) if delegate else not keys

    return {f"aten::{name}" for name, entry in entries.items() if not runs(entry)}


def _child(pipe: Connection, module: str, name: str, kwargs: dict, simulate: bool) -> None:
    gc.freeze()  # A full collection would copy every page that the fork shares.
    try:
        torch.set_num_threads(1)
        test = inspect.unwrap(getattr(importlib.import_module(module), name))
        if simulate:
            install()
        test(**kwargs)
        pipe.send(("passed", ""))
    except pytest.skip.Exception as skipped:
        pipe.send(("skipped", str(skipped)))
    except BaseException:
        pipe.send(("failed", traceback.format_exc()))


def in_own_process(test: Callable, *, simulate: bool = False) -> Callable:
    """Makes a module-level test run in a fresh process."""

    @pytest.mark.slow
    @functools.wraps(test)
    def launch(**kwargs):
        has_gpu = torch.cuda.is_available()
        # CUDA does not survive a fork, and an import may have started it.
        context = multiprocessing.get_context("spawn" if has_gpu else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        receiver, sender = context.Pipe(duplex=False)
        arguments = (sender, test.__module__, test.__name__, kwargs, simulate)
        process = context.Process(target=_child, args=arguments)
        process.start()
        sender.close()
        try:
            outcome, detail = receiver.recv()
        except EOFError:
            process.join()
            outcome, detail = "failed", f"The process died with exit code {process.exitcode}."
        finally:
            process.kill()
            process.join()
        if outcome == "skipped":
            pytest.skip(detail)
        if outcome == "failed":
            pytest.fail(detail, pytrace=False)

    return launch


def with_simulated_devices(test: Callable) -> Callable:
    """Makes a module-level test run in a fresh process that has `sim:0` and `sim:1`."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        return pytest.mark.skip(reason="this torch has no Python backends")(test)
    return in_own_process(test, simulate=True)
