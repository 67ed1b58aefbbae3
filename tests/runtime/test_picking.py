"""A token picked without a mask is the one that transformers' own warpers give under it."""

import pytest
import torch
import transformers as hf

from constrained_gen.runtime.picking import UNSURE, Sampler
from constrained_gen.runtime.preparing import _cuts

ROWS, WIDTH = 4000, 24
WARPERS = {
    "none": [],
    "temperature": [hf.TemperatureLogitsWarper(0.6)],
    "top_k": [hf.TopKLogitsWarper(3)],
    "top_p": [hf.TopPLogitsWarper(0.7)],
    "min_p": [hf.MinPLogitsWarper(0.3)],
    "epsilon": [hf.EpsilonLogitsWarper(0.2)],
    "eta": [hf.EtaLogitsWarper(0.2)],
    "several": [
        hf.TemperatureLogitsWarper(1.5),
        hf.TopKLogitsWarper(5),
        hf.TopPLogitsWarper(0.8),
        hf.MinPLogitsWarper(0.2),
    ],
}


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("name", WARPERS)
def test_a_sure_pick_wins_under_any_mask_that_has_it(name, ties):
    torch.manual_seed(0)
    sampler = Sampler(WARPERS[name], _cuts(WARPERS[name]), ROWS)
    scores = 2 * torch.randn(ROWS, WIDTH)
    scores = scores.round() if ties else scores
    picks = torch.tensor(sampler.unmasked(scores))
    sure = picks != UNSURE
    allowed = torch.rand(ROWS, WIDTH) < torch.rand(ROWS, 1)
    allowed.scatter_(1, picks.clamp(min=0)[:, None], True)
    masked = torch.tensor(sampler.masked(scores.where(allowed, -torch.inf), torch.arange(ROWS)))
    assert sure.sum() > ROWS / 5 and torch.equal(masked[sure], picks[sure])


def test_typical_sampling_always_takes_a_mask():
    """It can drop the likeliest token."""
    warpers = [hf.TypicalLogitsWarper(0.5)]
    assert Sampler(warpers, _cuts(warpers), 2).unmasked(torch.randn(2, WIDTH)) == [UNSURE] * 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_give_no_distribution_are_named(value):
    sampler, scores = Sampler([], _cuts([]), 1), torch.tensor([[0.0, value, 1.0]])
    assert sampler.unmasked(scores) == [UNSURE]
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        sampler.masked(scores, torch.tensor([0]))
