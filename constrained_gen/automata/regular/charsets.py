"""Sets of characters, as sorted ranges of code points that neither touch nor overlap."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter

Ranges = tuple[tuple[int, int], ...]

# Surrogates have no UTF-8 form.
EVERY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def of(text: Iterable[str]) -> Ranges:
    return union((ord(char), ord(char)) for char in text)


def minus(ranges: Ranges, removed: Ranges) -> Ranges:
    kept = []
    for low, high in ranges:
        at = bisect_left(removed, low, key=itemgetter(1))
        while at < len(removed) and removed[at][0] <= high:
            start, end = removed[at]
            if start > low:
                kept.append((low, start - 1))
            low, at = end + 1, at + 1
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def common(first: Ranges, second: Ranges) -> Ranges:
    return minus(first, minus(first, second))


def by_quotient(ranges: Ranges, unit: int) -> dict[Ranges, list[int]]:
    """Each member divided by `unit`: sets of remainders, and the quotients that have just those."""
    rests: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for quotient in range(low // unit, high // unit + 1):
            start = quotient * unit
            rests.setdefault(quotient, []).append(
                (max(low - start, 0), min(high - start, unit - 1))
            )
    found: dict[Ranges, list[int]] = {}
    for quotient, rest in rests.items():
        found.setdefault(tuple(rest), []).append(quotient)
    return found
