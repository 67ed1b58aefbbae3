import math
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import PrefixConstrainedLogitsProcessor

import constrained_gen as cg
from tests.masks.cases import DEVICES, allowed

WIDTH = 70
IDS = torch.zeros(1, 2, dtype=torch.long)


def head(width=WIDTH):
    model = torch.nn.Module()
    model.lm_head = torch.nn.Linear(1, width)
    return model


def through_processor(fn, **options):
    return cg.AllowedTokens(fn, **options)


def through_clamp(fn, **options):
    return PrefixConstrainedLogitsProcessor(cg.clamp(fn, head(), **options), 1)


both = pytest.mark.parametrize("wrap", [through_processor, through_clamp])


def step(processor, rows=1, width=WIDTH):
    return allowed(processor(IDS.expand(rows, -1), torch.zeros(rows, width)))


def three_and_five(batch_id, input_ids):
    return [3, 5]


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda: [5, 3, 5],
        lambda: (3, 5),
        lambda: {3, 5},
        lambda: range(3, 7, 2),
        lambda: iter([3, 5]),
        lambda: {3: "a", 5: "b"}.keys(),
        lambda: [np.int32(3), torch.tensor(5)],
        lambda: [[3], [5, 3]],
        lambda: np.array([5, 3], dtype=np.uint8)[::-1],
        lambda: np.array([3, 5], dtype=object),
        lambda: np.broadcast_to(np.array([3, 5]), (2, 2)),
        lambda: torch.tensor([[3], [5]], dtype=torch.int16),
        lambda: torch.isin(torch.arange(WIDTH), torch.tensor([3, 5])),
        lambda: [token in (3, 5) for token in range(WIDTH)],
        pytest.param(lambda: torch.tensor([3, 5], device="cuda"), marks=pytest.mark.gpu),
    ],
)
def test_containers(wrap, make):
    assert step(wrap(lambda *_: make())) == [[3, 5]]


@both
@pytest.mark.parametrize("single", [3, np.int64(3), torch.tensor(3)])
def test_a_single_id(wrap, single):
    assert step(wrap(lambda *_: single)) == [[3]]


@both
@pytest.mark.parametrize(
    "returned",
    [None, "yes", b"yes", True, [3, None], [3.5], {3: 1.0}, np.array([3.0]), torch.ones(1).half()],
    ids=repr,
)
def test_what_is_not_ids_is_refused(wrap, returned):
    with pytest.raises(TypeError, match=r"row 0 .* must be integers"):
        step(wrap(lambda *_: returned))


@both
@pytest.mark.parametrize(
    "returned",
    [
        *([3, outside] for outside in (WIDTH, WIDTH + 1, 96, -1, -WIDTH, 2**32 + 5, 2**64 + 5)),
        np.array([3, 2**64 - 1], dtype=np.uint64),
        np.array([3, -128], dtype=np.int8),
    ],
    ids=repr,
)
def test_ids_outside_are_dropped_with_one_warning(wrap, returned):
    processor = wrap(lambda *_: returned)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert step(processor, rows=2) == step(processor, rows=2) == [[3], [3]]
    assert len(caught) == 1
    assert "0 to 69" in str(caught[0].message)


@pytest.mark.filterwarnings("ignore:Dropped")
@given(st.lists(st.integers(-80, 160)), st.integers(1, 130))
def test_exactly_the_ids_in_range_are_left(ids, width):
    expected = sorted({token for token in ids if 0 <= token < width}) or [0]
    processor = cg.AllowedTokens(lambda *_: ids, fallback_token_id=0)
    assert step(processor, width=width) == [expected]


@both
@pytest.mark.parametrize(
    ("returned", "named"),
    [([], "no ids"), (torch.tensor([]), "no ids"), ({-2, 99}, "only -2, 99,")],
)
def test_a_row_with_no_id_left(wrap, returned, named):
    def fn(batch_id, input_ids):
        return returned if batch_id == 1 else [3]

    with pytest.raises(cg.DeadEnd, match=f"row 1: the function returned {named}"):
        step(wrap(fn), rows=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert step(wrap(fn, fallback_token_id=0), rows=2) == [[3], [0]]
    assert len(caught) == (named != "no ids")


@both
@pytest.mark.parametrize(
    ("fallback", "error"), [(WIDTH, ValueError), (-1, ValueError), ([2], TypeError)]
)
def test_a_bad_fallback_is_refused_before_it_is_needed(wrap, fallback, error):
    with pytest.raises(error, match="fallback_token_id"):
        step(wrap(three_and_five, fallback_token_id=fallback))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:Dropped")
def test_width_and_dtype_come_from_the_scores_on_every_call(device):
    processor = cg.AllowedTokens(lambda *_: [3, 40])
    for width, dtype, expected in [
        (33, torch.float32, [3]),
        (41, torch.bfloat16, [3, 40]),
        (40, torch.float16, [3]),
    ]:
        scores = torch.randn(1, width, device=device).to(dtype)
        before = scores.clone()
        masked = processor(IDS, scores)
        assert (masked.dtype, masked.device, allowed(masked)) == (dtype, scores.device, [expected])
        assert torch.equal(masked[0, expected], before[0, expected])
        assert torch.equal(scores, before)


def test_the_function_gets_what_transformers_would_give_it():
    input_ids, scores = torch.arange(12).view(6, 2), torch.randn(6, WIDTH)

    def fn(batch_id, row):
        return [batch_id, 20 + row[-1].item()]

    expected = PrefixConstrainedLogitsProcessor(fn, 3)(input_ids, scores)
    assert torch.equal(cg.AllowedTokens(fn, num_beams=3)(input_ids, scores), expected)
    with pytest.raises(ValueError, match="num_beams=4, but the batch has 6 rows"):
        cg.AllowedTokens(fn, num_beams=4)(input_ids, scores)
    with pytest.raises(cg.DeadEnd, match=r"row 3 \(batch_id 1\)"):
        cg.AllowedTokens(lambda batch_id, _: range(1 - batch_id), 3)(input_ids, scores)


def test_the_function_wins_a_row_that_earlier_processors_emptied():
    scores = torch.ones(2, WIDTH)
    scores[0, [3, 5]] = scores[1, 3] = -math.inf
    masked = cg.AllowedTokens(three_and_five)(IDS.expand(2, -1), scores)
    assert masked[:, [3, 5]].tolist() == [[0, 0], [-math.inf, 1]]
    assert allowed(masked) == [[3, 5], [5]]


def test_clamp_returns_its_own_cpu_tensor_and_follows_a_resized_head():
    ids, model = np.array([3, 50]), head()
    clamped = cg.clamp(lambda *_: ids, model)
    clamped(0, IDS[0]).zero_()
    assert torch.equal(clamped(0, IDS[0]), torch.tensor([3, 50]))
    model.lm_head = head(50).lm_head
    with pytest.warns(UserWarning, match="ids 50:"):
        assert clamped(0, IDS[0]).tolist() == [3]


def test_bad_arguments():
    with pytest.raises(TypeError, match="Expected a function"):
        cg.AllowedTokens([3, 5])
    with pytest.raises(ValueError, match="num_beams must be at least 1"):
        cg.AllowedTokens(three_and_five, num_beams=0)
    with pytest.raises(TypeError, match="no output head"):
        cg.clamp(three_and_five, torch.nn.Module())
    with pytest.raises(ValueError, match="need input_ids of shape"):
        cg.AllowedTokens(three_and_five)(IDS, torch.zeros(2, WIDTH))


@both
def test_pickling(wrap):
    assert step(pickle.loads(pickle.dumps(wrap(three_and_five)))) == [[3, 5]]
