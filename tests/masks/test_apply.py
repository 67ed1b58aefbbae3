import math

import pytest
import torch

from constrained_gen.masks.apply import apply_mask, host_mask, mask_portably
from constrained_gen.masks.bits import pack
from tests.interpreter import run_interpreted
from tests.masks.cases import DEVICES, INTEGERS, assert_same_bits, awkward, reference

# A warning here would mean that Triton gave way to torch.
pytestmark = pytest.mark.filterwarnings("error:Triton cannot run")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize(
    ("width", "extra_words"), [(1, 0), (31, 1), (64, 0), (100, -1), (4099, 9), (5120, -70)]
)
def test_every_path_matches_the_reference(device, dtype, width, extra_words):
    scores, mask = awkward(width, dtype, extra_words, device)
    given, untouched = scores.to(device, copy=True), mask.clone()
    expected = reference(scores, mask)
    masked = apply_mask(given, mask)
    assert masked.device == given.device
    assert_same_bits(masked, expected)
    assert_same_bits(mask_portably(given, mask.to(device)), expected)
    assert_same_bits(given, scores)
    assert torch.equal(mask, untouched)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "view",
    [
        lambda tensor: tensor.T.contiguous().T,
        lambda tensor: tensor.repeat_interleave(2, dim=1)[:, ::2],
        lambda tensor: torch.cat([tensor[:, :1], tensor], dim=1)[:, 1:],
        lambda tensor: tensor[14:15].expand_as(tensor),
    ],
    ids=["transposed", "strided", "offset", "expanded"],
)
def test_views(device, view):
    scores, mask = awkward(1104, torch.float32, device=device)
    masked = apply_mask(view(scores.to(device)), view(mask))
    assert_same_bits(masked, reference(view(scores), view(mask)))


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_reach_the_legal_scores(device):
    scores = torch.randn(1, 40, device=device, requires_grad=True)
    mask = torch.from_numpy(pack([3, 35], 40))[None]
    apply_mask(scores, mask).logsumexp(dim=1).backward()
    assert scores.grad[0].nonzero().flatten().tolist() == [3, 35]
    with torch.no_grad():
        assert_same_bits(apply_mask(scores, mask), reference(scores.cpu().detach(), mask))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "width", "words"), [(0, 40, 2), (2, 0, 2), (2, 40, 0)])
def test_nothing_to_mask_or_to_mask_with(device, rows, width, words):
    scores = torch.zeros(rows, width, device=device)
    masked = apply_mask(scores, host_mask(rows, words, scores.device).fill_(-1))
    assert_same_bits(masked, torch.full((rows, width), -math.inf))


@pytest.mark.parametrize(
    ("scores", "mask", "message"),
    [
        (torch.zeros(40), torch.zeros(1, 2, dtype=torch.int32), "Scores must"),
        (torch.zeros(1, 40, dtype=torch.int64), torch.zeros(1, 2, dtype=torch.int32), "Scores"),
        (torch.zeros(2, 40), torch.zeros(1, 2, dtype=torch.int32), r"shape \(2, words\)"),
        (torch.zeros(1, 40), torch.zeros(1, 2, dtype=torch.int64), "int32"),
    ],
)
def test_bad_arguments(scores, mask, message):
    with pytest.raises(ValueError, match=message):
        apply_mask(scores, mask)


@pytest.mark.slow
def test_the_kernel_under_tritons_interpreter():
    run = run_interpreted("tests.masks.interpreted")
    assert run.stdout.strip() == "matched", run.stderr
