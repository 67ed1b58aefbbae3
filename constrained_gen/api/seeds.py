"""Each output's seed, and the runtime's sampler inside stock `generate`, so that both agree."""

from __future__ import annotations

from array import array
from hashlib import blake2b

import torch
from torch import Tensor

from constrained_gen.api.request import Request, RequestRow
from constrained_gen.grammar import TokenBitmask
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.runtime.sampler import UNSURE, likeliest, sample, seeded_noise
from constrained_gen.runtime.sequence import SamplingParams

# These reshape the scores after the last processor, or have a loop of their own.
_UNCOVERED = ("top_h", "watermarking_config", "custom_generate", "dola_layers")


def seeds_of(request: Request) -> list[int]:
    """By output, if our sampler is to use any.

    Without a seed, a row takes one from torch's generator. A single row draws from that generator
    itself, and so gives what `model.generate` gives after `torch.manual_seed`.
    """
    rows, copies = request.rows, request.copies
    if not _can_sample(request.settings) or (len(rows) * copies == 1 and rows[0].seed is None):
        return []
    drawn = (int(torch.randint(2**62, (), device="cpu")) for _ in rows)
    seeds = [(next(drawn) if row.seed is None else row.seed, row) for row in rows]
    return [mixed(seed, row, copy) for seed, row in seeds for copy in range(copies)]


def mixed(seed: int, row: RequestRow, copy: int = 0) -> int:
    """Prompts under one seed must not all make the same choices."""
    data = b"%d %d " % (seed, copy) + array("i", row.ids).tobytes()
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def _can_sample(settings: Settings) -> bool:
    is_single_beam = (settings.value("num_beams") or 1) == 1
    is_covered = all(settings.value(name) is None for name in _UNCOVERED)
    return bool(settings.value("do_sample")) and is_single_beam and is_covered


class SeededSampler:
    """The last processor of one call. It leaves each row one token, which no warper can change.

    Each row has a seed, and the length of its prompt without padding.
    """

    def __init__(self, params: SamplingParams, seeds: list[int], prompt_lengths: list[int]):
        self._params, self._seeds, self._prompt_lengths = params, seeds, prompt_lengths
        self._kernel_device = Launcher.for_this_machine().device_type
        self._start: int | None = None
        self._drawn: tuple[int, Tensor] | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        picks = sample(scores, self._noise(input_ids, scores), [self._params] * len(scores))
        others = torch.arange(scores.shape[1], device=scores.device) != picks[:, None]
        # Logits that are not finite stay, for transformers to raise on.
        return scores.masked_fill(others & (picks != UNSURE)[:, None], -torch.inf)

    def ranking(
        self, input_ids: Tensor, scores: Tensor, row: int, bitmask: TokenBitmask, count: int
    ) -> list[int]:
        noise = self._noise(input_ids, scores)
        return likeliest(scores, noise, self._params, row, bitmask, count)

    def _noise(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._start = input_ids.shape[1] if self._start is None else self._start
        written = input_ids.shape[1] - self._start
        if self._drawn is None or self._drawn[0] != written:
            positions = [length + written - 1 for length in self._prompt_lengths]
            by_kernel = scores.device.type == self._kernel_device
            self._drawn = written, seeded_noise(self._seeds, positions, scores, by_kernel)
        return self._drawn[1]
