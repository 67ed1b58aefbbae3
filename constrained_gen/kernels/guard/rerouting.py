"""Puts a function of ours between a module and each kernel that it calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from constrained_gen.kernels import rebinding
from constrained_gen.kernels.forwards import (
    Function,
    Swap,
    mark,
    method_of,
    swap_in,
    swap_of,
    swap_out,
)
from constrained_gen.kernels.guard import references
from constrained_gen.kernels.guard.sites import (
    Site,
    attribute_references,
    helper_methods,
    hub_functions,
    kernels_reached,
    same_file,
)
from constrained_gen.kernels.libraries import Library, library_of, library_of_forward

_OURS = "constrained_gen."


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
        kind, from_hub = type(module), hub_functions(module)
        # `generate` makes this pass on every call, and most modules are just what their class is.
        typical = not from_hub and method_of(module) is getattr(kind, "forward", None)
        if typical and kind in self._without_kernels:
            return False
        if kind not in self._callees:
            self._callees[kind] = helper_methods(kind), attribute_references(kind)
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
            reference = self._over_routed_globals(own, hub_functions(module)) or own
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
        reached = {} if library_of(body) else kernels_reached(body, body, from_hub, {})
        if not reached:
            return None
        namespace = rebinding.private_globals(body)
        for name, found in reached.items():
            if not isinstance(found, Site):
                namespace[name] = rebinding.rebound(found, namespace)
                continue
            reference = found.reference
            if isinstance(reference, FunctionType) and same_file(reference, body):
                reference = rebinding.rebound(reference, namespace)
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
    for name in ("forward", *helper_methods(type(module))):
        swap_out(module, "guard", name)
    for name, value in list(vars(module).items()):
        if isinstance(value, FunctionType) and (swap := swap_of(value)) is not None:
            vars(module)[name] = swap.previous
