"""A pass that starts before the host has seen the last tokens changes no output."""

from dataclasses import replace

import pytest
import torch

import constrained_gen as cg
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from constrained_gen.runtime.run_ahead import RunAhead
from tests.masks.cases import DEVICES
from tests.runtime.cases import NESTED, family_model, model_of_kind, one_by_one, text


@pytest.fixture
def outcomes(monkeypatch):
    """Gains, for each pass that ran ahead, whether it was used."""
    seen, launch, logits_for = [], RunAhead.launch, RunAhead.logits_for

    def launching(self, *given):
        launch(self, *given)
        seen.extend([False] * self.has_pass)

    def using(self, batch):
        if (logits := logits_for(self, batch)) is not None:
            seen[-1] = True
        return logits

    monkeypatch.setattr(RunAhead, "launch", launching)
    monkeypatch.setattr(RunAhead, "logits_for", using)
    return seen


def always_ahead(model):
    runner = runner_for(inspect_model(model))
    runner.config = replace(runner.config, run_ahead_after=0)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["full", "window", "convolution"])
@pytest.mark.parametrize("schema", [None, NESTED])
def test_the_tokens_are_those_of_generate(tokenizer, device, kind, schema, outcomes):
    model = always_ahead(model_of_kind(kind, tokenizer).to(device))
    options = {"max_new_tokens": 60, "do_sample": True, "seed": 2, "repetition_penalty": 1.2}
    prompts = [text(0, 15), text(1, 40)]
    found = [cg.generate(model, tokenizer, one, schema, **options) for one in prompts]
    found += cg.generate(model, tokenizer, prompts, schema, **options)
    assert found == one_by_one(model, tokenizer, prompts, schema, **options) * 2
    if kind == "convolution":  # its states cannot be written over
        assert not outcomes
    else:
        assert True in outcomes and (schema is None or False in outcomes)


@pytest.mark.parametrize("device", DEVICES)
def test_a_pick_without_an_embedding_does_no_harm(tokenizer, device, outcomes):
    model = family_model("llama", tokenizer)
    width = model.config.vocab_size
    model.lm_head = torch.nn.Linear(model.config.hidden_size, width + 64)
    model.lm_head.bias.data[width:] = 50
    model = always_ahead(model.eval().to(device))
    found = cg.generate(model, tokenizer, "a", NESTED, max_new_tokens=60)
    assert [found] == one_by_one(model, tokenizer, ["a"], NESTED, max_new_tokens=60)
    assert outcomes and not any(outcomes)


def test_it_stops_for_a_row_that_copies(tokenizer, outcomes, passes):
    model = family_model("llama", tokenizer)
    runner = runner_for(inspect_model(model))
    runner.config = replace(runner.config, run_ahead_after=4)
    (token,) = tokenizer.encode("Q")
    cg.generate(model, tokenizer, "Q" * 30, None, max_new_tokens=90, logit_bias={token: 100})
    assert not outcomes and len(passes) < 60


def test_free_text_runs_ahead_sooner_than_a_grammar(tokenizer, outcomes):
    model = family_model("llama", tokenizer)
    runner = runner_for(inspect_model(model))
    runner.config = replace(runner.config, run_ahead_after=20)
    options = {"max_new_tokens": 18, "do_sample": True, "seed": 1, "top_k": 0}
    cg.generate(model, tokenizer, "a", cg.regex("(?s).*", tokenizer), **options)
    assert not outcomes
    cg.generate(model, tokenizer, "a", None, **options)
    assert True in outcomes
