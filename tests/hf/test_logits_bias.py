import math
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import SequenceBiasLogitsProcessor

import constrained_gen as cg
from tests import toys
from tests.masks.cases import DEVICES, allowed

BAN = -math.inf


def added(processor, rows, width=10):
    """For each row of ids, the nonzero biases by token."""
    scores = processor(torch.tensor(rows, dtype=torch.long), torch.zeros(len(rows), width))
    return [{token: bias for token, bias in enumerate(row) if bias} for row in scores.tolist()]


few_ids = st.integers(0, 3)


@given(
    st.dictionaries(
        st.lists(few_ids, min_size=1, max_size=4).map(tuple),
        st.sampled_from([BAN, -2.5, 0.25, 7.0]),
        min_size=1,
    ),
    st.lists(st.lists(few_ids, min_size=4, max_size=4), min_size=1, max_size=4),
)
@pytest.mark.slow
def test_the_same_scores_as_transformers_sequence_bias(biases, rows):
    torch.manual_seed(0)
    input_ids, scores = torch.tensor(rows), torch.randn(len(rows), 6)
    before = scores.clone()
    biased = cg.LogitsBias(biases)(input_ids, scores)
    assert torch.equal(biased, SequenceBiasLogitsProcessor(biases)(input_ids, before))
    assert torch.equal(scores, before)


def test_keys_that_meet_on_a_token_add_up():
    processor = cg.LogitsBias({np.int64(4): 1, (4,): 2.0, (1, 4): 4.0, (0, 1, 4): 8.0, (1, 5): -1})
    assert added(processor, [[0, 1], [2, 1], [1, 0]]) == [{4: 15, 5: -1}, {4: 7, 5: -1}, {4: 3}]
    assert added(processor, [[1]]) == [{4: 7, 5: -1}]
    assert added(processor, [[]]) == [{4: 3}]  # as with inputs_embeds


def test_a_dict_per_prompt_covers_its_beams():
    processor = cg.LogitsBias([{1: 1.0}, None, {1: BAN, (7, 2): 2.0}])
    expected = [{1: 1}, {1: 1}, {}, {}, {1: BAN}, {1: BAN, 2: 2}]
    assert added(processor, [[7], [0], [7], [0], [0], [7]]) == expected
    with pytest.raises(ValueError, match="3 dicts of biases for 4 rows"):
        added(processor, [[0]] * 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "beams", "sampling"],
)
def test_generation_with_a_dict_per_prompt(tokenizer, device, options):
    model = toys.tiny_model(tokenizer).to(device)
    processor = cg.LogitsBias([{10: 100.0, (10, 11): 200.0}, {20: 100.0, 21: 200.0, (6, 21): BAN}])
    prompts = torch.tensor([[5, 6], [5, 6]], device=device)
    output = model.generate(prompts, max_new_tokens=3, logits_processor=[processor], **options)
    repeats = options.get("num_return_sequences", 1)
    assert output[:, 2:].tolist() == [[10, 11, 10]] * repeats + [[20, 21, 21]] * repeats


@pytest.mark.parametrize("key", [10, -1, (3, 10), (9, 9, 2**64 + 1)])
def test_ids_outside_are_dropped_with_one_warning(key):
    processor = cg.LogitsBias({key: 5.0, 2: 1.0})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (10, 10, 8):
            assert added(processor, [[3]], width) == [{2: 1}]
    assert len(caught) == 1
    assert "0 to 9" in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_a_prefix_may_hold_an_id_that_only_prompts_have():
    assert added(cg.LogitsBias({(10, 2): 1.0}), [[10], [9]]) == [{2: 1}, {}]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:Dropped")
