"""How probable the model found each value of an output, and where it was overruled."""

from __future__ import annotations

import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from constrained_gen.schema.pointers import Leaf, leaves

ALTERNATIVES = 5
"""The fewest of the model's best tokens that each step must list."""


TokenLogprobs = tuple[float, int, bytes]
"""One step, from the logits as the model gave them: the log-probability of the chosen token, the
best token, and the list for `top_logprobs`. That is packed, since few are ever read."""


def token_logprobs(chosen: Any, top_ids: Any, top: Any) -> list[TokenLogprobs]:
    """From arrays that have a row for each step."""
    pairs = np.empty(top.shape, "i4,f4")
    pairs["f0"], pairs["f1"] = top_ids, top
    packed = pairs.view(f"V{pairs.itemsize * top.shape[1]}")[:, 0].tolist()
    return list(zip(chosen.tolist(), top_ids[:, 0].tolist(), packed, strict=True))


def top_logprobs(step: TokenLogprobs, count: int) -> Iterator[tuple[int, float]]:
    """The best tokens with their log-probabilities, best first."""
    return islice(struct.iter_unpack("=if", step[2]), count)


class Section(NamedTuple):
    """A part of an output: its answer, or the name or the arguments of a call."""

    pointer: str
    data: bytes
    offsets: Sequence[int]  # where in `data` each token starts, and where the last one ends
    kind: str = "json"  # "text"; "name"; or "converted", JSON that was written in another style


class ScoredValue(NamedTuple):
    pointer: str
    text: str | None  # if it is a string
    confidence: float
    forced: bool


@dataclass
class ValueScorer:
    ids: list[int]
    steps: Sequence[TokenLogprobs]
    token_bytes: Sequence[bytes]
    is_refused: Callable[[int], bool]  # by step, whether the constraint banned the best token

    def values(self, part: Section) -> Iterator[ScoredValue]:
        if part.kind in ("text", "name"):
            whole = Leaf("", 0, 0, len(part.data), part.data.decode(errors="ignore"))
            yield self._scored(part, whole, is_open_ended=part.kind == "text")
            return
        for leaf in leaves(part.data):
            yield self._scored(part, leaf, part.data[leaf.end - 1 : leaf.end].isdigit())

    def _scored(self, part: Section, leaf: Leaf, is_open_ended: bool) -> ScoredValue:
        """Only the token after a number or a text says that it ends there, so that one counts."""
        offsets, count = part.offsets, len(self.ids)
        first = max(bisect_right(offsets, leaf.after) - 1, 0)
        stop = bisect_left(offsets, leaf.end)
        if is_open_ended and stop < count and offsets[stop] == leaf.end:
            stop += 1
            is_gap = part.data[leaf.end : offsets[stop]] in (b",", b" ")
            stop += part.kind == "json" and is_gap  # as in 1,200
        total, forced, stop = 0.0, False, min(stop, count)
        for index in range(first, stop):
            chosen, best, _ = self.steps[index]
            is_inside = offsets[index] > leaf.start and offsets[index + 1] < leaf.end
            if part.kind == "json" and not is_inside and chosen < -1e-4:
                chosen = self._with_equivalents(part, leaf, index)
            total += chosen
            if not forced and best != self.ids[index]:
                agrees = part.kind == "json" and self._agrees(part, leaf, index, best)
                forced = not agrees and self.is_refused(index)
        return ScoredValue(part.pointer + leaf.pointer, leaf.text, math.exp(total), forced)

    def _with_equivalents(self, part: Section, leaf: Leaf, index: int) -> float:
        """`",` and `"}` end a string alike, so doubt between them is no doubt about its value."""
        chosen, token = self.steps[index][0], self.ids[index]
        if leaf.text == "" and part.offsets[index] <= leaf.start:
            return chosen  # a lone quotation mark mostly opens a string that is not empty
        more = sum(
            math.exp(logprob)
            for other, logprob in top_logprobs(self.steps[index], ALTERNATIVES)
            if other != token and self._agrees(part, leaf, index, other)
        )
        return math.log(min(math.exp(chosen) + more, 1)) if more else chosen

    def _agrees(self, part: Section, leaf: Leaf, index: int, token: int) -> bool:
        """Whether that token, in place of the one at `index`, would leave the value as it is."""
        data, at = part.data, part.offsets[index]
        piece = self.token_bytes[token] if token < len(self.token_bytes) else b""
        if at > leaf.end:
            return not piece[:1].isdigit()
        if not piece:
            return at == leaf.end
        if at < leaf.after:
            if not piece.startswith(data[at : leaf.after]):  # it differs before the value
                return True
            piece = piece[leaf.after - at :]
        if at <= leaf.start:
            piece, at = piece.lstrip(), leaf.start
        rest = data[at : leaf.end]
        if len(piece) <= len(rest):
            return rest.startswith(piece)
        following = piece[len(rest) :].lstrip()[:1]
        return piece.startswith(rest) and (leaf.text is not None or following in b",]}")
