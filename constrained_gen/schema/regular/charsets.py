"""Sets of characters, as sorted ranges of code points that neither touch nor overlap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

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
        for start, end in removed:
            if end >= low and start <= high:
                if start > low:
                    kept.append((low, start - 1))
                low = end + 1
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def common(first: Ranges, second: Ranges) -> Ranges:
    return minus(first, minus(first, second))


def utf8(ranges: Ranges) -> Iterator[list[tuple[int, int]]]:
    """The same characters as sequences of byte ranges."""
    for same_length in ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF)):
        for low, high in common(ranges, (same_length,)):
            yield from _between(chr(low).encode(), chr(high).encode())


def _between(low: bytes, high: bytes) -> Iterator[list[tuple[int, int]]]:
    rest = len(low) - 1
    bottom, top = b"\x80" * rest, b"\xbf" * rest
    if low[1:] == bottom and high[1:] == top:
        yield [(low[0], high[0]), *[(0x80, 0xBF)] * rest]
    elif low[0] == high[0]:
        yield from ([(low[0], low[0]), *tail] for tail in _between(low[1:], high[1:]))
    elif low[1:] != bottom:
        yield from _between(low, low[:1] + top)
        yield from _between(bytes([low[0] + 1]) + bottom, high)
    else:
        yield from _between(low, bytes([high[0] - 1]) + top)
        yield from _between(high[:1] + bottom, high)
