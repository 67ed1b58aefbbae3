"""Sampling that gives the same tokens on both paths.

The keywords of `generate` become the runtime's `SamplingParams`, each output gets a seed, and stock
`generate` is given the runtime's sampler as a logits processor.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig

from constrained_gen.engine.encoding import EncodedCall, EncodedRequest
from constrained_gen.grammar import TokenBitmask
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.patching import Launcher
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.memory import is_out_of_memory
from constrained_gen.runtime.sampler import (
    UNSURE,
    Draws,
    likeliest,
    noise_of,
    position_seeds,
    sample,
)
from constrained_gen.runtime.sequence import SamplingParams

_COVERED = {
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "generation_config"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences", "num_beams", "renormalize_logits"),
    "stop_strings",
}
# In a generation config, these change nothing about a decoder's tokens with a single beam.
_WITHOUT_EFFECT = (
    *("_", "transformers_version", "bos_token_id", "decoder_start_token_id", "use_cache"),
    *("early_stopping", "length_penalty", "num_assistant", "assistant_confidence", "output_"),
    *("assistant_lookbehind", "target_lookbehind", "return_", "compile_config", "disable_compile"),
    *("cache_config", "max_cache_len", "is_assistant", "low_memory", "continuous_batching"),
)
_NEUTRAL = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "guidance_scale"), 1),
    "use_cache": True,
}

# These reshape the scores after the last processor, or have a loop of their own.
_AFTER_PROCESSORS = ("top_h", "watermarking_config", "custom_generate", "dola_layers")


def check_settings_are_covered(settings: Settings) -> None:
    """Raises `Unsupported` if only `model.generate` can serve them."""
    if settings.beams > 1:
        raise Unsupported("beam search")
    known = (name for name in vars(GenerationConfig()) if not name.startswith(_WITHOUT_EFFECT))
    values = {name: settings.value(name) for name in known} | dict(settings.kwargs)
    if values.get("cache_implementation") in ("dynamic", "hybrid", "hybrid_chunked"):
        del values["cache_implementation"]  # checkpoints of Gemma and others name these
    for name, value in values.items():
        if name not in _COVERED and value is not None and not _is_neutral(name, value, settings):
            raise Unsupported(f"the setting {name}")


def _is_neutral(name: str, value: Any, settings: Settings) -> bool:
    if name in _NEUTRAL:
        return bool(value == _NEUTRAL[name])
    return value is False and hasattr(settings.model.generation_config, name)


def sampling_params(settings: Settings) -> SamplingParams:
    """transformers' own classes check the values, so that both paths refuse the same."""

    def value(name: str, default: float) -> Any:
        return default if (found := settings.value(name)) is None else found

    if (penalty := value("repetition_penalty", 1.0)) != 1:
        transformers.RepetitionPenaltyLogitsProcessor(penalty)
    if not settings.value("do_sample"):
        if (copies := settings.copies) > 1:
            raise ValueError(
                f"Greedy decoding gives one output, so num_return_sequences={copies} needs "
                "do_sample=True or num_beams."
            )
        return SamplingParams(repetition_penalty=penalty, penalties=settings.penalties)
    if (temperature := value("temperature", 1.0)) != 1:
        transformers.TemperatureLogitsWarper(temperature)
    if top_k := value("top_k", 0):
        transformers.TopKLogitsWarper(top_k)
    if (top_p := min(value("top_p", 1.0), 1.0)) < 1:
        transformers.TopPLogitsWarper(top_p)
    transformers.MinPLogitsWarper(min_p := value("min_p", 0.0))
    warpers: list[Any] = []
    if (mass := value("typical_p", 1.0)) < 1:
        warpers.append(transformers.TypicalLogitsWarper(mass))
    if 0 < (cutoff := value("epsilon_cutoff", 0.0)) < 1:
        warpers.append(transformers.EpsilonLogitsWarper(cutoff))
    if 0 < (cutoff := value("eta_cutoff", 0.0)) < 1:
        warpers.append(transformers.EtaLogitsWarper(cutoff, device=settings.model.device))
    if not top_p:  # keeps the best token alone
        top_k, top_p = 1, 1.0
    return SamplingParams(
        temperature, top_k, top_p, min_p, penalty, tuple(warpers), settings.penalties
    )


