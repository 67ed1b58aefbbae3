"""The token that each position of a pass gives, without a bitmask and with one.

Most tokens need no bitmask: the best of all tokens, if the grammar takes it, is also the best of
those that the grammar takes. We sample with the Gumbel-max trick, so that holds for sampling too.
The noise depends only on a row's seed and position, so no batch, draft or preemption changes it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.grammar import TokenBitmask
from constrained_gen.kernels.libraries import call_on
from constrained_gen.kernels.placement import to_device
from constrained_gen.masks.apply import apply_mask
from constrained_gen.masks.scores import best_allowed
from constrained_gen.models.threads import exclusive
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import SamplingParams, Sequence

UNSURE = -1  # in place of a token, where none could be chosen
_ODD = 0x9E3779B97F4A7C15  # spreads a row's positions over the seeds
_NO_SEED = -1
_RANKS = 64  # under top-k or top-p, a pick of a lower rank is checked with a bitmask


class Draws(NamedTuple):
    """For each row of scores, its settings and its noise.

    A probability divided by exponential noise is a logit plus Gumbel noise. Our kernel makes that
    noise as it goes, so it is given each row's seed instead.
    """

    params: list[SamplingParams]  # the distinct ones
    which: NDArray[np.intp]  # of those, each row has
    columns: Tensor  # each row's temperature, top-k, top-p, min-p, and what divides its scores
    noise: Tensor  # a row of it for each, or a seed
    uses_triton: bool

    @staticmethod
    def of(
        params: list[SamplingParams], which: Any, noise: Tensor, width: int, triton: bool = False
    ) -> Draws:
        def settings(one: SamplingParams) -> tuple[float, ...]:
            top_k, top_p = one.top_k or width, one.top_p if one.top_p < 1 else 2
            return one.temperature, top_k, top_p, one.min_p, one.temperature or 1

        table = tuple(map(settings, params))
        if len(table) == 1:
            columns = _one_row(table, noise.device).expand(len(which), -1)
        else:
            columns = to_device(np.array(table)[which], noise.device, torch.float32)
        return Draws(params, which, columns, noise, triton)

    def select(self, rows: list[int], index: Tensor) -> Draws:
        """`index` has the same rows, on the device."""
        noise, count = self.noise.index_select(0, index), len(rows)
        if len(self.params) == 1:
            return self._replace(
                which=self.which[:count], columns=self.columns[:count], noise=noise
            )
        used, which = np.unique(self.which[rows], return_inverse=True)
        params = [self.params[number] for number in used]
        return Draws(params, which, self.columns.index_select(0, index), noise, self.uses_triton)

    @property
    def divisors(self) -> Tensor:
        """A float32 column, which promotes the scores too."""
        return self.columns[:, 4:]

    def best_scores(self, scores: Tensor, count: int) -> Tensor:
        """Each row's, the highest first."""
        if self.uses_triton and count <= 2 * _RANKS:  # our kernel finds one at a time
            from constrained_gen.kernels.triton_ops import top_scores

            found: Tensor = call_on(scores.device, top_scores, (scores, count), {})[0]
            return found
        return (scores.topk(count) if count < scores.shape[1] else scores.sort(descending=True))[0]

    def winners(self, scores: Tensor) -> Tensor:
        """Each row's token if no filter applies; `UNSURE` where there is nothing to sample from."""
        if self.uses_triton:
            from constrained_gen.kernels.triton_ops import gumbel_max

            given = scores, self.columns[:, 0], self.noise
            found: Tensor = call_on(scores.device, gumbel_max, given, {})
            return found
        ratios, winners = ((scores / self.divisors).softmax(-1) / self.noise).max(-1)
        return winners.where(ratios > 0, UNSURE)


