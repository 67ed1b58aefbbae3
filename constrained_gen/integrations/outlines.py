"""The samplers of outlines 0.x, and an adapter that makes any such sampler safe on any device.

A sampler maps `(logits, weights, rng)` to the next ids, the rows that they extend, and the new
weights. outlines 1.x no longer ships any, and nothing here imports outlines.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import torch

from constrained_gen.errors import ConstraintError
from constrained_gen.hf.allowed_tokens import AllowedTokens
from constrained_gen.masks.scores import check_scores

__all__ = ["OutlinesSampler", "beam_search", "bias_logits", "greedy", "multinomial"]

Step = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class DeviceGenerator:
    """Draws on the logits' device what a generator with the caller's seed would draw there."""

    def __init__(self) -> None:
        self._local: torch.Generator | None = None
        self._left: torch.Tensor | None = None  # the state in which the caller's was left

    @contextmanager
    def on(
        self, device: torch.device, rng: torch.Generator | None
    ) -> Iterator[torch.Generator | None]:
        local = None if rng is None or _serves(rng, device) else _new_generator(device)
        if rng is None or local is None:
            yield rng
        elif rng.device.type == device.type:
            local.set_state(rng.get_state())
            yield local
            rng.set_state(local.get_state())
        else:
            yield self._seeded(local, rng)

    def _seeded(self, fresh: torch.Generator, rng: torch.Generator) -> torch.Generator:
        """States differ in kind between device types, so only a seed can cross."""
        state, seed = rng.get_state(), rng.initial_seed()
        # Drawing moves the caller's generator on, so that seeding it again is noticed.
        drawn = int(torch.randint(2**62, (), generator=rng, device=rng.device))
        untouched = self._left is not None and torch.equal(state, self._left)
        if self._local is None or self._local.device != fresh.device or not untouched:
            unused = torch.equal(state, torch.Generator(rng.device).manual_seed(seed).get_state())
            self._local = fresh.manual_seed(seed if unused else drawn)
        self._left = rng.get_state()
        return self._local


def _serves(rng: torch.Generator, device: torch.device) -> bool:
    return rng.device.type == device.type and rng.device.index in (None, device.index)


def _new_generator(device: torch.device) -> torch.Generator | None:
    try:
        return torch.Generator(device)
    except RuntimeError:  # a backend without generators of its own draws with the host's
        return None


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
    sampling_params = SamplingParameters("greedy", 1, temperature=0.0)

    def __call__(self, logits: torch.Tensor, weights: torch.Tensor, rng: object = None) -> Step:
        return _extend(_log_probs(logits), logits.argmax(dim=-1, keepdim=True), weights)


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
        best, flat = totals.flatten(1).topk(self.beams)
        firsts = torch.arange(0, rows, self.beams, device=logits.device)[:, None]
        step = (flat % width).reshape(-1, 1), (firsts + flat // width).flatten(), best.flatten()
        return _replace_dead_beams(step, step[2].isneginf(), self.beams)

    @property
    def sampling_params(self) -> SamplingParameters:
        return SamplingParameters("beam_search", self.beams, temperature=1.0)


greedy, multinomial, beam_search = Greedy, Multinomial, BeamSearch


def _replace_dead_beams(step: Step, dead: torch.Tensor, samples: int) -> Step:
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


class OutlinesSampler:
    """Runs `sampler` on the logits' device, under `constraint` if one is given.

    The weights stay on that device. Ids and ancestors go to where the caller keeps its tokens.
    It serves one generation at a time.
    """

    def __init__(self, sampler: Any, constraint: Any = None):
        if isinstance(sampler, type) or not (callable(sampler) and hasattr(sampler, "samples")):
            raise TypeError(
                "Expected a sampler, with `samples` and a call of (logits, weights, rng), such as "
                f"multinomial(); got {sampler!r:.80}."
            )
        if hasattr(constraint, "logits_processor"):
            constraint = constraint.logits_processor()
        if constraint is not None and not (callable(constraint) and hasattr(constraint, "reset")):
            raise TypeError(
                f"Expected a Constraint or its logits processor, got {type(constraint).__name__}. "
                "Build one with json_schema(), regex(), choice() or lark()."
            )
        self._sampler, self._processor = sampler, constraint
        self._generator = DeviceGenerator()
        self.reset()

    def __getattr__(self, name: str) -> Any:
        """`samples`, and the settings that outlines reads from a sampler."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "sampling_params" and self._processor is not None:
            raise ConstraintError(
                "outlines reads sampling_params where it never calls the sampler, so the "
                "constraint would be ignored. Use its SequenceGenerator, or cg.generate."
            )
        return getattr(self._sampler, name)

    def reset(self) -> None:
        """Take the next call as the first step of a generation."""
        self._weights: torch.Tensor | None = None

    def __call__(
        self,
        next_token_logits: torch.Tensor,
        sequence_weights: torch.Tensor,
        rng: torch.Generator | None = None,
    ) -> Step:
        logits = next_token_logits
        check_scores(logits)
        if sequence_weights.shape != logits.shape[:1]:
            raise ValueError(
                f"Logits with {len(logits)} rows need one weight each, "
                f"got weights of shape {tuple(sequence_weights.shape)}."
            )
        if not self._continues(sequence_weights):
            self._begin(sequence_weights)
        if self._processor is not None:
            logits = self._processor(self._history, logits)
        with self._generator.on(logits.device, rng) as local:
            step = self._sampler(logits, sequence_weights.to(logits.device), local)
        ids, ancestors, weights = (tensor.to(logits.device) for tensor in step)
        if self._processor is not None:
            banned = logits[ancestors, ids.flatten()].isneginf()
            ids, ancestors, weights = _replace_dead_beams(
                (ids, ancestors, weights), banned, self.samples
            )
            rows = self._history[ancestors.cpu()], ids.cpu().reshape(-1, 1)
            self._history: torch.Tensor = torch.cat(rows, dim=1)
        self._weights = weights
        return ids.to(self._token_device), ancestors.to(self._token_device), weights

    def _continues(self, weights: torch.Tensor) -> bool:
        """A sampler never sees tokens. A generation begins with new weights that are all zero."""
        last = self._weights
        # Forced tokens leave the weights at zero too, so then the very tensor is what tells.
        return weights is last or (
            last is not None and last.shape == weights.shape and bool(weights.any())
        )

    def _begin(self, weights: torch.Tensor) -> None:
        self._token_device = _device_of_tokens() or weights.device
        self._history = torch.empty(len(weights), 0, dtype=torch.long, device="cpu")
        if self._processor is not None:
            self._processor.reset()


def _device_of_tokens() -> torch.device | None:
    """outlines joins the new ids to tokens that it never shows, and that may be on any device."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "sequence_generator":
        frame = frame.f_back
    return getattr(frame.f_locals.get("token_ids"), "device", None) if frame else None


def bias_logits(logits: torch.Tensor, allowed_token_ids: Sequence[Any]) -> torch.Tensor:
    """A copy of `logits` with `-inf` outside each row's ids. None allows a whole row.

    Ids that the logits do not have are dropped with a warning. `DeadEnd` if a row keeps none.
    """
    check_scores(logits)
    rows, width = logits.shape
    if len(allowed_token_ids) != rows:
        raise ValueError(
            f"There are {len(allowed_token_ids)} entries of allowed ids for {rows} rows of logits. "
            "Give one per row, with None for a free one."
        )

    def allowed(row: int, _: torch.Tensor) -> Any:
        return range(width) if allowed_token_ids[row] is None else allowed_token_ids[row]

    return AllowedTokens(allowed)(torch.empty(rows, 0, dtype=torch.long), logits)
