"""`logit_bias` and the presence and frequency penalties follow OpenAI's formula on both paths."""

import asyncio
import math
from collections import Counter

import pytest
import torch

import constrained_gen as cg
from constrained_gen.runtime.model_runner import ModelRunner
from tests import toys
from tests.cases import PROMPTS
from tests.masks.cases import DEVICES
from tests.runtime.cases import NESTED, both

pytestmark = pytest.mark.filterwarnings("error:This model")
SETTINGS = [
    {"logit_bias": {70: 3.0, 71: -2, 5: 0.5}, "presence_penalty": 0.3, "frequency_penalty": 0.4},
    {"logit_bias": {142: -9.0}},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.25},
]


@pytest.fixture(scope="module", params=DEVICES)
def model(tokenizer, request):
    return toys.tiny_model(tokenizer).to(request.param)


def formula(start, logit_bias=None, presence_penalty=0, frequency_penalty=0):
    def process(input_ids, scores):
        scores = scores.clone()
        for token, bias in (logit_bias or {}).items():
            scores[:, token] += bias
        for row, ids in enumerate(input_ids[:, start:].tolist()):
            for token, count in Counter(ids).items():
                scores[row, token] -= presence_penalty + count * frequency_penalty
        return scores

    return process


@pytest.mark.parametrize("options", SETTINGS)
def test_the_formula(model, tokenizer, options):
    with cg.LLM(model, tokenizer) as llm:
        plain = llm.generate("QQWW", max_new_tokens=30)
        judge = [formula(plain.usage.prompt_tokens, **options)]
        expected = llm.generate("QQWW", max_new_tokens=30, logits_processor=judge)
        ours, stock = (
            llm.generate("QQWW", max_new_tokens=30, fast=fast, **options) for fast in (True, False)
        )
    assert (ours.path, stock.path) == ("fast", "stock")
    assert ours.token_ids == stock.token_ids == expected.token_ids != plain.token_ids


def test_each_beam_has_its_own_penalties(model, tokenizer):
    def beams(**options):
        with cg.LLM(model, tokenizer) as llm:
            return llm.generate("QQWW", max_new_tokens=30, num_beams=3, **options)

    unbiased = beams()
    expected = beams(logits_processor=[formula(unbiased.usage.prompt_tokens, **SETTINGS[0])])
    assert beams(**SETTINGS[0]).token_ids == expected.token_ids != unbiased.token_ids


@pytest.mark.parametrize("more", [{"repetition_penalty": 1.3}, {"do_sample": True}])
@pytest.mark.slow
def test_with_drafts_and_a_constraint(model, tokenizer, monkeypatch, more):
    monkeypatch.setattr(ModelRunner, "cost", lambda *args, **kwargs: 1)
    prompts = "a" if "do_sample" in more else PROMPTS
    ours, stock = both(model, tokenizer, prompts, NESTED, max_new_tokens=90, **SETTINGS[0], **more)
    assert ours == stock


def test_the_constraint_wins_and_logprobs_stay_the_models(model, tokenizer):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    constraint, options = cg.regex("a", tokenizer), {"logprobs": True, "max_new_tokens": 4}
    plain = cg.generate(model, tokenizer, "Q", constraint, **options)
    # On a GPU the two paths have other kernels.
    tolerance = {"atol": 1e-4, "rtol": 0} if model.device.type == "cuda" else {}
    for result in both(model, tokenizer, "Q", constraint, logit_bias={a: -100, b: 100}, **options):
        assert result.text == "a"
        torch.testing.assert_close(result.logprobs, plain.logprobs, **tolerance)


def test_rows_of_one_pass_keep_their_own(model, tokenizer):
    settings = [{}, *SETTINGS]

    async def together():
        return await asyncio.gather(*(llm.agenerate("Q", max_new_tokens=40, **s) for s in settings))

    with cg.LLM(model, tokenizer) as llm:
        alone = [llm.generate("Q", max_new_tokens=40, **one) for one in settings]
        assert asyncio.run(together()) == alone


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {"a": 1}},
        {"logit_bias": [1]},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {5: -math.inf}},
        {"presence_penalty": "1"},
        {"frequency_penalty": math.nan},
    ],
    ids=str,
)
def test_a_bad_value_is_named(tokenizer, options):
    model = toys.tiny_model(tokenizer)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cg.generate(model, tokenizer, "Q", {"type": "boolean"}, **options)