@lru_cache(maxsize=64)
def _one_row(table: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Most passes have one setting for all rows, and this spares them a copy to the device."""
    return torch.tensor(table, dtype=torch.float32, device=device)


def draws_for(
    rows: list[Row], params: list[SamplingParams], like: Tensor, uses_triton: bool
) -> Draws:
    """For each position of `rows`, which have these distinct `params`."""
    seeds = [row.sequence.seed for row in rows]
    unseeded = [row for row in (rows if None in seeds else ()) if _is_unseeded(row.sequence)]
    if len(unseeded) == len(rows) and len(params) == 1:
        which = np.zeros(len(like), np.intp)
        return Draws.of(params, which, _from_global(rows, like), like.shape[1], uses_triton)
    by_row = np.zeros((3, len(rows)), np.int64)
    by_row[0] = [_NO_SEED if seed is None else seed for seed in seeds]
    by_row[1] = [row.position - row.offset for row in rows]
    if len(params) > 1:
        numbers = {id(one): number for number, one in enumerate(params)}
        by_row[2] = [numbers[id(row.sequence.params)] for row in rows]
    own, shifts, which = by_row.repeat([row.count for row in rows], axis=1)
    mixed = position_seeds(own, shifts + np.arange(len(like)))
    is_greedy = np.array([not one.temperature for one in params])
    mixed[(own == _NO_SEED) | is_greedy[which]] = _NO_SEED
    if uses_triton and not unseeded:
        noise = to_device(mixed, like.device)
    else:
        noise = noise_of(mixed, like, uses_triton)
        for row in unseeded:
            noise[row.offset : row.offset + row.count] = _from_global([row], like)
    return Draws.of(params, which, noise, like.shape[1], uses_triton)


def _is_unseeded(sequence: Sequence) -> bool:
    return sequence.seed is None and sequence.params.temperature > 0


def _from_global(rows: list[Row], like: Tensor) -> Tensor:
    """One draw per token from torch's generator, so that a seed gives `generate`'s tokens."""
    found = []
    for row in rows:
        drawn = {at: one for at, one in (row.sequence.noise or {}).items() if at >= row.position}
        for position in range(row.position, row.position + row.count):
            if position not in drawn:
                drawn[position] = like.new_empty((1, like.shape[1]), dtype=torch.float32)
                with exclusive:
                    drawn[position].exponential_()
            found.append(drawn[position])
        row.sequence.noise = drawn
    return torch.cat(found) if len(found) > 1 else found[0]


def position_seeds(seeds: Any, positions: Any) -> NDArray[np.int64]:
    """The seed of the noise for the token after each position."""
    mixed = np.array(seeds, np.uint64) + np.array(positions, np.uint64) * np.uint64(_ODD)
    return (mixed % np.uint64(2**63)).astype(np.int64)


def noise_of(seeds: NDArray[np.int64], like: Tensor, uses_triton: bool) -> Tensor:
    """A row of exponential noise for each seed; all ones for `_NO_SEED`."""
    if uses_triton:
        from constrained_gen.kernels.triton_ops import exponential

        given = to_device(seeds, like.device), like.shape[1]
        noise: Tensor = call_on(like.device, exponential, given, {})
        return noise
    # torch's generator for the CPU keeps only 32 bits of a seed, and is slower.
    draws = np.ones(like.shape, np.float32)
    for row, seed in zip(draws, seeds.tolist(), strict=True):
        if seed != _NO_SEED:
            np.random.Generator(np.random.SFC64(seed)).standard_exponential(dtype="f", out=row)
    return torch.from_numpy(draws).clamp_(min=1e-10).to(like.device)


def sample(scores: Tensor, draws: Draws) -> Tensor:
    """Each row's token; `UNSURE` where the scores leave nothing to sample from."""
    if any(one.top_k or one.top_p < 1 or one.min_p for one in draws.params):
        scores = scores.masked_fill(scores < _least_kept(scores, draws), -torch.inf)
    if any(one.warpers for one in draws.params):
        scaled = scores / draws.divisors
        for index, number in enumerate(draws.which):
            for warper in draws.params[number].warpers:
                scaled[index] = warper(None, scaled[index : index + 1])
        scores = scores.masked_fill(scaled == -torch.inf, -torch.inf)
    return draws.winners(scores)


def likeliest(
    scores: Tensor, draws: Draws | None, row: int, bitmask: TokenBitmask, count: int
) -> list[int]:
    """As `best_allowed`, but a single id is the one that the row would sample under `bitmask`."""
    if count == 1 and draws is not None:
        masked = apply_mask(scores[row : row + 1], torch.tensor(bitmask[None]))
        own = draws.select([row], to_device([row], scores.device))
        if (pick := int(sample(masked, own))) != UNSURE:
            return [pick]
    return best_allowed(scores, row, bitmask, count)


class Sampler:
    """Picks tokens from one pass."""

    def __init__(self, logits: Tensor, rows: list[Row], uses_triton: bool):
        params = list({id(row.sequence.params): row.sequence.params for row in rows}.values())
        self.scores, self._may_overflow = logits, logits.dtype == torch.float16
        if any(one.repetition_penalty != 1 or one.penalties for one in params):
            self.scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if any(one.repetition_penalty != 1 for one in params):
            _add_repetition_penalty(self.scores, rows)
        if any(one.penalties for one in params):
            _add_penalties(self.scores, rows)
        is_sampled = any(one.temperature for one in params)
        self._draws = draws_for(rows, params, logits, uses_triton) if is_sampled else None

    def unmasked(self) -> Tensor:
        """The token that `masked` would give under any bitmask that allows it; or `UNSURE`."""
        scores, draws = self.scores, self._draws
        if draws is None:
            return self._best(scores)
        winners = draws.winners(scores)
        if not any(one.has_filters for one in draws.params):
            return winners
        # A bitmask only removes tokens, so a winner that passes top-k, top-p and min-p at their
        # strictest here passes them under any bitmask.
        _, top_k, top_p, min_p, _ = draws.columns.unbind(1)
        best = draws.best_scores(scores, min(_RANKS, scores.shape[1]))
        own = scores.gather(1, winners.clamp(min=0)[:, None])
        is_better = best > own
        sure = is_better.sum(-1) < top_k.clamp(max=_RANKS)
        if any(one.top_p < 1 or one.min_p for one in draws.params):
            odds = ((best.float() - own) / draws.divisors).exp()  # against the winner
            ahead = odds.where(is_better, 0).sum(-1)
            sure &= (ahead < top_p * (ahead + 1)) & (min_p * odds[:, 0] < 1)
        if rare := [number for number, one in enumerate(draws.params) if one.warpers]:
            sure &= to_device(~np.isin(draws.which, rare), sure.device, torch.bool)
        return winners.where(sure, UNSURE)

    def masked(self, offsets: list[int] | None, bitmasks: Tensor | None) -> Tensor:
        """The final choice at those rows of the logits, or at all; `UNSURE` only where the logits
        leave nothing to sample from."""
        scores, draws = self.scores, self._draws
        if offsets is not None:
            index = to_device(offsets, scores.device)
            scores, draws = scores.index_select(0, index), draws and draws.select(offsets, index)
        if bitmasks is not None:
            scores = apply_mask(scores, bitmasks)
        return sample(scores, draws) if draws else self._best(scores)

    def _best(self, scores: Tensor) -> Tensor:
        if not (self._may_overflow or scores.is_cpu):
            return scores.argmax(-1)
        values, picks = scores.max(-1)  # on a CPU, several times as fast in half precision
        return picks.where(values < torch.inf, UNSURE) if self._may_overflow else picks

    def ranking(self, row: Row, bitmask: TokenBitmask, count: int) -> list[int]:
        """`likeliest`, for the next token that the row takes."""
        return likeliest(self.scores, self._draws, row.offset + row.taken, bitmask, count)


def _least_kept(scores: Tensor, draws: Draws) -> Tensor:
    """Each row's lowest score that top-k, then top-p, and then min-p leave."""
    width, params = scores.shape[1], draws.params
    _, top_k, top_p, min_p, divisors = draws.columns.split(1, dim=1)
    most = min(max(one.top_k or (width if one.top_p < 1 else 1) for one in params), width)
    best = draws.best_scores(scores, most)
    kept = torch.arange(most, device=scores.device) < top_k
    if any(one.top_p < 1 for one in params):
        probs = (best / divisors).masked_fill(~kept, -torch.inf).softmax(-1)
        kept &= probs.cumsum(-1) - probs <= top_p * (1 - 1e-6)
    least = best.where(kept, torch.inf).amin(-1, keepdim=True)
    if not all(one.top_k or one.top_p < 1 for one in params):
        least = least.masked_fill((top_k >= width) & (top_p > 1), -torch.inf)
    if any(one.min_p for one in params):
        return least.maximum(best[:, :1] + min_p.log() * divisors)
    return least


def _add_repetition_penalty(scores: Tensor, rows: list[Row]) -> None:
    """For the tokens before each position, drafted ones included."""
    width = scores.shape[1]
    cells, penalties = [], []
    for row in rows:
        if (penalty := row.sequence.params.repetition_penalty) != 1:
            seen = row.sequence.distinct or {}
            ids = np.fromiter([*seen, *row.proposal.tokens], np.int64)
            for column in range(row.count):
                before = ids[: len(seen) + column]
                cells.append(before[before < width] + (row.offset + column) * width)
                penalties.append(np.full(len(cells[-1]), penalty, np.float32))
    index = to_device(np.concatenate(cells), scores.device)
    factors = to_device(np.concatenate(penalties), scores.device, torch.float32)
    flat = scores.view(-1)
    found = flat[index]
    flat[index] = torch.where(found < 0, found * factors, found / factors)


def _add_penalties(scores: Tensor, rows: list[Row]) -> None:
    """`logit_bias`, and the penalties for the output so far, the draft included."""
    width = scores.shape[1]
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
                counts.update(row.proposal.tokens[column : column + 1])
    flat = scores.view(-1)
    for changes in filter(None, (biased, penalised)):  # `+=` would count a repeated index once
        cells, values = map(np.concatenate, zip(*changes, strict=True))
        flat[to_device(cells, flat.device)] += to_device(values, flat.device, torch.float32)
