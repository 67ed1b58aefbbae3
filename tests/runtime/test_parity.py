"""The runtime gives what `model.generate` gives, and leaves to it what it does not cover."""

import copy
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

import constrained_gen as cg
from constrained_gen.runtime.model_runner import ModelRunner
from tests import toys
from tests.cases import PROMPTS, SCHEMA
from tests.runtime.cases import (
    CONSTRAINTS,
    KINDS,
    NESTED,
    both,
    family_model,
    model_of_kind,
    one_by_one,
    text,
)
from tests.structural.cases import tagged


@pytest.fixture(params=[pytest.param("as shipped", marks=pytest.mark.extended), "every draft"])
def drafts(request, monkeypatch):
    """Random weights soon teach the proposer to give up, so it is also tried with free drafts."""
    if request.param == "every draft":
        monkeypatch.setattr(ModelRunner, "cost", lambda *_: 1)


@pytest.mark.usefixtures("drafts")
@pytest.mark.parametrize("spare", [0, 7, 90])
@pytest.mark.parametrize(
    "family", ["byte_level", pytest.param("byte_fallback", marks=pytest.mark.extended)]
)
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_greedy_output_is_that_of_stock_generate(name, family, spare):
    tokenizer = tagged("special", family)
    model, constraint = toys.tiny_model(tokenizer, seed=spare), CONSTRAINTS[name](tokenizer)
    prompts = [*PROMPTS, "a<think>"]
    ours, stock = both(
        model, tokenizer, prompts, constraint, max_new_tokens=constraint.min_tokens + spare
    )
    assert ours == stock and all(one.error is None or one.closed_calls for one in ours)


@pytest.mark.usefixtures("drafts")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.extended
def test_each_kind_of_cache_with_shared_prefixes(tokenizer, kind):
    model = model_of_kind(kind, tokenizer)
    prompts = [text(0, 100) + text(n, 3 + 11 * n) for n in range(1, 6)] + PROMPTS
    ours = cg.generate(model, tokenizer, prompts, NESTED, max_new_tokens=90)
    assert ours == one_by_one(model, tokenizer, prompts, NESTED, max_new_tokens=90)
    assert [one.usage.cached_tokens for one in ours[:5]] == [0] + [96] * 4


@pytest.mark.usefixtures("drafts")
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "use_cache": True, "no_repeat_ngram_size": 0},
        {"generation_config": GenerationConfig(repetition_penalty=1.3, pad_token_id=70)},
        {"stop_strings": ["18", ": ["]},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
)
@pytest.mark.slow
def test_settings_mean_the_same(model, tokenizer, options):
    ours, stock = both(model, tokenizer, PROMPTS, NESTED, max_new_tokens=120, **options)
    assert ours == stock


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01}, {"typical_p": 0.8, "top_k": 0}],
)
@pytest.mark.usefixtures("drafts")
@pytest.mark.slow
def test_one_sampled_row_draws_the_same_numbers(model, tokenizer, options):
    ours, stock = both(model, tokenizer, "a", NESTED, max_new_tokens=120, do_sample=True, **options)
    assert ours == stock


@pytest.mark.usefixtures("drafts")
@pytest.mark.slow
def test_sampling_in_a_batch_keeps_the_distribution(model, tokenizer):
    constraint = cg.regex("(yes|no), (1|2), (a|b)", tokenizer)
    options = {"do_sample": True, "top_k": 4, "temperature": 2.0, "num_return_sequences": 1500}
    ours, stock = (
        Counter(result.text for result in results)
        for results in both(model, tokenizer, "yes, 1, a no, 2, b", constraint, **options)
    )
    chi_square = sum(
        (ours[text] - stock[text]) ** 2 / count for text, count in (ours + stock).items()
    )
    # The 99.9th percentile for the seven degrees of freedom.
    assert len(ours + stock) == 8 and chi_square < 24.3


def test_forced_text_takes_few_passes(tokenizer, passes):
    text = "yes no maybe, the year 2024 and 1999"
    steered = toys.tiny_model(tokenizer)
    ids = tokenizer.encode(text, add_special_tokens=False)
    # A model that likes the tokenizer's own tokens, as trained ones do.
    steered.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    steered.lm_head.bias.data[ids] = torch.tensor([100.0 * len(tokenizer.decode(t)) for t in ids])
    constraint = cg.choice([text], tokenizer)
    cg.generate(steered, tokenizer, "a", constraint)
    passes.clear()
    result = cg.generate(steered, tokenizer, "a", constraint)
    assert result.token_ids[:-1] == ids and len(ids) > 5 and len(passes) == 2


def test_the_model_is_left_as_it_was(tokenizer):
    model = toys.tiny_model(tokenizer)

    def state():
        """Hooks, parameters, buffers and children are held in dicts, which must be copied."""
        return [
            {name: dict(one) if isinstance(one, dict) else one for name, one in vars(part).items()}
            for part in model.modules()
        ]

    cg.generate(model, tokenizer, "a", SCHEMA, fast=False)
    before, config = state(), copy.deepcopy(vars(model.config))
    assert cg.generate(model, tokenizer, "a", SCHEMA).path == "fast"
    assert state() == before and vars(model.config) == config


