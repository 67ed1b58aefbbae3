"""Replacing methods of one model for a while, unseen by its class, its copies and its pickles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from types import MethodType
from typing import Any

Override = Callable[..., Any]  # takes the method that it replaces, then that method's arguments


class Overrides:
    def __init__(self, model: Any, overrides: Mapping[str, Override]):
        self._model = model
        # `copy` and `pickle` look `__getstate__` up on the instance.
        overrides = {**overrides, "__getstate__": self._state}
        self._before = {name: vars(model)[name] for name in overrides if name in vars(model)}
        self._methods = {name: self._method(name, one) for name, one in overrides.items()}
        vars(model).update(self._methods)

    def remove(self) -> None:
        self._restore(vars(self._model))

    def _restore(self, state: dict[str, Any]) -> None:
        for name, method in self._methods.items():
            if state.get(name) is not method:  # another library has replaced it since
                continue
            if name in self._before:
                state[name] = self._before[name]
            else:
                del state[name]

    def _state(self, stock: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        self._restore(state := dict(stock()))
        return state

    def _method(self, name: str, override: Override) -> MethodType:
        stock, of_class = getattr(self._model, name), getattr(type(self._model), name)

        @wraps(of_class)
        def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if model is not self._model:  # a copy of its `__dict__`, with the methods bound anew
                return of_class(model, *args, **kwargs)
            return override(stock, *args, **kwargs)

        return MethodType(method, self._model)
