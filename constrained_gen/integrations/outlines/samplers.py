"""Samplers for outlines' 0.x protocol, which 1.x no longer ships.

Each maps `(logits, weights, rng)` to the next ids, the rows that they extend, and the new weights.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import NamedTuple

import torch

from constrained_gen.integrations.outlines.generators import DeviceGenerator

Step = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class SamplingParameters(NamedTuple):
    """What outlines' high-level API reads from a sampler."""

    sampler: str
    num_samples: int
    top_p: float | None = None
    top_k: int | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class Greedy:
    samples = 1

    def __call__(self, logits: torch.Tensor, weights: torch.Tensor, rng: object = None) -> Step:
        return _extend(_log_probs(logits), logits.argmax(dim=-1, keepdim=True), weights)

    @property
    def sampling_params(self) -> SamplingParameters:
        return SamplingParameters("greedy", 1, temperature=0.0)


@dataclass(frozen=True)
class Multinomial:
    """Applies the temperature, then top-k, then top-p to what is left, as transformers does."""

    samples: int = 1
    _: KW_ONLY
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    _generator: DeviceGenerator = field(
        default_factory=DeviceGenerator, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        _check_count("samples", self.samples)
        if self.top_k is not None:
            _check_count("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}.")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise ValueError(
                f"temperature must be above 0, got {self.temperature}. For 0, use greedy()."
            )

    def __call__(
        self, logits: torch.Tensor, weights: torch.Tensor, rng: torch.Generator | None = None
    ) -> Step:
        # The best is moved to 0 first, so that no temperature can make it overflow.
        scores = _log_probs(logits)
        scores = (scores - scores.amax(dim=-1, keepdim=True)) / (self.temperature or 1)
        if self.top_k is not None and self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p is not None and self.top_p < 1:
            ranked, order = scores.softmax(dim=-1).sort(dim=-1, descending=True, stable=True)
            beyond = ranked.cumsum(dim=-1) - ranked >= self.top_p
            scores = scores.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        log_probs = scores.log_softmax(dim=-1)
        with self._generator.on(logits.device, rng) as local:
            ids = torch.multinomial(log_probs.exp(), 1, generator=local)
        return _extend(log_probs, ids, weights)

    @property
    def sampling_params(self) -> SamplingParameters:
        settings = self.top_p, self.top_k, self.temperature
        return SamplingParameters("multinomial", self.samples, *settings)


@dataclass(frozen=True)
class BeamSearch:
    beams: int = 1

    def __post_init__(self) -> None:
        _check_count("beams", self.beams)

    @property
    def samples(self) -> int:
        return self.beams

    def __call__(self, logits: torch.Tensor, weights: torch.Tensor, rng: object = None) -> Step:
        rows, width = logits.shape
        if rows % self.beams:
            raise ValueError(f"{rows} rows are not {self.beams} beams of each prompt.")
        weights = weights.to(logits.device)
        totals = (_log_probs(logits) + weights[:, None]).reshape(-1, self.beams, width)
        # At first all beams of a prompt are the same, and would all make the same choices.
        starting = (weights.reshape(-1, self.beams) == 0).all(dim=1)[:, None, None]
        totals = torch.cat([totals[:, :1], totals[:, 1:].masked_fill(starting, -math.inf)], dim=1)
        best, places = totals.flatten(1).topk(self.beams)
        firsts = torch.arange(0, rows, self.beams, device=logits.device)[:, None]
        step = (places % width).reshape(-1, 1), (firsts + places // width).flatten(), best.flatten()
        return replace_dead_beams(step, step[2].isneginf(), self.beams)

    @property
    def sampling_params(self) -> SamplingParameters:
        return SamplingParameters("beam_search", self.beams, temperature=1.0)


greedy, multinomial, beam_search = Greedy, Multinomial, BeamSearch


def replace_dead_beams(step: Step, dead: torch.Tensor, samples: int) -> Step:
    """With fewer allowed tokens than beams, spare beams copy their prompt's best, at no weight."""
    ids, ancestors, weights = step
    rows = torch.arange(len(ids), device=ids.device)
    best = weights.reshape(-1, samples).argmax(dim=1).repeat_interleave(samples)
    sources = torch.where(dead, rows - rows % samples + best, rows)
    return ids[sources], ancestors[sources], weights.masked_fill(dead, -math.inf)


def _log_probs(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(dim=-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _extend(log_probs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Step:
    ancestors = torch.arange(len(ids), device=ids.device)
    return ids, ancestors, weights.to(ids.device) + log_probs.gather(1, ids)[:, 0]


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, got {value!r}.")