def test_a_patched_model_and_threads(tokenizer):
    model = toys.tiny_model(tokenizer)
    expected = cg.generate(model, tokenizer, PROMPTS, SCHEMA, fast=False)
    cg.kernels.patch(model)
    with ThreadPoolExecutor(3) as pool:
        found = list(
            pool.map(lambda prompt: cg.generate(model, tokenizer, prompt, SCHEMA), PROMPTS)
        )
    assert found == expected and {result.path for result in found} == {"fast"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fast": False}, "fast=False"),
        ({"num_beams": 2}, "beam search"),
        ({"min_new_tokens": 3}, "the setting min_new_tokens"),
        ({"logits_processor": [lambda ids, scores: scores]}, "the setting logits_processor"),
        ({"generation_config": GenerationConfig(prompt_lookup_num_tokens=2)}, "prompt_lookup"),
        ({"generation_config": GenerationConfig(no_repeat_ngram_size=2)}, "no_repeat_ngram"),
    ],
)
def test_other_arguments_take_stock_generate(model, tokenizer, options, reason):
    result = cg.generate(model, tokenizer, "a", SCHEMA, **options)
    assert result.path == "stock" and reason in result.path_reason and result.error is None


def test_other_models_take_stock_generate(tokenizer):
    def reason(model):
        result = cg.generate(model, tokenizer, "a", SCHEMA, max_new_tokens=30)
        assert result.path == "stock" and result.error is None
        return result.path_reason

    hooked, replaced = toys.tiny_model(tokenizer), toys.tiny_model(tokenizer)
    hooked.lm_head.register_forward_hook(lambda *arguments: None)
    replaced.model.norm.forward = lambda x: x
    assert reason(hooked) == "a hook on Linear"
    assert "forward of LlamaRMSNorm" in reason(replaced)
    assert "training" in reason(toys.tiny_model(tokenizer).train())


def test_a_true_value_means_sampling(model, tokenizer):
    def run(flag):
        return cg.generate(model, tokenizer, PROMPTS, SCHEMA, do_sample=flag, seed=1)

    assert run(1) == run(True) != run(False)


@pytest.mark.parametrize("fast", [True, False])
def test_the_models_own_max_length_is_the_budget(tokenizer, fast):
    model = toys.tiny_model(tokenizer)
    model.generation_config.max_length = 17
    results = cg.generate(
        model, tokenizer, [text(0, 5), text(1, 9)], None, fast=fast, eos_token_id=0
    )
    assert [len(result.token_ids) for result in results] == [12, 8]


@pytest.mark.parametrize("fast", [True, False])
def test_an_output_that_is_complete_at_a_stop_string_has_its_value(model, tokenizer, fast):
    flat = {"type": "object", "properties": {"a": {"enum": [1]}}, "additionalProperties": False}
    options = {"fast": fast, "pad_token_id": 0, "whitespace": "compact"}
    for one in cg.generate(model, tokenizer, PROMPTS, flat, stop_strings=["}"], **options):
        assert (one.finish, one.value) == ("complete", json.loads(one.text))
        assert tokenizer.decode(one.token_ids) == one.text
    for one in cg.generate(model, tokenizer, PROMPTS, SCHEMA, stop_strings="age", **options):
        assert (one.finish, one.value) == ("truncated", None) and "age" in one.text[-9:]
    whole = cg.generate(model, tokenizer, "a", None, max_new_tokens=20)
    stop = tokenizer.decode(next(t for t in whole.token_ids[5:] if tokenizer.decode(t).isascii()))
    free = cg.generate(model, tokenizer, "a", None, stop_strings=stop, fast=fast)
    assert free.error is None and stop in free.value and len(free.token_ids) <= 20


def test_under_autocast(tokenizer):
    model = toys.tiny_model(tokenizer)
    with torch.autocast("cpu"):
        result = cg.generate(model, tokenizer, "a", SCHEMA)
    assert (result.path, result.error) == ("fast", None)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_changes_with_the_length(tokenizer, kind):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    family, options = "llama", {"max_position_embeddings": 100}
    if kind == "longrope":
        rope = {
            "type": kind,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [1.0, 3.0, 5.0, 9.0],
        }
        family, options = "phi3", {"original_max_position_embeddings": 64}
    model = family_model(family, tokenizer, rope_scaling=rope, **options)
    prompts = [text(0, 10), text(0, 70)]
    ours = cg.generate(model, tokenizer, prompts, None, max_new_tokens=25)
    assert ours == one_by_one(model, tokenizer, prompts, None, max_new_tokens=25)
    assert ours[0].path == "fast"
    crossing = cg.generate(model, tokenizer, text(1, 55), None, max_new_tokens=55)
    if kind == "dynamic":
        assert "RoPE" in crossing.path_reason
        return
    # Each token is the one that a forward pass over all before it gives.
    assert (crossing.path, len(crossing.token_ids)) == ("fast", 55)
    ids = tokenizer.encode(text(1, 55))
    for token in crossing.token_ids:
        assert model(torch.tensor([ids])).logits[0, -1].argmax() == token
        ids.append(token)


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 9, "top_p": 0.9}])
@pytest.mark.parametrize("name", ["schema", "regex", "tools"])
def test_a_seed_gives_the_same_alone_in_a_batch_and_from_the_cache(model, tokenizer, name, options):
    """A constraint's first rows run on llguidance, and later ones on a cache of its states."""
    constraint, prompts = CONSTRAINTS[name](tokenizer), [text(0, 40) + one for one in PROMPTS] * 10
    options = {
        "max_new_tokens": constraint.min_tokens + 12,
        "do_sample": True,
        "seed": 3,
        **options,
    }
    alone = one_by_one(model, tokenizer, prompts[:3], constraint, **options)
    with cg.LLM(model, tokenizer) as llm:
        first, again = (llm.generate(prompts, constraint, **options) for _ in range(2))
    assert first == again == alone * 10
    assert again[0].usage.cached_tokens > first[0].usage.cached_tokens
