"""A processor hears of new tokens from a stopping criterion, ahead of the forward pass."""

import itertools
import re

import pytest
import torch
from transformers import StoppingCriteriaList

import constrained_gen as cg
from constrained_gen.hf.session import AsyncTokenCopy
from tests import cases, toys
from tests.hf.test_modes import arguments

MODES = ["greedy", "sampling", "static_cache", "beams", "prompt_lookup"]


@pytest.fixture
def heard(monkeypatch):
    """What the early copy gave at each step."""
    seen, news = [], AsyncTokenCopy.new_tokens
    monkeypatch.setattr(
        AsyncTokenCopy, "new_tokens", lambda *given: seen.append(news(*given)) or seen[-1]
    )
    return seen


def with_and_without(monkeypatch, model, tokenizer, mode, wrap=lambda processor: processor):
    prompts, options = arguments(mode, tokenizer)
    constraint, found = cases.build(cases.SCHEMA, tokenizer), []
    for _ in range(2):
        hooks = {"logits_processor": [wrap(constraint.logits_processor(40))], "max_new_tokens": 40}
        found.append(cases.new_rows(model, tokenizer, prompts, **options, **hooks))
        monkeypatch.setattr(AsyncTokenCopy, "attach", lambda prompt: None)
    return found


@pytest.mark.parametrize("mode", MODES)
def test_a_bare_processor_gets_tokens_early_in_a_plain_loop(
    model, tokenizer, monkeypatch, heard, mode
):
    early, plain = with_and_without(monkeypatch, model, tokenizer, mode)
    assert early == plain
    expected = (
        [] if mode in ("beams", "prompt_lookup") else list(map(list, zip(*plain, strict=True)))
    )
    assert heard == expected[:-1]


def test_a_wrapper_may_show_other_tokens_in_between(model, tokenizer, monkeypatch, heard):
    def looking_back(processor):
        steps = itertools.count(1)

        def wrapper(input_ids, scores):
            masked = processor(input_ids, scores)
            if next(steps) % 4 == 0:
                processor(input_ids[:, :-2], scores)
                assert torch.equal(processor(input_ids, scores), masked)
                processor(input_ids[:, :-1], scores)
            return masked

        return wrapper

    early, plain = with_and_without(monkeypatch, model, tokenizer, "greedy", looking_back)
    assert early == plain and None in heard and any(heard[10:])


def test_the_callers_criteria_stay_as_they_were(model, tokenizer):
    hooks = cases.build(cases.SCHEMA, tokenizer).generate_kwargs(40)
    criteria = StoppingCriteriaList()
    cases.new_rows(model, tokenizer, cases.PROMPTS, **hooks, stopping_criteria=criteria)
    assert criteria == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_finished_output_handed_back_is_a_new_prompt(model, tokenizer, mode):
    hooks = cg.regex(r"\d{4}", tokenizer, model=model).generate_kwargs(8)
    with mode():
        first = model.generate(torch.tensor([[0, 50]]), **hooks)
        second = model.generate(first, **hooks)
    assert re.fullmatch(r"\d{4}", tokenizer.decode(second[0, first.shape[1] : -1]))


@pytest.mark.parametrize("letter", "ab")
def test_a_token_that_another_processor_rewrites_is_followed(model, tokenizer, letter):
    def rewrite(input_ids, scores):
        if input_ids.shape[1] == 3:
            input_ids[:, -1] = tokenizer.convert_tokens_to_ids(letter)
        return scores

    pattern = r"a\d{3}|b[x-z]{3}"
    hooks = cg.regex(pattern, tokenizer, model=model).generate_kwargs(8)
    hooks["logits_processor"].insert(0, rewrite)
    text = tokenizer.decode(model.generate(torch.tensor([[0, 50]]), **hooks)[0, 2:-1])
    assert text[0] == letter and re.fullmatch(pattern, text)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams"])
def test_on_a_gpu(tokenizer, monkeypatch, heard, mode):
    early, plain = with_and_without(monkeypatch, toys.tiny_model(tokenizer).cuda(), tokenizer, mode)
    assert early == plain and bool(heard) == all(heard or [0]) == (mode != "beams")
