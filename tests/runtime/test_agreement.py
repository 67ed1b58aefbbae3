"""Our runtime, stock `generate` and a row alone give the same `Result`, whatever the options."""

import copy
import dataclasses
import functools
import random

import pytest
import torch
import transformers
from transformers import GenerationConfig

import constrained_gen as cg
from constrained_gen.grammar import state
from tests import toys
from tests.runtime.cases import CONSTRAINTS, both, family_model, one_by_one, text
from tests.structural.cases import tagged

DYNAMIC = {"rope_type": "dynamic", "factor": 10.0, "rope_theta": 1e4}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]}
MODELS = {
    "llama": ("llama", {"max_position_embeddings": 640}),
    "window": ("mistral", {"max_position_embeddings": 640, "sliding_window": 20}),
    "table": ("gpt2", {"n_positions": 640}),
    "dynamic": ("llama", {"max_position_embeddings": 70, "rope_scaling": DYNAMIC}),
}
# What a checkpoint may set, and what a caller may pass. None unsets the checkpoint's.
SAMPLING = {
    "temperature": [0.6, 1.0, 1.8, None],
    "top_k": [3, 50, 0, None],
    "top_p": [0.7, 1.0, None],
    "min_p": [0.05, None],
    "typical_p": [0.8, None],
}
EITHER = {"repetition_penalty": [1.0, 1.6, None]}
STOCK_ONLY = {"no_repeat_ngram_size": [1, 3], "min_length": [45], "min_new_tokens": [4]}
OURS = {
    "presence_penalty": [0.8],
    "frequency_penalty": [0.4],
    "logit_bias": [{1: 3.0, 70: 4.0}],
    "top_logprobs": [0, 2],
    "stop_strings": [["18", ": ["]],
}


@functools.cache
def model_named(name, device):
    family, options = MODELS[name]
    tokenizer = tagged("special", "byte_level")
    return family_model(family, tokenizer, **copy.deepcopy(options)).to(device)


def some(chance, choices, share):
    return {name: chance.choice(one) for name, one in choices.items() if chance.random() < share}


