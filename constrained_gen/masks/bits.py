"""The layout of a mask row: token t is bit t % 32 of int32 word t // 32."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray


def words(width: int) -> int:
    """How many words hold `width` tokens."""
    return (width + 31) // 32


def pack(ids: ArrayLike, width: int) -> NDArray[np.int32]:
    """The row that allows exactly `ids`, which must lie in `[0, width)`."""
    ids = np.asarray(ids)
    flags = np.zeros(words(width) * 32, dtype=np.bool_)
    if ids.size:
        if ids.dtype.kind not in "iu":
            raise TypeError(f"Token ids must be integers, not {ids.dtype}.")
        # NumPy would wrap a negative id around onto another token.
        if ids.min() < 0 or ids.max() >= width:
            raise ValueError(f"Token ids {ids.min()} to {ids.max()} do not fit in [0, {width}).")
        flags[ids] = True
    return np.packbits(flags, bitorder="little").view("<i4").astype(np.int32, copy=False)


def unpack(row: NDArray[np.int32]) -> NDArray[np.intp]:
    """The ids that a row allows, in rising order."""
    used = (row != 0).nonzero()[0]
    if 2 * len(used) > len(row):
        return np.flatnonzero(to_flags(row))
    within = to_flags(row[used]).nonzero()[0]
    ids: NDArray[np.intp] = (used[within >> 5] << 5) | (within & 31)
    return ids


def has(row: NDArray[np.int32], token: int) -> bool:
    return bool(row[token >> 5] >> (token & 31) & 1)


def put(row: NDArray[np.int32], token: int, allowed: bool) -> None:
    if has(row, token) != allowed:
        row.view(np.uint32)[token >> 5] ^= 1 << (token & 31)


def to_flags(row: NDArray[np.int32]) -> NDArray[np.bool_]:
    """One bool for each bit of a row."""
    octets = np.ascontiguousarray(row, dtype="<i4").view(np.uint8)
    return np.unpackbits(octets, bitorder="little").view(np.bool_)
