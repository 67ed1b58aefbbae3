"""Copies of modules that share their weights, for code that must leave a model as it is."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

from torch import nn


def detached_copy(module: nn.Module) -> Any:
    """A copy of one module that runs its class's own `forward`, with no hooks."""
    copy = _shallow(module)
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(copy).pop(name, None)
    copy._forward_hooks.clear()
    copy._forward_pre_hooks.clear()
    return copy


def twin(module: nn.Module) -> Any:
    """A copy of a whole tree of modules, with its patches and hooks bound to the copies."""
    copy = _shallow(module)
    state = vars(copy)
    state["_compiled_call_impl"] = None
    state.pop("_compiled_call", None)  # of transformers; it holds the original
    for name, value in list(state.items()):
        if isinstance(value, MethodType) and value.__self__ is module:
            state[name] = MethodType(value.__func__, copy)
        elif isinstance(value, functools.partial) and value.args[:1] == (module,):
            state[name] = functools.partial(value.func, copy, *value.args[1:], **value.keywords)
        elif name in ("forward", "_old_forward"):
            # Somebody's wrapper, which would call the original module.
            state[name] = MethodType(type(module).forward, copy)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else twin(child)
    if "_orig_mod" in copy._modules:  # `torch.compile`'s wrapper
        state["forward"] = copy._modules["_orig_mod"]
    return copy


def _shallow(module: nn.Module) -> nn.Module:
    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        is_registry = name.startswith("_") and isinstance(value, dict | set)
        vars(copy)[name] = value.copy() if is_registry else value
    return copy
