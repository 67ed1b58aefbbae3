"""The token that each position of a pass gives, without a bitmask and with one.

Most tokens need no bitmask: the best of all tokens, if the grammar takes it, is also the best of
those that the grammar takes. We sample with the Gumbel-max trick, so that holds for sampling too.
The noise depends only on a row's seed and position, so no batch, draft or preemption changes it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from constrained_gen.grammar import TokenBitmask
from constrained_gen.kernels.libraries import call_on
from constrained_gen.kernels.placement import to_device
from constrained_gen.masks.apply import apply_mask
from constrained_gen.masks.scores import best_allowed
from constrained_gen.runtime.cuda_graph import exclusive
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import SamplingParams, Sequence

UNSURE = -1  # in place of a token, where none could be chosen
_ODD = 0x9E3779B97F4A7C15  # spreads a row's positions over the seeds


class NoiseSource:
    """Exponential noise. A probability divided by it is a logit plus Gumbel noise."""

    def __init__(self, uses_triton: bool):
        self._uses_triton = uses_triton
        self._drawn: WeakKeyDictionary[Sequence, dict[int, Tensor]] = WeakKeyDictionary()

    def draw(self, rows: list[Row], like: Tensor) -> Tensor:
        """A row of noise for each position of `rows`; all ones where the sequence is greedy."""
        offsets = [(row.sequence, row.position + at) for row in rows for at in range(row.count)]
        seeds = [one.seed if one.params.temperature else None for one, _ in offsets]
        noise = seeded_noise(seeds, [position for _, position in offsets], like, self._uses_triton)
        for index, (sequence, position) in enumerate(offsets):
            if not sequence.params.temperature:
                noise[index] = 1
            elif sequence.seed is None:
                noise[index] = self._from_global(sequence, position, noise[index])
        return noise

    def _from_global(self, sequence: Sequence, position: int, like: Tensor) -> Tensor:
        """One draw per token from torch's generator, so that a seed gives `generate`'s tokens."""
        drawn = self._drawn.setdefault(sequence, {})
        for passed in [at for at in drawn if at < len(sequence.tokens) - 1]:
            del drawn[passed]
        if position not in drawn:
            with exclusive:
                drawn[position] = torch.empty_like(like).exponential_()
        return drawn[position]


def seeded_noise(
    seeds: Iterable[int | None], positions: list[int], like: Tensor, uses_triton: bool
) -> Tensor:
    """Noise for the token after each position. The caller must fill the rows without a seed."""
    mixed = [
        None if seed is None else (seed + _ODD * position) % 2**63
        for seed, position in zip(seeds, positions, strict=True)
    ]
    if uses_triton:
        from constrained_gen.kernels.triton_ops import exponential

        on_device = to_device([seed or 0 for seed in mixed], like.device)
        noise: Tensor = call_on(like.device, exponential, (on_device, like.shape[1]), {})
        return noise
    # torch's generator for the CPU keeps only 32 bits of a seed, and is slower.
    draws = np.ones(like.shape, np.float32)
    for row, seed in zip(draws, mixed, strict=True):
        if seed is not None:
            np.random.Generator(np.random.SFC64(seed)).standard_exponential(dtype="f", out=row)
    return torch.from_numpy(draws).clamp_(min=1e-10).to(like.device)


def sample(scores: Tensor, noise: Tensor, params: list[SamplingParams]) -> Tensor:
    """Each row's token; `UNSURE` where the scores leave nothing to sample from."""
    temperature, top_k, top_p, min_p = _columns(params, scores)
    scores = scores / temperature
    if any(one.top_k or one.top_p < 1 or one.min_p for one in params):
        least = _least_kept(scores, params, top_k, top_p, min_p)
        scores = scores.masked_fill(scores < least, -torch.inf)
    for index, one in enumerate(params):
        for warper in one.warpers:
            scores[index] = warper(None, scores[index : index + 1])
    ratios, winners = (scores.softmax(-1) / noise).max(-1)
    return winners.where(ratios > 0, UNSURE)


def likeliest(
    scores: Tensor,
    noise: Tensor | None,
    params: SamplingParams,
    row: int,
    bitmask: TokenBitmask,
    count: int,
) -> list[int]:
    """As `best_allowed`, but a single id is the one that the row would sample under `bitmask`."""
    if count == 1 and noise is not None and params.temperature:
        masked = apply_mask(scores[row : row + 1], torch.tensor(bitmask[None]))
        if (pick := int(sample(masked, noise[row : row + 1], [params]))) != UNSURE:
            return [pick]
    return best_allowed(scores, row, bitmask, count)


