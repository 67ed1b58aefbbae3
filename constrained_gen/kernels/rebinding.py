"""Private copies of functions that see other globals.

Attention looks its rotary function up in the globals of its modeling file, which every model of
that family shares. A copy of its `forward` over other globals changes one instance alone.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

Namespace = dict[str, Any]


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


def plain_function(value: Any) -> FunctionType | None:
    """`value` as a function; `kernels` turns the functions that it can replace into modules."""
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


def as_written(name: str, user: FunctionType) -> FunctionType | None:
    """The function `name` as the file of `user` defines it, whatever has replaced it since."""
    path = user.__code__.co_filename
    definition = _definition(name, path, "".join(linecache.getlines(path, user.__globals__)))
    if definition is None:
        return None
    defined: Namespace = {}
    exec(definition, user.__globals__, defined)
    return plain_function(defined[name])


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
    """The function that this one wraps, if it holds it where a copy can hold another."""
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
