"""Memoizing on the argument itself, as `cached_property` does for a method.

A result is freed with its term, state or source. A `WeakKeyDictionary` would keep the many results
that refer back to their argument for good, and `lru_cache` would keep the arguments.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar

Owner = TypeVar("Owner")
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_MISSING: Any = object()


def memoized(function: Callable[[Owner], V]) -> Callable[[Owner], V]:
    """Stores `function(owner)` in an attribute of `owner`. Racing threads may each compute it."""
    name = sys.intern(f"{function.__module__}.{function.__qualname__}")

    @wraps(function)
    def lookup(owner: Owner) -> V:
        found: V = getattr(owner, name, _MISSING)
        if found is _MISSING:
            setattr(owner, name, found := function(owner))
        return found

    return lookup


def memoized_by_key(function: Callable[[Owner, K], V]) -> Callable[[Owner, K], V]:
    """Stores `function(owner, key)` in a table on `owner`."""
    name = sys.intern(f"{function.__module__}.{function.__qualname__}")

    @wraps(function)
    def lookup(owner: Owner, key: K) -> V:
        table: dict[K, V] = getattr(owner, name, _MISSING)
        if table is _MISSING:
            setattr(owner, name, table := {})
        if key not in table:
            table[key] = function(owner, key)
        return table[key]

    return lookup
