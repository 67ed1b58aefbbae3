"""Reading and replacing the `forward` of one module, beneath accelerate's hook if it has one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Literal

from torch import nn

from constrained_gen.kernels.libraries import library_of_forward

Function = Callable[..., Any]
Author = Literal["guard", "patch"]


@dataclass(frozen=True)
class Swap:
    """Who put a function in, and what it displaced.

    It hangs on the function and names no module, so a deep copy of a model can be unpatched too.
    """

    author: Author
    previous: Function
    kernel: str = ""


def method_of(module: nn.Module, name: str = "forward") -> Function | None:
    """The unbound function that runs as `name`; None if it is hidden in somebody's wrapper."""
    slot = _slot(module, name)
    if slot not in vars(module):
        return getattr(type(module), name, None)
    return _unbound(module, vars(module)[slot])


def swap_of(function: Any) -> Swap | None:
    swap = getattr(function, "_constrained_gen_swap", None)
    return swap if isinstance(swap, Swap) else None


def mark(function: Function, swap: Swap) -> None:
    vars(function)["_constrained_gen_swap"] = swap


def swap_in(module: nn.Module, function: Function, swap: Swap, name: str = "forward") -> None:
    # Pickle saves a bound method by its name, so a pickled module loads with its class's method.
    function.__name__ = name
    mark(function, swap)
    vars(module)[_slot(module, name)] = MethodType(function, module)


def swap_out(module: nn.Module, author: Author, name: str = "forward") -> None:
    """Takes out what `author` put in, unless someone else has replaced it since."""
    while (swap := swap_of(method_of(module, name))) is not None and swap.author == author:
        slot = _slot(module, name)
        if slot == name and swap.previous is getattr(type(module), name):
            del vars(module)[slot]
        else:
            vars(module)[slot] = MethodType(swap.previous, module)


def hook_is_lost(module: nn.Module) -> bool:
    """Whether a kernel library has overwritten the `forward` that ran accelerate's hook."""
    state = vars(module)
    if "_hf_hook" not in state or "_old_forward" not in state:
        return False
    if "forward" not in state:
        return True
    # An unknown function may call the hooked forward itself; hooking it again would recurse.
    forward = _unbound(module, state["forward"])
    return forward is not None and (
        forward is type(module).forward
        or str(getattr(forward, "__module__", "")).startswith("liger_kernel.")
        or library_of_forward(module, forward) is not None
    )


def restore_hook(module: nn.Module) -> None:
    """Puts a lost hook back, around the forward that displaced it."""
    from accelerate.hooks import ModelHook, add_hook_to_module

    hook = vars(module)["_hf_hook"]
    vars(module)["_old_forward"] = module.forward
    # Attaching the real hook would initialise it again, this time from weights on `meta`.
    add_hook_to_module(module, ModelHook())
    vars(module)["_hf_hook"] = hook


def _slot(module: nn.Module, name: str) -> str:
    hooked = name == "forward" and "_old_forward" in vars(module) and not hook_is_lost(module)
    return "_old_forward" if hooked else name


def _unbound(module: nn.Module, bound: Any) -> Function | None:
    if isinstance(bound, MethodType) and bound.__self__ is module:
        return bound.__func__
    if isinstance(bound, functools.partial) and bound.args == (module,) and not bound.keywords:
        return bound.func
    return None
