"""`guard`: safe inference on a model that a third-party library has patched.

A module calls a kernel in one of three ways: as its `forward`, as a global that one of its methods
calls, or as a function that it keeps in an attribute. Each is replaced by `safe_call`.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from constrained_gen.kernels import formulas, libraries, rebinding
from constrained_gen.kernels.libraries import HUB, Function, Library, Site, library_of
from constrained_gen.kernels.placement import accept_inputs_from_anywhere

Model = TypeVar("Model", bound=nn.Module)
# `generate` guards on every call, and two threads restoring one hook would make it call itself.
_guarding = threading.Lock()


def guard(model: Model) -> Model:
    """Makes a model that Liger, fla or Hub kernels have patched safe in any placement.

    From then on each call of such a kernel runs on the device of its tensors, or as torch code
    where it cannot run. Accelerate hooks that a patch overwrote are restored, and inputs on another
    device are moved to the model. Only this instance changes, and not at all if it has no such
    kernels. Call it again after patching again. Returns `model`.
    """
    rerouter = Rerouter(libraries.safe_call)
    found = False
    with _guarding:
        for module in modules_of(model).values():
            rebinding.restore_hook(module)
            found |= rerouter.reroute(module)
        if found:
            accept_inputs_from_anywhere(model)
    return model


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch model, got {type(model).__name__}. Pass what from_pretrained() "
            "returned, or `pipeline.model`."
        )
    return dict(model.named_modules())


class Rerouter:
    """Replaces each kernel that a module calls by `route(site)`. Use one for one model, once."""

    def __init__(self, route: Callable[[Site], Function]):
        self._route = route
        # Layers share their functions; so should the copies, or each is compiled on its own.
        self._rerouted: dict[tuple[Any, ...], Function | None] = {}
        self._callees: dict[type, tuple[list[str], dict[str, Function]]] = {}
        self._without_kernels: set[type] = set()

    def reroute(self, module: nn.Module) -> bool:
        """Returns whether there was anything to reroute."""
        kind, from_hub = type(module), _hub_functions(module)
        # `generate` guards on every call, and most modules only run their class's `forward`.
        is_unchanged = not from_hub and rebinding.method_of(module) is getattr(
            kind, "forward", None
        )
        if is_unchanged and kind in self._without_kernels:
            return False
        if kind not in self._callees:
            self._callees[kind] = _callees(kind)
        helpers, attributes = self._callees[kind]
        found = False
        for name, reference in attributes.items():
            fused: Any = vars(module).get(name)
            if (library := library_of(fused)) is not None:
                routed = self._route(Site(library, name, fused, reference))
                vars(module)[name] = rebinding.mark(routed, rebinding.Swap("guard", fused))
                found = True
        found |= self._reroute_methods(module, ["forward", *helpers], from_hub)
        if is_unchanged and not (found or helpers or attributes):
            self._without_kernels.add(kind)
        return found

    def _reroute_methods(
        self, module: nn.Module, names: list[str], from_hub: frozenset[type]
    ) -> bool:
        found = False
        for name in names:
            method = rebinding.method_of(module, name)
            if method is None or libraries.defining_module(method).startswith("constrained_gen."):
                continue
            # A copy that we made may have gained kernels among its globals, but is none itself.
            is_candidate = name == "forward" and rebinding.swap_of(method) is None
            library = libraries.library_of_forward(module, method) if is_candidate else None
            key = (type(module), method, library, from_hub)
            if key not in self._rerouted:
                self._rerouted[key] = (
                    self._over_routed_globals(method, from_hub)
                    if library is None
                    else self._routed_forward(module, method, library)
                )
            if (rerouted := self._rerouted[key]) is not None:
                rebinding.swap_in(module, rerouted, rebinding.Swap("guard", method), name)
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
            reference = formulas.reference_for(forward)
        if reference is None and next(module.children(), None) is not None:
            return None  # It may be a whole model that rightly spans several devices.
        name = getattr(forward, "__qualname__", "forward").removesuffix(".forward")
        return self._route(Site(library, name, forward, reference))

    def _over_routed_globals(self, method: Function, from_hub: frozenset[type]) -> Function | None:
        """A copy of `method` whose global kernels are routed; None if it calls none."""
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
                continue
            reference = found.reference
            if isinstance(reference, FunctionType) and _same_file(reference, body):
                reference = rebinding.rebound(reference, namespace)
            namespace[name] = self._route(replace(found, reference=reference))
        return rebinding.rebound(method, namespace)


def undo_rerouting(module: nn.Module) -> None:
    helpers, _ = _callees(type(module))
    for name in ("forward", *helpers):
        rebinding.swap_out(module, "guard", name)
    for name, value in list(vars(module).items()):
        if isinstance(value, FunctionType) and (swap := rebinding.swap_of(value)) is not None:
            vars(module)[name] = swap.previous


def torch_version(name: str, user: FunctionType) -> FunctionType | None:
    """The torch function for which the global `name` of `user` stands."""
    value = user.__globals__.get(name)
    if library_of(value) is not None:
        is_rope = getattr(value, "__name__", "") == "liger_rotary_pos_emb"
        fallback = rebinding.as_function(formulas.liger_rotary_pos_emb) if is_rope else None
        return rebinding.original_function(name, user) or fallback
    function = rebinding.as_function(value)
    if library_of(rebinding.captured(function).get("implementation")) is not None:
        return rebinding.as_function(getattr(function, "__wrapped__", None))
    return function


def _kernels_reached(
    function: FunctionType,
    root: FunctionType,
    from_hub: frozenset[type],
    seen: dict[str, bool],
) -> dict[str, Site | FunctionType]:
    """The globals of `root` by which `function` reaches a kernel: kernels, and their callers.

    `seen` says of each function that has been visited whether it reaches one.
    """
    reached: dict[str, Site | FunctionType] = {}
    for name in rebinding.names_used(function.__code__):
        value = root.__globals__.get(name)
        if not callable(value) or isinstance(value, type):
            continue
        site = _global_site(name, root, from_hub)
        helper = rebinding.as_function(value if site is None else site.reference)
        if helper is not None and name not in seen:
            seen[name] = False
            if _same_file(helper, root):
                deeper = _kernels_reached(rebinding.body_of(helper), root, from_hub, seen)
                seen[name] = bool(deeper)
                reached.update(deeper)
        if site is not None and site.reference is not None:
            reached[name] = site
        elif helper is not None and seen[name]:
            reached[name] = helper
    return reached


def _same_file(function: FunctionType, body: FunctionType) -> bool:
    return rebinding.body_of(function).__code__.co_filename == body.__code__.co_filename


def _global_site(name: str, user: FunctionType, from_hub: frozenset[type]) -> Site | None:
    value = user.__globals__[name]
    library, avoids_cpu = library_of(value), False
    # Depending on its version, `kernels` replaces the shared function or a module's own copy.
    if isinstance(value, nn.Module) and (type(value) in from_hub or _is_from_hub(value)):
        library = HUB
    elif library is None:
        # transformers' wrapper that prefers an optional package to its own torch function.
        closure = rebinding.captured(rebinding.as_function(value))
        library = library_of(closure.get("implementation"))
        avoids_cpu = closure.get("supported_devices") is not None
    if library is None:
        return None
    return Site(library, name, value, torch_version(name, user), avoids_cpu)


def _callees(kind: type[nn.Module]) -> tuple[list[str], dict[str, Function]]:
    """What a class's `forward` calls: its own methods, and attributes that may hold a kernel.

    Each attribute comes with its torch version. Older transformers calls `self.x`, which is a
    package's `x` or else its own `torch_x`.
    """
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return [], {}
    body = rebinding.body_of(forward)
    methods = [
        name
        for name in rebinding.names_used(body.__code__)
        if hasattr(kind, name)
        and not hasattr(nn.Module, name)
        and isinstance(inspect.getattr_static(kind, name, None), FunctionType)
    ]
    fallback = {"causal_conv1d_fn": formulas.causal_conv1d_fn}
    names = body.__code__.co_names
    found = {name: body.__globals__.get(f"torch_{name}", fallback.get(name)) for name in names}
    return methods, {name: reference for name, reference in found.items() if callable(reference)}


def _hub_functions(module: nn.Module) -> frozenset[type]:
    """The types of the module's functions that the `kernels` package has replaced."""
    functions = vars(module).get("_kernel_funcs")
    if not functions:
        return frozenset()
    return frozenset(type(function) for function in functions.values() if _is_from_hub(function))


def _is_from_hub(function: Any) -> bool:
    forward = getattr(vars(function).get("forward"), "__func__", None)
    return hasattr(function, "kernel_layer_name") and forward not in (None, type(function).forward)
