"""`patch` and `unpatch`: our own fused kernels, on one model at a time."""

from __future__ import annotations

import copy
import importlib.util
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from constrained_gen.kernels import formulas, rebinding
from constrained_gen.kernels.guarding import modules_of, torch_version
from constrained_gen.kernels.libraries import (
    Function,
    call_on,
    library_of,
    library_of_forward,
    triton_device_type,
)
from constrained_gen.kernels.placement import execution_device

_NOTHING_TO_FUSE = (
    nn.Linear,
    nn.Embedding,
    nn.Dropout,
    nn.Identity,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
)
#: Makes a random tensor of the given shape, on the device and in the type under test.
Draw = Callable[..., Tensor]
_ROPE = "apply_rotary_pos_emb"
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Subclasses (sharded, quantized or fake tensors) do not keep their values at their data pointer.
_TENSOR_TYPES = (Tensor, nn.Parameter)
_WIDEST_NORM = 32768


@dataclass(frozen=True)
class Family:
    """A model family that `patch` knows. A new one with the same modules is one more row."""

    #: Its classes are named `{prefix}RMSNorm`, `{prefix}MLP` and `{prefix}Attention`.
    prefix: str
    #: The attribute in which a norm keeps its epsilon.
    eps: str = "variance_epsilon"
    #: The last two arguments of `formulas.rms_norm`.
    offset: float = 0.0
    scale_in_fp32: bool = False
    #: Whether a layer has a norm before each of its two blocks, and none after.
    is_pre_norm: bool = True
    #: Whether RoPE turns all features of a head.
    has_full_rope: bool = True


_FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "qwen3_5": Family("Qwen3_5", "eps", 1.0, True, has_full_rope=False),
    "qwen3_5_moe": Family("Qwen3_5Moe", "eps", 1.0, True, has_full_rope=False),
    "gemma": Family("Gemma", "eps", 1.0, True),
    "gemma2": Family("Gemma2", "eps", 1.0, True, is_pre_norm=False),
    "gemma3": Family("Gemma3", "eps", 1.0, True, is_pre_norm=False),
}
_BY_FILE = {f"transformers.models.{name}.modeling_{name}": row for name, row in _FAMILIES.items()}
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by module name."""

    #: The kind of device on which the kernels run; None if this machine has none.
    device_type: str | None
    #: The kernel that each patched module got.
    patched: dict[str, str] = field(default_factory=dict)
    #: Known modules whose kernel failed its comparison, and how.
    rejected: dict[str, str] = field(default_factory=dict)
    #: Modules for which there is no kernel, and why.
    unknown: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = {"Patched": self.patched, "Rejected": self.rejected, "Left alone": self.unknown}
        lines = [
            f"{title}: {count} × {what}"
            for title, modules in parts.items()
            for what, count in Counter(modules.values()).items()
        ]
        if self.device_type is None:
            lines.append("Triton has no device here, so every module runs its torch code.")
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Gives this model fused RMSNorm, SwiGLU or GeGLU, and RoPE; `unpatch` takes them out.

    Each kernel is compared with the module's own code first, and left out with a warning if they
    disagree. A patched module still runs its own code on the CPU, under `torch.compile` and when
    gradients are recorded. Weights, the state dict and other models stay as they are.
    """
    modules = modules_of(model)
    launcher = Launcher.for_this_machine()
    if launcher.device_type is None and torch.cuda.is_available():
        warnings.warn(
            "Triton is missing or cannot use the GPU, so patch() will not speed anything up. "
            "Install triton and a C compiler.",
            stacklevel=2,
        )
    report = PatchReport(launcher.device_type)
    # Layers of one kind share a function, or torch.compile would treat each as new code.
    forwards: dict[tuple[Any, ...], Function] = {}
    for name, module in modules.items():
        rebinding.restore_hook(module)
        rebinding.swap_out(module, "patch")
        if isinstance(module, _NOTHING_TO_FUSE) or activation_of(module) is not None:
            continue
        kind = type(module)
        try:
            fusion = fusion_for(module, launcher)
            if fusion is None:
                continue
            previous = _replaceable_forward(module)
        except NoKernel as unknown:
            report.unknown[name] = f"{kind.__name__}: {unknown}"
            continue
        if (fault := mismatch(fusion, module, launcher)) is not None:
            report.rejected[name] = f"{fusion.kernel} for {kind.__name__}: {fault}"
            continue
        key = (kind, previous, type(getattr(module, "act_fn", None)))
        forward = forwards.setdefault(key, fusion.forward)
        rebinding.swap_in(module, forward, rebinding.Swap("patch", previous, fusion.kernel))
        report.patched[name] = fusion.kernel
    for reason, count in Counter(report.rejected.values()).items():
        warnings.warn(f"Left out in {count} module(s): {reason}.", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module back the forward that it had before `patch`."""
    for module in modules_of(model).values():
        rebinding.swap_out(module, "patch")


def _replaceable_forward(module: nn.Module) -> Function:
    """The module's present forward, provided that it only does what its class does."""
    own, forward = type(module).forward, rebinding.method_of(module)
    if library_of(own) is not None:
        raise NoKernel("another library has replaced the forward of its class")
    if forward is None or not (
        forward is own or rebinding.swap_of(forward) or library_of_forward(module, forward)
    ):
        raise NoKernel("it has been given a custom forward")
    return forward


class NoKernel(Exception):
    """No kernel fits the module; the message says why."""


class Fusion(NamedTuple):
    """One of our kernels, fitted to one module."""

    kernel: str
    #: The module's new forward. It runs the module's own code on calls that the launcher declines.
    forward: Function
    #: The kernel's output and the module's own, for random inputs and weights. The real weights
    #: may be offloaded or quantized, and a norm's may be all ones.
    outputs: Callable[[Launcher, Draw], tuple[Any, Any]]


def family_of(module: nn.Module) -> Family | None:
    """A subclass from another file has none, since it may compute something else."""
    return _BY_FILE.get(type(module).__module__)


def fusion_for(module: nn.Module, launcher: Launcher) -> Fusion | None:
    """None for the parts of a known family that have nothing to fuse."""
    if (family := family_of(module)) is None:
        raise NoKernel("not a known class")
    role = type(module).__name__.removeprefix(family.prefix)
    if role == "RMSNorm":
        return _fused_norm(module, launcher, family)
    if role == "MLP":
        return _fused_mlp(module, launcher)
    return _fused_rope(module, launcher) if role == "Attention" and family.has_full_rope else None


def _fused_norm(module: Any, launcher: Launcher, family: Family) -> Fusion:
    reference = type(module).forward
    eps, offset, in_fp32 = family.eps, family.offset, family.scale_in_fp32

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            out = launcher.rms_norm(args[0], self.weight, getattr(self, eps), offset, in_fp32)
            if out is not None:
                return out
        return reference(self, *args, **kwargs)

    def outputs(tested: Launcher, draw: Draw) -> tuple[Any, Any]:
        width = module.weight.shape[-1]
        weight = draw(width)
        # Epsilon only matters in rows of small values.
        x = torch.cat([draw(1, 3, width), draw(1, 3, width) * 1e-3])
        fused = tested.rms_norm(x, weight, getattr(module, eps), offset, in_fp32)
        return fused, reference(_copy_with(module, {"weight": weight}), x)

    return Fusion("RMSNorm", forward, outputs)


def _fused_mlp(module: Any, launcher: Launcher) -> Fusion:
    activation, act_type = activation_of(module.act_fn), type(module.act_fn)
    if activation is None:
        raise NoKernel(f"no kernel for the activation {act_type.__name__}")

    def forward(self: Any, x: Tensor) -> Any:
        gate, up, act = self.gate_proj(x), self.up_proj(x), self.act_fn
        out = None
        # Whoever has hooked or replaced the activation expects it to be called.
        if type(act) is act_type and not act._forward_hooks and not act._forward_pre_hooks:
            out = launcher.gated(gate, up, activation)
        return self.down_proj(act(gate) * up if out is None else out)

    def outputs(tested: Launcher, draw: Draw) -> tuple[Any, Any]:
        x, gate, up, down = draw(2, 3, 176), draw(176) * 2, draw(176), draw(176)
        fused = tested.gated(x * gate, x * up, activation)
        # Elementwise products replace the projections, whose own rounding is not under test.
        parts = {"gate_proj": gate.mul, "up_proj": up.mul, "down_proj": down.mul}
        mlp = _copy_with(module, parts | {"act_fn": partial(act_type.forward, module.act_fn)})
        return None if fused is None else fused * down, type(mlp).forward(mlp, x)

    return Fusion("SwiGLU" if activation == "silu" else "GeGLU", forward, outputs)


def _fused_rope(module: Any, launcher: Launcher) -> Fusion:
    own = type(module).forward
    body = rebinding.body_of(own) if isinstance(own, FunctionType) else None
    reference = torch_version(_ROPE, body) if body and _ROPE in body.__code__.co_names else None
    if body is None or reference is None:
        raise NoKernel(f"its forward does not call a known {_ROPE}")

    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        out = launcher.rope(*args) if len(args) == 4 and not kwargs else None
        return reference(*args, **kwargs) if out is None else out

    def outputs(tested: Launcher, draw: Draw) -> tuple[Any, Any]:
        config, width = module.config, module.head_dim
        q = draw(2, 3, config.num_attention_heads, width).transpose(1, 2)
        k = draw(2, 3, config.num_key_value_heads, width).transpose(1, 2)
        cos, sin = draw(2, 3, width), draw(2, 3, width)
        return tested.rope(q, k, cos, sin), reference(q, k, cos, sin)

    return Fusion("RoPE", with_rope(own, apply_rotary_pos_emb), outputs)


def with_rope(forward: Any, rope: Function) -> Function:
    """A copy of an attention class's `forward`, which calls `rope` in place of its own."""
    namespace = rebinding.private_globals(rebinding.body_of(forward)) | {_ROPE: rope}
    return rebinding.rebound(forward, namespace)


def activation_of(module: nn.Module) -> str | None:
    """The name that `formulas.gated` has for an activation module."""
    kind = type(module)
    if kind.__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    return _ACTIVATIONS.get(kind.__name__)


def _copy_with(module: nn.Module, attributes: dict[str, Any]) -> Any:
    """A shallow copy on which these attributes hide the weights or submodules of those names."""
    copied = copy.copy(module)
    vars(copied).update(attributes)
    return copied


def distance(got: Any, expected: Any) -> float:
    """The relative error of the worst row; infinite for NaN or another shape."""
    if isinstance(expected, tuple | list) and isinstance(got, tuple | list):
        return max(map(distance, got, expected), default=0.0)
    if not isinstance(expected, Tensor) or expected.numel() == 0:
        return 0.0
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return math.inf
    lengths = expected.float().norm(dim=-1)
    # A row that is almost zero has no meaningful relative error.
    lengths = lengths.clamp(min=max(float(lengths.mean()) * 0.1, 1e-30))
    error = float(((got.float() - expected.float()).norm(dim=-1) / lengths).max())
    return math.inf if math.isnan(error) else error


def mismatch(fusion: Fusion, module: nn.Module, launcher: Launcher) -> str | None:
    """Why one of our kernels must not replace the module's own code; None if it may."""
    if launcher.device_type is None:
        launcher = Launcher(formulas, "cpu")
    device = execution_device(module)
    if device is None or device.type != launcher.device_type:
        device = torch.device(launcher.device_type or "cpu")
    # Float32 shows small differences in the formula; the module's own type shows its rounding.
    in_use = {torch.float32, *(weight.dtype for weight in module.parameters())}
    for dtype, tolerance in _TOLERANCES.items():
        if dtype not in in_use:
            continue
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                got, expected = fusion.outputs(launcher, _random_tensors(device, dtype))
        except Exception as error:  # Triton's compiler has errors of many kinds.
            return f"it cannot be compared ({type(error).__name__}: {error})"
        if got is None:
            return "it does not support this shape"
        if (found := distance(got, expected)) > tolerance:
            return f"it disagrees with the reference (relative error {found:.2g} in {dtype})"
    return None


def _random_tensors(device: torch.device, dtype: torch.dtype) -> Draw:
    # A generator of our own leaves the user's random stream where it was.
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


class Launcher:
    """Launches our kernels on the calls that they support, and returns None for all others.

    `ops` is `triton_ops`. Where Triton cannot run, `formulas` takes its place in comparisons.
    """

    def __init__(self, ops: ModuleType, device_type: str | None):
        self._ops = ops
        self.device_type = device_type

    @classmethod
    def for_this_machine(cls) -> Launcher:
        device_type = triton_device_type()
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if device_type is None and interpreted and importlib.util.find_spec("triton"):
            device_type = "cpu"
        if device_type is None:
            return cls(formulas, None)
        from constrained_gen.kernels import triton_ops

        return cls(triton_ops, device_type)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, offset: float, scale_in_fp32: bool
    ) -> Any:
        if self._takes(x, weight) and weight.shape == x.shape[-1:] <= (_WIDEST_NORM,):
            return call_on(
                x.device, self._ops.rms_norm, (x, weight, eps, offset, scale_in_fp32), {}
            )
        return None

    def gated(self, gate: Tensor, up: Tensor, activation: str) -> Any:
        if self._takes(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype:
            return call_on(gate.device, self._ops.gated, (gate, up, activation), {})
        return None

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if not self._takes(q, k, cos, sin) or q.ndim != 4 or k.ndim != 4:
            return None
        batch, _, tokens, width = q.shape
        if (
            width % 2 == 0
            and k.shape == (batch, k.shape[1], tokens, width)
            and cos.shape == sin.shape in ((1, tokens, width), (batch, tokens, width))
            and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
        ):
            return call_on(q.device, self._ops.rope, (q, k, cos, sin), {})
        return None

    def _takes(self, *tensors: Tensor) -> bool:
        # A tracer would not see the launch; torch.compile fuses the reference by itself.
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return False
        if torch._C._are_functorch_transforms_active():
            return False
        device = tensors[0].device
        recording = torch.is_grad_enabled()
        for tensor in tensors:
            if (
                type(tensor) not in _TENSOR_TYPES
                or tensor.device != device
                or tensor.dtype not in _DTYPES
                or (recording and tensor.requires_grad)
            ):
                return False
        return device.type == self.device_type and tensors[0].numel() > 0
