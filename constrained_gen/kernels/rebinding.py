"""Changing how one model runs, without touching its class, its file or other models.

A module's methods are replaced on the instance, beneath accelerate's hook if it has one.

Globals need more. Attention looks its rotary function up in the globals of its modeling file, which
every model of that family shares. A copy of its `forward` over other globals changes one instance.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, Literal

from torch import nn

from constrained_gen.kernels.libraries import LIGER, Function, library_of, library_of_forward

Author = Literal["guard", "patch"]
Namespace = dict[str, Any]


@dataclass(frozen=True)
class Swap:
    """Records that `guard` or `patch` replaced a method, and what was there before.

    It is an attribute of the new function, so a deep copy of a model can be unpatched too.
    """

    author: Author
    previous: Function
    kernel: str = ""  # the name of ours, if `patch` is the author


def method_of(module: nn.Module, name: str = "forward") -> Function | None:
    """The unbound function that runs as `name`; None if an unknown wrapper replaces it."""
    slot = _slot(module, name)
    if slot not in vars(module):
        return getattr(type(module), name, None)
    return _unbound(module, vars(module)[slot])


def swap_of(function: Any) -> Swap | None:
    swap = getattr(function, "_constrained_gen_swap", None)
    return swap if isinstance(swap, Swap) else None


def mark(function: Function, swap: Swap) -> Function:
    vars(function)["_constrained_gen_swap"] = swap
    return function


def swap_in(module: nn.Module, function: Function, swap: Swap, name: str = "forward") -> None:
    # Pickle saves a bound method by its name, so a pickled module loads with its class's method.
    function.__name__ = name
    vars(module)[_slot(module, name)] = MethodType(mark(function, swap), module)


def swap_out(module: nn.Module, author: Author, name: str = "forward") -> None:
    """Takes out what `author` put in, unless someone else has replaced it since."""
    while (swap := swap_of(method_of(module, name))) is not None and swap.author == author:
        slot = _slot(module, name)
        if slot == name and swap.previous is getattr(type(module), name):
            del vars(module)[slot]
        else:
            vars(module)[slot] = MethodType(swap.previous, module)


def is_stock_or_kernel(module: nn.Module, forward: Function | None) -> bool:
    """Whether `forward` is that of the module's class or of a kernel library, not custom code."""
    is_known = forward is type(module).forward or library_of(forward) is LIGER
    return forward is not None and (is_known or library_of_forward(module, forward) is not None)


def hook_is_lost(module: nn.Module) -> bool:
    """Whether a kernel library has overwritten the `forward` that ran accelerate's hook."""
    state = vars(module)
    if "_hf_hook" not in state or "_old_forward" not in state:
        return False
    if "forward" not in state:
        return True
    # An unknown function may call the hooked forward itself; hooking it again would recurse.
    forward = _unbound(module, state["forward"])
    return is_stock_or_kernel(module, forward)


def restore_hook(module: nn.Module) -> None:
    """If accelerate's hook is lost, puts it back around the forward that displaced it."""
    if not hook_is_lost(module):
        return
    from accelerate.hooks import ModelHook, add_hook_to_module

    hook = vars(module)["_hf_hook"]
    vars(module)["_old_forward"] = module.forward
    # Attaching the real hook would initialise it again, this time from weights on `meta`.
    add_hook_to_module(module, ModelHook())
    vars(module)["_hf_hook"] = hook


def _slot(module: nn.Module, name: str) -> str:
    """The attribute that holds the method. accelerate keeps a hooked `forward` in another."""
    hooked = name == "forward" and "_old_forward" in vars(module) and not hook_is_lost(module)
    return "_old_forward" if hooked else name


def _unbound(module: nn.Module, bound: Any) -> Function | None:
    if isinstance(bound, MethodType) and bound.__self__ is module:
        return bound.__func__
    if isinstance(bound, functools.partial) and bound.args == (module,) and not bound.keywords:
        return bound.func
    return None