class Sampler:
    """Picks tokens from one pass. `offsets` select rows of its logits, and None selects all."""

    def __init__(self, logits: Tensor, rows: list[Row], noise: NoiseSource):
        distinct = {id(row.sequence.params): row.sequence.params for row in rows}.values()
        penalised = any(params.repetition_penalty != 1 for params in distinct)
        self.scores = _with_repetition_penalty(logits, rows) if penalised else logits
        if any(params.penalties for params in distinct):
            self.scores = _with_penalties(self.scores, rows)
        self._noise = None
        if any(params.temperature for params in distinct):
            self._noise = noise.draw(rows, logits)
            self._params = [row.sequence.params for row in rows for _ in range(row.count)]

    def unmasked(self, offsets: list[int] | None) -> Tensor:
        """The token that `masked` would give under any bitmask that allows it; or `UNSURE`."""
        if self._noise is None:
            return self._select(offsets, self.scores)[0].argmax(-1)
        scores, noise = self._select(offsets, self.scores, self._noise)
        params = self._params_at(offsets)
        temperature, top_k, top_p, min_p = _columns(params, scores)
        probs = (scores / temperature).softmax(-1)
        winners = (probs / noise).argmax(-1, keepdim=True)
        own = probs.gather(1, winners)
        sure = own > 0
        # A bitmask only removes tokens, so a winner that passes top-k, top-p and min-p at their
        # strictest here passes them under any bitmask.
        if any(one.top_k or one.top_p < 1 or one.warpers for one in params):
            better = probs > own
            sure &= better.sum(-1, keepdim=True) < top_k
            if any(one.top_p < 1 for one in params):
                ahead = (probs * better).sum(-1, keepdim=True)
                sure &= ahead < top_p * (ahead + own)
        if any(one.min_p for one in params):
            sure &= own >= min_p * probs.amax(-1, keepdim=True)
        if rare := [index for index, one in enumerate(params) if one.warpers]:
            sure.index_fill_(0, to_device(rare, sure.device), False)
        return winners.where(sure, UNSURE)[:, 0]

    def masked(self, offsets: list[int] | None, bitmasks: Tensor | None) -> Tensor:
        """The final choice; `UNSURE` only where the logits leave nothing to sample from."""
        if self._noise is None:
            (scores,) = self._select(offsets, self.scores)
            return (scores if bitmasks is None else apply_mask(scores, bitmasks)).argmax(-1)
        scores, noise = self._select(offsets, self.scores, self._noise)
        scores = scores if bitmasks is None else apply_mask(scores, bitmasks)
        return sample(scores, noise, self._params_at(offsets))

    def ranking(self, row: Row, bitmask: TokenBitmask, count: int) -> list[int]:
        """`likeliest`, for the next token that the row takes."""
        offset = row.offset + row.taken
        return likeliest(self.scores, self._noise, row.sequence.params, offset, bitmask, count)

    def _select(self, offsets: list[int] | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        if offsets is None:
            return tensors
        index = to_device(offsets, self.scores.device)
        return tuple(tensor.index_select(0, index) for tensor in tensors)

    def _params_at(self, offsets: list[int] | None) -> list[SamplingParams]:
        return self._params if offsets is None else [self._params[offset] for offset in offsets]


def _columns(params: list[SamplingParams], scores: Tensor) -> tuple[Tensor, ...]:
    """Temperature, top-k, top-p and min-p as float32 columns, which promote the scores too."""
    width = scores.shape[1]
    rows = [
        (one.temperature or 1, one.top_k or width, one.top_p if one.top_p < 1 else 2, one.min_p)
        for one in params
    ]
    return to_device(rows, scores.device, torch.float32).split(1, dim=1)  # type: ignore[no-any-return]


def _least_kept(
    scores: Tensor, params: list[SamplingParams], top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Each row's lowest score that top-k, then top-p, and then min-p leave."""
    width = scores.shape[1]
    most = min(max(one.top_k or (width if one.top_p < 1 else 1) for one in params), width)
    best = scores.topk(most).values if most < width else scores.sort(descending=True).values
    kept = torch.arange(most, device=scores.device) < top_k
    if any(one.top_p < 1 for one in params):
        probs = best.masked_fill(~kept, -torch.inf).softmax(-1)
        kept &= probs.cumsum(-1) - probs <= top_p * (1 - 1e-6)
    least = best.masked_fill(~kept, torch.inf).amin(-1, keepdim=True)
    least = least.masked_fill((top_k >= width) & (top_p > 1), -torch.inf)
    return least.maximum(best[:, :1] + min_p.log())


def _with_repetition_penalty(logits: Tensor, rows: list[Row]) -> Tensor:
    """With the repetition penalty for the tokens before each position, drafted ones included."""
    scores, width = logits.float(), logits.shape[1]
    cells, penalties = [], []
    for row in rows:
        if (penalty := row.sequence.params.repetition_penalty) != 1:
            seen = row.sequence.distinct
            ids = np.fromiter([*seen, *row.draft], np.int64)
            for column in range(row.count):
                before = ids[: len(seen) + column]
                cells.append(before[before < width] + (row.offset + column) * width)
                penalties.append(np.full(len(cells[-1]), penalty, np.float32))
    index = to_device(np.concatenate(cells), scores.device)
    factors = to_device(np.concatenate(penalties), scores.device, torch.float32)
    flat = scores.reshape(-1)
    found = flat[index]
    flat[index] = torch.where(found < 0, found * factors, found / factors)
    return flat.view(scores.shape)


def _with_penalties(logits: Tensor, rows: list[Row]) -> Tensor:
    """With `logit_bias`, and the penalties for the output so far, the draft included."""
    scores, width = logits.float(), logits.shape[1]
    biased: list[tuple[Any, Any]] = []
    penalised: list[tuple[Any, Any]] = []
    for row in rows:
        if (penalties := row.sequence.params.penalties) is None:
            continue
        counts = None if row.sequence.counts is None else row.sequence.counts.copy()
        for column in range(row.count):
            start = (row.offset + column) * width
            biased.append((penalties.ids + start, penalties.biases))
            if counts is not None:
                ids, times = np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.float32)
                penalised.append((ids + start, -penalties.for_counts(times)))
                counts.update(row.draft[column : column + 1])
    flat = scores.reshape(-1)
    for changes in filter(None, (biased, penalised)):  # `+=` would count a repeated index once
        cells, values = map(np.concatenate, zip(*changes, strict=True))
        flat[to_device(cells, flat.device)] += to_device(values, flat.device, torch.float32)
    return flat.view(scores.shape)
