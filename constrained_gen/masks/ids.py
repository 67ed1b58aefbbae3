"""Token ids from whatever container a caller's function returns, read on the host."""

from __future__ import annotations

import operator
import reprlib
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_LARGEST = 2**63 - 1


def read_ids(given: Any) -> NDArray[np.int64]:
    """A flat array of the ids in `given`, which it may share memory with.

    Booleans are one flag per token, as they are when they index a tensor.
    """
    if isinstance(given, torch.Tensor):
        # NumPy lacks some float types; whichever it is, it is only good for being empty.
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    if isinstance(given, np.ndarray | np.generic):
        return _from_array(np.asarray(given))
    if isinstance(given, range) and max(map(abs, (given.start, given.stop, given.step))) < 2**62:
        return np.arange(given.start, given.stop, given.step, dtype=np.int64)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return _from_list(given if isinstance(given, list) else list(given))
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise _not_ids(reprlib.repr(given))
    return np.array([saturate(operator.index(given))], dtype=np.int64)


def saturate(token: int) -> int:
    """Fits an id into 64 bits without wrapping it around onto a real token."""
    return max(-_LARGEST, min(token, _LARGEST))


def name_ids(ids: NDArray[np.int64], at_most: int = 8) -> str:
    """The distinct ids, shortened for a message."""
    distinct = np.unique(ids)
    named = ", ".join(map(str, distinct[:at_most].tolist()))
    return named if len(distinct) <= at_most else f"{named} and {len(distinct) - at_most} more"


def _from_array(given: NDArray[Any]) -> NDArray[np.int64]:
    flat = given.ravel()
    if flat.dtype.kind == "O":
        return _from_list(flat.tolist())
    if flat.dtype.kind == "b":
        if given.ndim == 0 or given.size != max(given.shape):
            raise _not_ids(f"booleans of shape {given.shape}")
        flat = np.flatnonzero(flat)
    elif flat.dtype == np.uint64:
        flat = np.minimum(flat, np.uint64(_LARGEST))
    elif flat.dtype.kind not in "iu" and flat.size:
        raise _not_ids(f"an array of {flat.dtype}")
    return flat.astype(np.int64, copy=False)


def _from_list(given: list[Any]) -> NDArray[np.int64]:
    if given and all(isinstance(item, bool | np.bool_) for item in given):
        return _from_array(np.array(given))
    try:
        # Faster than np.array, and it refuses floats where that would cut them off.
        return np.frombuffer(array("q", given), dtype=np.int64)
    except (TypeError, OverflowError):
        return np.concatenate([read_ids(item) for item in given])


def _not_ids(found: str) -> TypeError:
    return TypeError(
        f"Token ids must be integers in a list, set, array or tensor, but got {found}."
    )
