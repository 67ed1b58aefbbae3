"""How many tokens a text takes, and which comes first."""

from __future__ import annotations

import math
from functools import cached_property

# Long texts are counted in blocks from their end, so that a step recounts only the first block.
_BLOCK = 192
_REMEMBERED = 100_000
_EVERYDAY = bytes([*b"\t\n\r", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1)])


class Speller:
    def __init__(self, tokens: dict[bytes, int]):
        self._tokens = tokens
        self._best: dict[bytes, tuple[float, int]] = {}
        self.alphabet = bytes(byte for byte in range(256) if bytes([byte]) in tokens)
        self.complete = self.has_bytes(_EVERYDAY)

    def has_bytes(self, text: bytes) -> bool:
        """Whether each byte is a token, so that the text takes at most its length."""
        return not text.translate(None, self.alphabet)

    def count(self, text: bytes) -> float:
        """Infinite if the tokens cannot spell it."""
        ends = range(len(text), 0, -_BLOCK)
        return sum(self._spell(text[max(0, end - _BLOCK) : end])[0] for end in ends)

    def first(self, text: bytes) -> tuple[int, bytes]:
        """The first token of the spelling that `count` counts, and the text that is left."""
        length = self._spell(text[: (len(text) - 1) % _BLOCK + 1])[1]
        return self._tokens[text[:length]], text[length:]

    def _spell(self, text: bytes) -> tuple[float, int]:
        """The fewest tokens for `text`, and the length of the first."""
        if len(self._best) > _REMEMBERED:
            self._best = {}
        best = self._best
        best[b""] = 0, 0
        known = next(start for start in range(len(text) + 1) if text[start:] in best)
        for start in reversed(range(known)):
            found = math.inf, 0
            longest = min(self._longest.get(text[start : start + 2], 1), len(text) - start)
            for end in range(start + longest, start, -1):
                if text[start:end] in self._tokens and best[text[end:]][0] + 1 < found[0]:
                    found = best[text[end:]][0] + 1, end - start
            best[text[start:]] = found
        return best[text]

    @cached_property
    def _longest(self) -> dict[bytes, int]:
        """By first two bytes, the length of the longest token."""
        return {data[:2]: len(data) for data in sorted(self._tokens, key=len)}
