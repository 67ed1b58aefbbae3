"""Finds the places where a module calls another library's kernel, and reroutes those calls.

A kernel gets in by one of three doors: as the module's `forward`, as a global that one of its
methods calls, or as a function that the module keeps in an attribute.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from torch import nn

from constrained_gen.kernels import rebinding, references
from constrained_gen.kernels.forwards import (
    Function,
    Swap,
    mark,
    method_of,
    swap_in,
    swap_of,
    swap_out,
)
from constrained_gen.kernels.libraries import HUB, Library, library_of, library_of_forward

_OURS = "constrained_gen."


@dataclass(frozen=True)
class Site:
    """A kernel and the torch function that does the same; a forward takes its module first."""

    library: Library
    name: str
    fused: Function
    reference: Function | None
    #: Whether transformers already avoids the kernel for CPU tensors.
    avoids_cpu: bool = False


class Rerouter:
    """Sends each kernel call through `route(site)`. One serves one pass over one model."""

    def __init__(self, route: Callable[[Site], Function]):
        self._route = route
        # Layers share their functions; so should the copies, or each is compiled on its own.
        self._rerouted: dict[tuple[Any, ...], Function | None] = {}
        self._callees: dict[type, tuple[list[str], dict[str, Function]]] = {}
        self._without_kernels: set[type] = set()

    def reroute(self, module: nn.Module) -> bool:
        """Returns whether there was anything to reroute."""
        kind, from_hub = type(module), _hub_functions(module)
        # `generate` makes this pass on every call, and most modules are just what their class is.
        typical = not from_hub and method_of(module) is getattr(kind, "forward", None)
        if typical and kind in self._without_kernels:
            return False
        if kind not in self._callees:
            self._callees[kind] = _helper_methods(kind), _attribute_references(kind)
        helpers, attributes = self._callees[kind]
        found = self._reroute_attributes(module, attributes)
        found |= self._reroute_methods(module, ["forward", *helpers], from_hub)
        if typical and not (found or helpers or attributes):
            self._without_kernels.add(kind)
        return found

    def _reroute_methods(
        self, module: nn.Module, names: list[str], from_hub: frozenset[type]
    ) -> bool:
        found = False
        for name in names:
            method = method_of(module, name)
            if method is None or str(getattr(method, "__module__", "")).startswith(_OURS):
                continue
            # A copy that we made may have gained kernels among its globals, but is none itself.
            is_candidate = name == "forward" and swap_of(method) is None
            library = library_of_forward(module, method) if is_candidate else None
            key = (type(module), method, library, from_hub)
            if key not in self._rerouted:
                self._rerouted[key] = (
                    self._over_routed_globals(method, from_hub)
                    if library is None
                    else self._routed_forward(module, method, library)
                )
            if (rerouted := self._rerouted[key]) is not None:
                swap_in(module, rerouted, Swap("guard", method), name)
                found = True
        return found

    def _routed_forward(
        self, module: nn.Module, forward: Function, library: Library
    ) -> Function | None:
        own = type(module).forward
        reference: Function | None
        if library_of(own) is None and own.__module__ != forward.__module__:
            reference = self._over_routed_globals(own, _hub_functions(module)) or own
        else:
            reference = references.reference_for(forward)
        if reference is None and next(module.children(), None) is not None:
            return None  # It may be a whole model that rightly spans several devices.
        name = getattr(forward, "__qualname__", "forward").removesuffix(".forward")
        return self._route(Site(library, name, forward, reference))

    def _over_routed_globals(self, method: Function, from_hub: frozenset[type]) -> Function | None:
        if not isinstance(method, FunctionType):
            return None
        body = rebinding.body_of(method)
        reached = {} if library_of(body) else _kernels_reached(body, body, from_hub, {})
        if not reached:
            return None
        namespace = rebinding.private_globals(body)
        for name, found in reached.items():
            if not isinstance(found, Site):
                namespace[name] = rebinding.rebound(found, namespace)
            elif isinstance(found.reference, FunctionType):
                reference = rebinding.rebound(found.reference, namespace)
                namespace[name] = self._route(replace(found, reference=reference))
        return rebinding.rebound(method, namespace)

    def _reroute_attributes(self, module: nn.Module, attributes: dict[str, Function]) -> bool:
        found = False
        for name, reference in attributes.items():
            fused = vars(module).get(name)
            if fused is not None and (library := library_of(fused)) is not None:
                routed = vars(module)[name] = self._route(Site(library, name, fused, reference))
                mark(routed, Swap("guard", fused))
                found = True
        return found


def undo_rerouting(module: nn.Module) -> None:
    for name in ("forward", *_helper_methods(type(module))):
        swap_out(module, "guard", name)
    for name, value in list(vars(module).items()):
        if isinstance(value, FunctionType) and (swap := swap_of(value)) is not None:
            vars(module)[name] = swap.previous


def torch_version(name: str, user: FunctionType) -> FunctionType | None:
    """The torch function for which the global `name` of `user` stands."""
    value = user.__globals__.get(name)
    if library_of(value) is not None:
        return rebinding.as_written(name, user)
    function = rebinding.plain_function(value)
    if library_of(rebinding.captured(function).get("implementation")) is not None:
        return rebinding.plain_function(getattr(function, "__wrapped__", None))
    return function


def _kernels_reached(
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
            body = rebinding.body_of(helper)
            if body.__code__.co_filename == root.__code__.co_filename:
                deeper = _kernels_reached(body, root, from_hub, seen)
                seen[name] = bool(deeper)
                reached.update(deeper)
        if site is not None and site.reference is not None:
            reached[name] = site
        elif helper is not None and seen[name]:
            reached[name] = helper
    return reached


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


def _attribute_references(kind: type[nn.Module]) -> dict[str, Function]:
    """Older transformers calls `self.x`, which is a package's `x` or else its own `torch_x`."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return {}
    body = rebinding.body_of(forward)
    spare = {"causal_conv1d_fn": references.causal_conv1d_fn}
    found = {
        name: body.__globals__.get(f"torch_{name}", spare.get(name))
        for name in body.__code__.co_names
    }
    return {name: reference for name, reference in found.items() if callable(reference)}


def _helper_methods(kind: type[nn.Module]) -> list[str]:
    """The methods of its own that a class's `forward` calls."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return []
    return [
        name
        for name in rebinding.names_used(rebinding.body_of(forward).__code__)
        if isinstance(inspect.getattr_static(kind, name, None), FunctionType)
        and not hasattr(nn.Module, name)
    ]


def _hub_functions(module: nn.Module) -> frozenset[type]:
    functions = vars(module).get("_kernel_funcs")
    if not functions:
        return frozenset()
    return frozenset(type(function) for function in functions.values() if _is_from_hub(function))


def _is_from_hub(function: Any) -> bool:
    forward = getattr(vars(function).get("forward"), "__func__", None)
    return hasattr(function, "kernel_layer_name") and forward not in (None, type(function).forward)