def assert_same(found, expected):
    """All fields but those that say how it ran. Log-probabilities may differ by rounding."""
    if isinstance(found, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert found == expected and found.preface == expected.preface
    usages = (dataclasses.replace(one.usage, cached_tokens=0) for one in (found, expected))
    assert len({*usages}) == 1
    close = functools.partial(pytest.approx, abs=2e-3)
    assert found.logprobs == (expected.logprobs and close(expected.logprobs))
    for ours, theirs in zip(found.top_logprobs or (), expected.top_logprobs or (), strict=True):
        assert list(ours.values()) == close(list(theirs.values()))
    assert found.fields.keys() == expected.fields.keys()
    for ours, theirs in zip(found.fields.values(), expected.fields.values(), strict=True):
        assert (ours.forced, ours.span) == (theirs.forced, theirs.span)
        assert ours.confidence == close(theirs.confidence)


def check_case(seed, monkeypatch, device="cpu"):
    chance, tokenizer = random.Random(seed), tagged("special", "byte_level")
    name = chance.choice(list(MODELS))
    model = model_named(name, device)
    own = copy.deepcopy(model.generation_config)
    vars(own).update(some(chance, SAMPLING | EITHER, 0.3), do_sample=chance.random() < 0.5)
    monkeypatch.setattr(model, "generation_config", own)

    options = some(chance, SAMPLING | EITHER, 0.3) | some(chance, STOCK_ONLY, 0.08)
    if chance.random() < 0.3:
        config = GenerationConfig()
        vars(config).update({name: one for name, one in options.items() if one is not None})
        options = {"generation_config": config}
    options |= some(chance, OURS, 0.25) | {"seed": seed}
    if chance.random() < 0.5:
        options |= {"do_sample": True, "num_return_sequences": chance.choice([1, 1, 2])}
    prompts = [text(n, chance.choice([3, 9, 30, 75])) for n in range(chance.randint(2, 3))]
    names = [name for name in CONSTRAINTS if name != "outlines"]
    constraints = [
        chance.choice([lambda _: None, *map(CONSTRAINTS.get, names)])(tokenizer) for _ in prompts
    ]
    if chance.random() < 0.88:
        least = max(one.min_tokens if one else 1 for one in constraints)
        options["max_new_tokens"] = least + chance.choice([0, 5, 25])

    run = functools.partial(cg.generate, model, tokenizer, **options)
    found = run(prompts, constraints)
    first = found[0][0] if isinstance(found[0], list) else found[0]
    given = vars(options["generation_config"]) if "generation_config" in options else options
    # The runtime takes GPT-2 only from transformers 5 on.
    may_fall_back = name == "dynamic" or (name == "table" and transformers.__version__[0] == "4")
    if not may_fall_back and not any(map(given.get, STOCK_ONLY)):
        assert (first.path, first.path_reason) == ("fast", None)
    assert_same(run(prompts, constraints, fast=False), found)
    at = chance.randrange(len(prompts))
    assert_same(run(prompts[at], constraints[at], fast=chance.random() < 0.5), found[at])
    if chance.random() < 0.3:
        *_, last = cg.stream(model, tokenizer, prompts, constraints, fast=False, **options)
        assert_same(last, found)


@pytest.mark.parametrize("seed", range(12))
def test_random_options_and_batches(seed, monkeypatch):
    check_case(seed, monkeypatch)


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(12, 60))
def test_more_random_options_and_batches(seed, monkeypatch):
    check_case(seed, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_random_options_and_batches_on_a_gpu(seed, monkeypatch):
    check_case(seed, monkeypatch, "cuda")


@pytest.mark.parametrize(("name", "own"), [("top_k", 1), ("repetition_penalty", 3.0)])
@pytest.mark.parametrize("how", ["keyword", "config"])
def test_a_setting_means_what_it_does_to_transformers(tokenizer, name, own, how):
    model = toys.tiny_model(tokenizer)
    vars(model.generation_config).update({name: own, "do_sample": True})
    given = {"max_new_tokens": 30, name: None}
    if how == "config":
        given = {"generation_config": GenerationConfig(max_new_tokens=30, do_sample=True)}
    ids = torch.tensor([tokenizer.encode("yes no")])
    torch.manual_seed(0)
    expected = model.generate(ids, **given)[0, ids.shape[1] :].tolist()
    torch.manual_seed(0)
    result = cg.generate(model, tokenizer, "yes no", None, **given)
    assert (result.path, result.token_ids) == ("fast", expected)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_long_prompt_leaves_the_rope_of_others_alone(tokenizer, kind):
    family, options = MODELS["dynamic"]
    if kind == "longrope":
        family, options = "phi3", {"original_max_position_embeddings": 64, "rope_scaling": LONG}
    model = family_model(family, tokenizer, **copy.deepcopy(options))
    prompts, options = [text(0, 10), text(1, 90), text(2, 200)], {"max_new_tokens": 20}
    expected = one_by_one(model, tokenizer, prompts, None, **options)
    for fast in (True, False):
        found = cg.generate(model, tokenizer, prompts[::-1], None, fast=fast, **options)
        assert found[::-1] == expected
    rankings = [cg.rank(model, tokenizer, some, ["Q", "Z"]) for some in (prompts, prompts[::-1])]
    for first, second in zip(rankings[0], rankings[1][::-1], strict=True):
        assert dict(first) == pytest.approx(dict(second), abs=1e-5)
    with pytest.raises(ValueError, match=r"Prompt 1.*RoPE"):
        cg.generate(model, tokenizer, prompts, None, logits_processor=[lambda _, x: x], **options)


@pytest.mark.parametrize(("kind", "context"), [("linear", 64), ("dynamic", 640), ("yarn", 640)])
def test_the_context_under_rope_scaling(tokenizer, kind, context):
    rope = DYNAMIC | {"rope_type": kind}
    model = family_model("llama", tokenizer, max_position_embeddings=64, rope_scaling=rope)
    result = cg.generate(model, tokenizer, text(0, 700), None)
    assert f"context of {context}." in result.error


def test_dynamic_rope_keeps_the_fast_path_without_a_budget(tokenizer):
    model = family_model("llama", tokenizer, rope_scaling=dict(DYNAMIC))
    assert cg.generate(model, tokenizer, "a", bool).path == "fast"


def test_a_failing_grammar_fails_its_row_alone(model, tokenizer, monkeypatch):
    fill = state._fill_group

    def with_dead_end(states, bitmasks, ids, is_wanted):
        fill(states, bitmasks, ids, is_wanted)
        for index, one in states.items():
            bitmasks[index] *= tokenizer.decode(one.tokens) != "QQ"

    monkeypatch.setattr(state, "_fill_group", with_dead_end)
    constraints = [cg.regex(one, tokenizer) for one in ("Z{9}", "Q{9}", "X")]
    ours, stock = both(model, tokenizer, ["a"] * 3, constraints)
    assert ours == stock and [one.text for one in ours] == ["Z" * 9, "QQ", "X"]
    assert [bool(one.error) for one in ours] == [False, True, False] and "Row 1" in ours[1].error