def seeds_of(call: EncodedCall) -> list[int]:
    """One for each output; or none, where our sampler is not to seed itself.

    Without a seed, a row takes one from torch's generator. A single row draws from that generator
    itself, and so gives what `model.generate` gives after `torch.manual_seed`.
    """
    rows, copies = call.requests, call.copies
    if not _can_sample(call.settings) or (len(rows) * copies == 1 and rows[0].seed is None):
        return []
    drawn = (int(torch.randint(2**62, (), device="cpu")) for _ in rows)
    seeds = [(next(drawn) if row.seed is None else row.seed, row) for row in rows]
    return [mixed_seed(seed, row, copy) for seed, row in seeds for copy in range(copies)]


def mixed_seed(seed: int, row: EncodedRequest, copy: int = 0) -> int:
    """Mixed with the prompt, or all prompts under one seed would make the same choices."""
    data = b"%d %d " % (seed, copy) + struct.pack(f"{len(row.ids)}i", *row.ids)
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


@contextmanager
def seeded(device: torch.device, seed: int, is_needed: bool) -> Iterator[None]:
    """Seeds torch's generators on the CPU and on that kind of device, and restores them."""
    backend: Any = getattr(torch, device.type, None)
    has_own = hasattr(backend, "get_rng_state")
    if is_needed and not has_own and device.type != "cpu":
        raise ValueError(
            f"With these settings transformers samples on {device.type}, where we cannot set a "
            "seed. Leave seed out, or sample with one beam."
        )
    indices = range(backend.device_count() if has_own else 0)
    with torch.random.fork_rng(indices, device_type=device.type if has_own else "cuda"):
        torch.default_generator.manual_seed(seed)
        if has_own:  # MPS is one device, and has only the second
            (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(seed)
        yield


def _can_sample(settings: Settings) -> bool:
    is_covered = all(settings.value(name) is None for name in _AFTER_PROCESSORS)
    return bool(settings.value("do_sample")) and settings.beams == 1 and is_covered


class SeededSampler:
    """The last processor of one call. It leaves each row one token, which no warper can change.

    Each row has a seed, and the length of its prompt without padding.
    """

    def __init__(self, params: SamplingParams, seeds: list[int], prompt_lengths: list[int]):
        self._params, self._seeds, self._prompt_lengths = params, seeds, prompt_lengths
        self._kernel_device = Launcher.for_this_machine().device_type
        self._start: int | None = None
        self._drawn: tuple[int, Draws] | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        picks = sample(scores, self._draws(input_ids, scores))
        others = torch.arange(scores.shape[1], device=scores.device) != picks[:, None]
        # Logits that are not finite stay, for transformers to raise on.
        return scores.masked_fill(others & (picks != UNSURE)[:, None], -torch.inf)

    def ranking(
        self, input_ids: Tensor, scores: Tensor, row: int, bitmask: TokenBitmask, count: int
    ) -> list[int]:
        return likeliest(scores, self._draws(input_ids, scores), row, bitmask, count)

    def _draws(self, input_ids: Tensor, scores: Tensor) -> Draws:
        self._start = input_ids.shape[1] if self._start is None else self._start
        written = input_ids.shape[1] - self._start
        if self._drawn is None or self._drawn[0] != written:
            positions = [length + written - 1 for length in self._prompt_lengths]
            seeds = position_seeds(self._seeds, positions)
            noise = self._noise(seeds, scores)
            which = np.zeros(len(scores), np.intp)
            self._drawn = written, Draws.of([self._params], which, noise, scores.shape[1])
        return self._drawn[1]

    def _noise(self, seeds: NDArray[np.int64], scores: Tensor) -> Tensor:
        """As the runtime's, which does without Triton too on a card that it cannot compile for."""
        if scores.device.type == self._kernel_device:
            try:
                return noise_of(seeds, scores, uses_triton=True)
            except Exception as error:  # Triton's compiler has errors of many kinds.
                if is_out_of_memory(error):
                    raise
                self._kernel_device = None
        return noise_of(seeds, scores, uses_triton=False)
