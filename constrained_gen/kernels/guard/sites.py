"""The places where a module calls another library's kernel.

A kernel is called in one of three ways: as the module's `forward`, as a global that one of its
methods calls, or as a function that the module keeps in an attribute.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from constrained_gen.kernels import rebinding
from constrained_gen.kernels.forwards import Function
from constrained_gen.kernels.guard import references
from constrained_gen.kernels.libraries import HUB, Library, library_of


@dataclass(frozen=True)
class Site:
    """A kernel and the torch function that does the same; a forward takes its module first."""

    library: Library
    name: str
    fused: Function
    reference: Function | None
    #: Whether transformers already avoids the kernel for CPU tensors.
    avoids_cpu: bool = False


def torch_version(name: str, user: FunctionType) -> FunctionType | None:
    """The torch function for which the global `name` of `user` stands."""
    value = user.__globals__.get(name)
    if library_of(value) is not None:
        is_rope = getattr(value, "__name__", "") == "liger_rotary_pos_emb"
        fallback = rebinding.plain_function(references.liger_rotary_pos_emb) if is_rope else None
        return rebinding.as_written(name, user) or fallback
    function = rebinding.plain_function(value)
    if library_of(rebinding.captured(function).get("implementation")) is not None:
        return rebinding.plain_function(getattr(function, "__wrapped__", None))
    return function


def kernels_reached(
    function: FunctionType,
    root: FunctionType,
    from_hub: frozenset[type],
    seen: dict[str, bool],
) -> dict[str, Site | FunctionType]:
    """The globals by which `function` reaches a kernel: sites, and helpers that call sites."""
    reached: dict[str, Site | FunctionType] = {}
    for name in rebinding.names_used(function.__code__):
        value = root.__globals__.get(name)
        if not callable(value) or isinstance(value, type):
            continue
        site = _global_site(name, root, from_hub)
        helper = rebinding.plain_function(value if site is None else site.reference)
        if helper is not None and name not in seen:
            seen[name] = False
            if same_file(helper, root):
                deeper = kernels_reached(rebinding.body_of(helper), root, from_hub, seen)
                seen[name] = bool(deeper)
                reached.update(deeper)
        if site is not None and site.reference is not None:
            reached[name] = site
        elif helper is not None and seen[name]:
            reached[name] = helper
    return reached


def same_file(function: FunctionType, body: FunctionType) -> bool:
    return rebinding.body_of(function).__code__.co_filename == body.__code__.co_filename


def _global_site(name: str, user: FunctionType, from_hub: frozenset[type]) -> Site | None:
    value = user.__globals__[name]
    library, avoids_cpu = library_of(value), False
    # Depending on its version, `kernels` replaces the shared function or a module's own copy.
    if isinstance(value, nn.Module) and (type(value) in from_hub or _is_from_hub(value)):
        library = HUB
    elif library is None:
        # transformers' wrapper that prefers an optional package to its own torch function.
        closure = rebinding.captured(rebinding.plain_function(value))
        library = library_of(closure.get("implementation"))
        avoids_cpu = closure.get("supported_devices") is not None
    if library is None:
        return None
    return Site(library, name, value, torch_version(name, user), avoids_cpu)


def attribute_references(kind: type[nn.Module]) -> dict[str, Function]:
    """Older transformers calls `self.x`, which is a package's `x` or else its own `torch_x`."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return {}
    body = rebinding.body_of(forward)
    fallback = {"causal_conv1d_fn": references.causal_conv1d_fn}
    found = {
        name: body.__globals__.get(f"torch_{name}", fallback.get(name))
        for name in body.__code__.co_names
    }
    return {name: reference for name, reference in found.items() if callable(reference)}


def helper_methods(kind: type[nn.Module]) -> list[str]:
    """The methods of its own that a class's `forward` calls."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return []
    return [
        name
        for name in rebinding.names_used(rebinding.body_of(forward).__code__)
        if hasattr(kind, name)
        and not hasattr(nn.Module, name)
        and isinstance(inspect.getattr_static(kind, name, None), FunctionType)
    ]


def hub_functions(module: nn.Module) -> frozenset[type]:
    functions = vars(module).get("_kernel_funcs")
    if not functions:
        return frozenset()
    return frozenset(type(function) for function in functions.values() if _is_from_hub(function))


def _is_from_hub(function: Any) -> bool:
    forward = getattr(vars(function).get("forward"), "__func__", None)
    return hasattr(function, "kernel_layer_name") and forward not in (None, type(function).forward)