def copy_modules(module: nn.Module) -> Any:
    """New modules over the same weights, with their patches and hooks bound to the copies."""
    copy = object.__new__(type(module))
    state = vars(copy)
    for name, value in vars(module).items():
        is_registry = name.startswith("_") and isinstance(value, dict | set)
        state[name] = value.copy() if is_registry else value
    state["_compiled_call_impl"] = None
    state.pop("_compiled_call", None)  # transformers' compiled call of the original
    for name, value in list(state.items()):
        if isinstance(value, MethodType) and value.__self__ is module:
            state[name] = MethodType(value.__func__, copy)
        elif isinstance(value, functools.partial) and value.args[:1] == (module,):
            state[name] = functools.partial(value.func, copy, *value.args[1:], **value.keywords)
        elif name in ("forward", "_old_forward"):
            # An unknown wrapper, which would call the original module.
            state[name] = MethodType(type(module).forward, copy)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else copy_modules(child)
    if "_orig_mod" in copy._modules:  # `torch.compile`'s wrapper
        state["forward"] = copy._modules["_orig_mod"]
    return copy


def private_globals(function: FunctionType) -> Namespace:
    namespace = dict(function.__globals__)
    # Given a name, torch.compile would read the globals from the module of that name instead.
    namespace.pop("__name__", None)
    return namespace


def rebound(function: FunctionType, namespace: Namespace) -> FunctionType:
    """A copy of `function`, decorators included, whose body reads `namespace` as its globals."""
    inner = _decorated(function)
    if inner is None:
        return _copy(function, namespace, function.__closure__)
    replacement = rebound(inner, namespace)
    closure = tuple(
        CellType(replacement) if _contents(cell) is inner else cell
        for cell in function.__closure__ or ()
    )
    copy = _copy(function, function.__globals__, closure)
    vars(copy)["__wrapped__"] = replacement
    return copy


def body_of(function: FunctionType) -> FunctionType:
    """The function beneath all decorators."""
    while (inner := _decorated(function)) is not None:
        function = inner
    return function


def as_function(value: Any) -> FunctionType | None:
    """None if it is no function. The `kernels` package wraps replaceable functions in modules."""
    if isinstance(value, nn.Module) and hasattr(type(value), "kernel_layer_name"):
        value = captured(type(value).forward).get("func")
    return value if isinstance(value, FunctionType) else None


def captured(function: Any) -> Namespace:
    """The variables in a function's closure."""
    if not isinstance(function, FunctionType) or function.__closure__ is None:
        return {}
    contents = map(_contents, function.__closure__)
    return dict(zip(function.__code__.co_freevars, contents, strict=True))


def names_used(code: CodeType) -> list[str]:
    nested = [const for const in code.co_consts if isinstance(const, CodeType)]
    return [*code.co_names, *(name for inner in nested for name in names_used(inner))]


def original_function(name: str, user: FunctionType) -> FunctionType | None:
    """The function `name` as the file of `user` defines it, whatever has replaced it since."""
    path = user.__code__.co_filename
    definition = _definition(name, path, "".join(linecache.getlines(path, user.__globals__)))
    if definition is None:
        return None
    defined: Namespace = {}
    exec(definition, user.__globals__, defined)
    return as_function(defined[name])


# Per process, like the source files: it holds nothing of any model.
@functools.lru_cache(maxsize=16)
def _definition(name: str, path: str, source: str) -> CodeType | None:
    """Code that runs one `def` statement of a file, without its decorators."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            node.decorator_list = []
            # This file's future import carries over, so annotations are not evaluated.
            return compile(ast.Module([node], []), path, "exec")
    return None


def _decorated(function: FunctionType) -> FunctionType | None:
    """The function that this decorator wraps, if it is in its closure and so can be replaced."""
    wrapped = getattr(function, "__wrapped__", None)
    for value in captured(function).values():
        # Not every decorator of a forward uses functools.wraps.
        if inspect.isfunction(value) and (
            value is wrapped or (wrapped is None and value.__name__ == "forward")
        ):
            return None if value is function else value
    return None


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _copy(
    function: FunctionType, namespace: Namespace, closure: tuple[CellType, ...] | None
) -> FunctionType:
    # torch.compile caches by code object, and must not confuse the copy with the original.
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    for attribute in ("__kwdefaults__", "__module__", "__qualname__", "__doc__"):
        setattr(copy, attribute, getattr(function, attribute))
    vars(copy).update(vars(function))
    return copy
