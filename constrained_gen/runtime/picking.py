"""The token that each position of a pass gives, without a mask and with one.

Most tokens need no mask. The best of all tokens, if the grammar takes it, is also the best of
those that the grammar takes. That holds for sampling too, which is a race: the token with the
largest probability for its own random waiting time wins.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from constrained_gen.runtime.recording import exclusive

UNSURE = -1


class Picker(Protocol):
    def unmasked(self, scores: Tensor) -> list[int]:
        """For each position, the token that `masked` gives if the mask has it; or `UNSURE`."""

    def masked(self, scores: Tensor, positions: Tensor) -> list[int]:
        """`scores` are those of some positions of the last `unmasked`, with masks applied."""

    def used(self, count: int) -> None:
        """The first row took this many tokens from the pass."""


class Greedy:
    def unmasked(self, scores: Tensor) -> list[int]:
        return scores.argmax(-1).tolist()

    def masked(self, scores: Tensor, positions: Tensor) -> list[int]:
        return scores.argmax(-1).tolist()

    def used(self, count: int) -> None:
        pass


class Cuts(NamedTuple):
    """Sampling's settings, as far as they tell without a mask that a token stays in the race."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    only_best: bool = False  # a cut is sure to keep the best token, and no other
    none: bool = False  # nor even that


class Sampler:
    def __init__(self, warpers: list[Any], cuts: Cuts, rows: int):
        self._warpers, self._cuts, self._alone = warpers, cuts, rows == 1
        self._waits = torch.empty(0)
        self._drawn: list[Tensor] = []

    def unmasked(self, scores: Tensor) -> list[int]:
        cuts = self._cuts
        self._waits = self._draw(scores)
        if cuts.none:
            return [UNSURE] * len(scores)
        chances = (scores if cuts.temperature == 1 else scores / cuts.temperature).softmax(-1)
        winners = (chances / self._waits).argmax(-1, keepdim=True)
        own = chances.gather(1, winners)
        sure = own > 0
        # A mask can only take rivals away, so the winner fares no worse under one than here.
        if cuts.top_k or cuts.top_p is not None or cuts.min_p or cuts.only_best:
            rivals = chances >= own
            rank = rivals.sum(-1, keepdim=True)
            if most := 1 if cuts.only_best else cuts.top_k:
                sure &= rank <= most
            if cuts.top_p is not None:
                mass = (chances * rivals).sum(-1, keepdim=True)
                sure &= (rank == 1) | (mass - own < cuts.top_p * mass)
            if cuts.min_p:
                sure &= own >= cuts.min_p * chances.amax(-1, keepdim=True)
        return winners.where(sure, UNSURE)[:, 0].tolist()

    def masked(self, scores: Tensor, positions: Tensor) -> list[int]:
        for warper in self._warpers:
            scores = warper(None, scores)
        speeds, winners = (scores.softmax(-1) / self._waits[positions]).max(-1)
        tokens: list[int] = winners.where(speeds > 0, UNSURE).tolist()
        if UNSURE in tokens:
            raise RuntimeError(
                "The model's logits hold NaN or infinity, so there is nothing to sample from. "
                "Load it in bfloat16 or float32, or run doctor(model, tokenizer)."
            )
        return tokens

    def used(self, count: int) -> None:
        del self._drawn[:count]

    def _draw(self, scores: Tensor) -> Tensor:
        with exclusive:
            if not self._alone:
                return torch.empty_like(scores).exponential_()
            # Token by token, as `torch.multinomial` draws, so that drafts change no token.
            missing = range(len(scores) - len(self._drawn))
            self._drawn += [torch.empty_like(scores[:1]).exponential_() for _ in missing]
        return torch.cat(self._drawn[: len(scores)])
