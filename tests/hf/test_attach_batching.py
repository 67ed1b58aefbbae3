"""`with constraint.attach(model)` and transformers' continuous batching."""

import copy
import re

import pytest
import torch
import transformers
from transformers import GenerationConfig

import constrained_gen as cg
from constrained_gen.hf import continuous_batching
from tests import toys
from tests.hf.test_attach import ENDLESS, SCHEMA, check
from tests.hf.test_continuous_batching import BUDGET, PROMPTS, batching, one_by_one, valid_rows

HAS_IT = hasattr(transformers, "ContinuousBatchingConfig")
needs_it = pytest.mark.skipif(not HAS_IT, reason="needs transformers 5")
pytestmark = pytest.mark.slow


@pytest.fixture
def model(tokenizer):
    return toys.tiny_model(tokenizer)


def tokens(model, **keywords):
    outputs = model.generate_batch(PROMPTS[:1], max_new_tokens=5, **keywords, **batching())
    return next(iter(outputs.values())).generated_tokens


def just(letter, tokenizer):
    return [tokenizer.convert_tokens_to_ids(letter), tokenizer.eos_token_id]


@pytest.mark.skipif(HAS_IT, reason="for transformers 4")
def test_it_is_refused_where_it_cannot_be_constrained(model, tokenizer):
    with cg.regex("a", tokenizer).attach(model):
        with pytest.raises(cg.ConstraintError, match=r"5\.17"):
            model.generate_batch(PROMPTS, max_new_tokens=5)
        with pytest.raises(cg.ConstraintError, match=r"5\.17"):
            model.init_continuous_batching()


@needs_it
@pytest.mark.parametrize("blocks", [64, 10])
def test_generate_batch_gives_the_output_of_generate(model, tokenizer, blocks):
    constraint, config = cg.json_schema(SCHEMA, tokenizer), GenerationConfig(max_new_tokens=BUDGET)
    with constraint.attach(model):
        options = batching(num_blocks=blocks, safety_margin=0.0)
        outputs = model.generate_batch(PROMPTS, config, **options)
    assert valid_rows(outputs, tokenizer) == one_by_one(model, constraint)


@needs_it
@pytest.mark.parametrize(("config", "budget"), [({"max_length": 13}, 9), ({}, 12)])
def test_without_max_new_tokens_it_ends_at_max_length_or_the_context(
    model, tokenizer, config, budget
):
    model.config.max_position_embeddings = len(PROMPTS[0]) + 12
    with cg.regex(ENDLESS, tokenizer).attach(model):
        outputs = model.generate_batch(PROMPTS[:1], GenerationConfig(**config), **batching())
    *ids, last = outputs["req_0"].generated_tokens
    assert re.fullmatch(ENDLESS, tokenizer.decode(ids))
    assert (len(ids) + 1, last) == (budget, tokenizer.eos_token_id)


@needs_it
def test_the_paged_cache_with_rows_that_end_at_different_steps(model, tokenizer):
    prompts = torch.tensor([[0, row, row + 1] for row in range(30, 38)])
    options = {"cache_implementation": "paged", "max_new_tokens": BUDGET, **batching()}
    with cg.json_schema(SCHEMA, tokenizer).attach(model):
        check(model.generate(prompts, **options)[0], tokenizer, BUDGET, start=3)
    with cg.regex("[a-m]|[n-z]{9}", tokenizer).attach(model):
        rows = model.generate(prompts, **options)[0, :, 3:].tolist()
    assert len({row.index(tokenizer.eos_token_id) for row in rows}) > 1


@needs_it
def test_each_request_of_a_manager_has_its_own_budget_and_eos(model, tokenizer):
    other, eos = tokenizer.convert_tokens_to_ids("~"), tokenizer.eos_token_id
    with cg.regex(ENDLESS, tokenizer).attach(model):
        manager = model.init_continuous_batching(**batching())
        for budget, end in ((5, eos), (9, other)):  # with the same id, and after a restart
            manager.start()
            try:
                with pytest.raises(cg.BudgetTooSmall):
                    manager.add_request(PROMPTS[0], max_new_tokens=1)
                manager.add_request(PROMPTS[0], "same", budget, eos_token_id=end)
                *ids, last = manager.get_result(timeout=60).generated_tokens
            finally:
                manager.stop()
            assert re.fullmatch(ENDLESS, tokenizer.decode(ids))
            assert (len(ids) + 1, last) == (budget, end)


@needs_it
def test_errors_that_transformers_only_logs_are_raised(model, tokenizer, monkeypatch):
    def fail(*arguments):
        raise cg.DeadEnd("no token")

    with cg.regex("a", tokenizer).attach(model):
        with pytest.raises(cg.BudgetTooSmall):
            model.generate_batch(PROMPTS, max_new_tokens=1, **batching())
        assert tokens(model) == just("a", tokenizer)
        monkeypatch.setattr(continuous_batching, "fill_bitmasks", fail)
        with pytest.raises(cg.DeadEnd, match="no token"):
            tokens(model)


@needs_it
def test_persistent_managers_stay_on_their_side_of_the_block(model, tokenizer):
    before = tokens(model, persistent_manager=True)
    state = dict(vars(model))
    with cg.regex("a", tokenizer).attach(model):
        assert tokens(model, persistent_manager=True) == just("a", tokenizer)
        kept = model.init_continuous_batching()
        with cg.regex("b", tokenizer).attach(model):
            assert tokens(model, persistent_manager=True) == just("b", tokenizer)
        assert tokens(model, persistent_manager=True) == just("a", tokenizer)
        assert model.init_continuous_batching() is kept
    assert vars(model) == state
    assert tokens(model) == before


@needs_it
def test_a_copy_is_free_and_a_calls_own_constraint_wins(model, tokenizer):
    before = tokens(model)
    with cg.regex("a", tokenizer).attach(model):
        assert tokens(copy.deepcopy(model)) == before
        with pytest.warns(UserWarning, match="Only the call's own"):
            outputs = cg.regex("b", tokenizer).generate_batch(model, PROMPTS[:1], 5, **batching())
    assert outputs["req_0"].generated_tokens == just("b", tokenizer)