def test_width_and_dtype_come_from_the_scores_on_every_call(device):
    processor = cg.LogitsBias({2: 0.5, 8: BAN, (1, 9): 2.0})
    for width, dtype in [(5, torch.float16), (10, torch.bfloat16), (10, torch.float64)]:
        scores = torch.zeros(width, 2, dtype=dtype, device=device).T
        biased = processor(torch.ones(2, 1, dtype=torch.long, device=device), scores)
        assert (biased.dtype, biased.device) == (dtype, scores.device)
        assert biased.tolist() == [[0, 0, 0.5, 0, 0, 0, 0, 0, BAN, 2][:width]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_no_bias_makes_a_nan_or_lifts_a_ban(dtype):
    processor = cg.LogitsBias({0: 10**400, 1: 1e300, 2: BAN, 3: BAN, 4: -1e300, (0, 2): 1e308})
    scores = torch.tensor([[1, BAN, math.inf, math.nan, -1]], dtype=dtype)
    largest = torch.finfo(dtype).max
    assert processor(torch.tensor([[0]]), scores).tolist() == [[largest, BAN, BAN, BAN, -largest]]


def test_bans_give_way_where_they_would_empty_a_row():
    scores = torch.tensor([[1, 2, BAN], [1, 2, 3], [1, 2, BAN]])
    biased = cg.LogitsBias({0: BAN, (7, 1): BAN})(torch.tensor([[7], [7], [8]]), scores)
    assert biased.tolist() == [[1, 2, BAN], [BAN, BAN, 3], [BAN, 2, BAN]]
    with pytest.raises(cg.DeadEnd, match="prompt 1 ban all ids"):
        added(cg.LogitsBias([{}, dict.fromkeys(range(10), BAN)]), [[0], [0]])


def test_gradients_after_a_call_in_inference_mode():
    processor, input_ids = cg.LogitsBias({0: BAN, 1: 2.0}), torch.tensor([[0]])
    with torch.inference_mode():
        processor(input_ids, torch.zeros(1, 3))
    scores = torch.zeros(1, 3, requires_grad=True)
    processor(input_ids, scores)[:, 1:].sum().backward()
    assert scores.grad.tolist() == [[0, 1, 1]]


def test_sequences_that_do_not_match_cost_nothing_per_step():
    def lines_run(count):
        processor = cg.LogitsBias({(1, 2): 1.0} | {(n, 1, 3): 1.0 for n in range(100, 100 + count)})
        added(processor, [[5, 1]])
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace if "constrained_gen" in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            assert added(processor, [[5, 1]]) == [{2: 1}]
        finally:
            sys.settrace(previous)
        return events.count("line")

    assert 0 < lines_run(5000) == lines_run(1)


def test_a_string_biases_its_last_token_after_the_others(tokenizer):
    *prefix, last = tokenizer.encode(" zebra", add_special_tokens=False)
    processor = cg.LogitsBias({" zebra": 3.0, "</s>": BAN}, tokenizer=tokenizer)
    eos, rows = tokenizer.eos_token_id, [prefix, prefix[::-1]]
    assert added(processor, rows, len(tokenizer)) == [{last: 3, eos: BAN}, {eos: BAN}]


@pytest.mark.parametrize(
    ("family", "text", "pieces"),
    [
        ("byte_fallback", " no", ["▁no"]),
        ("byte_fallback", "no", ["no", "▁no"]),
        ("byte_fallback", ",", [","]),
        ("byte_fallback", "\n", ["<0x0A>"]),
        ("byte_fallback", " ", ["▁"]),
        ("byte_fallback", "</s>", ["</s>"]),
        ("unigram", " yes", ["▁yes"]),
        ("unigram", "1", ["1", "▁1"]),
        ("wordpiece", " yes", ["yes"]),
    ],
)
def test_strings_on_tokenizers_that_add_a_space(family, text, pieces):
    tokenizer = toys.FAMILIES[family]()
    processor = cg.LogitsBias({text: 1.0}, tokenizer)
    expected = dict.fromkeys(tokenizer.convert_tokens_to_ids(pieces), 1)
    space = tokenizer.convert_tokens_to_ids("▁") or 0
    assert added(processor, [[1], [space]], len(tokenizer)) == [expected] * 2


def test_a_string_that_the_tokenizer_cannot_spell():
    with pytest.raises(ValueError, match="cannot spell the bias key"):
        cg.LogitsBias({"{": 1.0}, toys.unigram())


@pytest.mark.parametrize(
    ("biases", "error", "message"),
    [
        ({1: math.nan}, ValueError, "NaN"),
        ({1: math.inf}, ValueError, "AllowedTokens"),
        ({1: "2"}, TypeError, "must be a number"),
        ({1: None}, TypeError, "must be a number"),
        ({" Paris": 1.0}, ValueError, "tokenizer="),
        ({"": 1.0}, ValueError, "empty"),
        ({(): 1.0}, ValueError, "empty"),
        ({1.5: 1.0}, TypeError, "bias key"),
        ({None: 1.0}, TypeError, "bias key"),
        ({(True, True): 1.0}, TypeError, "bias key"),
        ({(1, "a"): 1.0}, TypeError, "bias key"),
        ({frozenset({1, 2}): 1.0}, TypeError, "bias key"),
        ([[[1, 2], 1.0]], TypeError, "must be a dict"),
        ([], TypeError, "must be a dict"),
        (None, TypeError, "must be a dict"),
    ],
)
def test_bad_biases(biases, error, message):
    with pytest.raises(error, match=message):
        cg.LogitsBias(biases)


def test_no_biases_and_pickling():
    assert added(cg.LogitsBias({}), [[0]]) == [{}]
    processor = cg.LogitsBias({0: BAN, (1,) * 2000: BAN})
    rows, scores = torch.ones(1, 1999, dtype=torch.long), torch.zeros(1, 3)
    assert allowed(processor(rows, scores)) == [[2]]
    assert allowed(pickle.loads(pickle.dumps(processor))(rows, scores)) == [[2]]
