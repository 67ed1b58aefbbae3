"""Our own loop gives what `model.generate` gives, and leaves to it what it does not cover."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import constrained_gen as cg
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.models.support import FAMILIES
from constrained_gen.runtime import loop, passes
from tests import toys
from tests.cases import PATTERN, PROMPTS, SCHEMA
from tests.grammar.structural.cases import TOOLS, tagged

NESTED = {
    "type": "object",
    "properties": {
        "items": {"type": "array", "items": SCHEMA, "minItems": 2},
        "set": {
            "type": "array",
            "items": {"type": "integer", "multipleOf": 3},
            "uniqueItems": True,
        },
    },
    "required": ["items"],
}
CONSTRAINTS = {
    "schema": lambda tokenizer: cg.json_schema(SCHEMA, tokenizer),
    "nested": lambda tokenizer: cg.json_schema(NESTED, tokenizer, whitespace="single_line"),
    "open": lambda tokenizer: cg.json_schema({"type": "object"}, tokenizer, key_order="any"),
    "regex": lambda tokenizer: cg.regex(PATTERN, tokenizer),
    "lark": lambda tokenizer: cg.lark('start: "yes (" start ")" | /[a-c]+/', tokenizer),
    "outlines": lambda tokenizer: cg.json_schema(SCHEMA, tokenizer, engine="outlines"),
    "tools": lambda tokenizer: cg.tool_call(
        TOOLS, tokenizer, tool_choice="required", parallel=True, thinking=cg.Thinking(max_tokens=4)
    ),
}


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """Drafts cost nothing, so that they are used. Gives the tokens per row of each pass."""
    seen, call = [], ModelAdapter.__call__
    monkeypatch.setitem(passes._FREE_TOKENS, "cpu", 1000)
    monkeypatch.setattr(passes, "_ONE_TOKEN", 1)
    monkeypatch.setattr(loop, "_LEAST_LOAD", 2000)
    monkeypatch.setattr(ModelAdapter, "__call__", lambda *a: seen.append(a[2].shape[2]) or call(*a))
    return seen


def both(model, tokenizer, prompts, constraint, **options):
    found = []
    for fast in (True, False):
        torch.manual_seed(0)
        found.append(cg.generate(model, tokenizer, prompts, constraint, fast=fast, **options))
    first = found[0]
    while isinstance(first, list):
        first = first[0]
    assert (first.path, first.path_reason) == ("fast", None)
    return found


def family_model(family, tokenizer, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    options = {"sliding_window": None, "vocab_size": len(tokenizer) + 9, **options}
    config = AutoConfig.for_model(family, **sizes | heads | ids | options)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("spare", [0, 7, 90])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_greedy_output_is_that_of_stock_generate(name, family, spare):
    tokenizer = tagged("special", family)
    model, constraint = toys.tiny_model(tokenizer, seed=spare), CONSTRAINTS[name](tokenizer)
    prompts = [*PROMPTS, "a<think>"]
    ours, stock = both(
        model, tokenizer, prompts, constraint, max_new_tokens=constraint.min_tokens + spare
    )
    assert ours == stock and all(result.error is None for result in ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tokenizer, family, widths):
    model = family_model(family, tokenizer)
    ours, stock = both(model, tokenizer, PROMPTS, [NESTED, None, SCHEMA], max_new_tokens=110)
    assert ours == stock and max(widths) > 2


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "use_cache": True, "no_repeat_ngram_size": 0},
        {"generation_config": GenerationConfig(repetition_penalty=1.3, pad_token_id=70)},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
)
def test_settings_mean_the_same(model, tokenizer, options):
    ours, stock = both(model, tokenizer, PROMPTS, NESTED, max_new_tokens=120, **options)
    assert ours == stock


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01}])
def test_one_sampled_row_draws_the_same_numbers(model, tokenizer, options):
    ours, stock = both(model, tokenizer, "a", NESTED, max_new_tokens=120, do_sample=True, **options)
    assert ours == stock


def test_sampling_in_a_batch_keeps_the_distribution(model, tokenizer, widths):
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
    assert len(ours + stock) == 8 and chi_square < 24.3 and max(widths) > 1


def test_forced_text_takes_few_passes(model, tokenizer, widths):
    text = "yes no maybe, the year 2024 and 1999"
    steered = toys.tiny_model(tokenizer)
    ids = tokenizer.encode(text, add_special_tokens=False)
    # A model that likes the tokenizer's own tokens, as trained ones do.
    steered.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    steered.lm_head.bias.data[ids] = torch.tensor([100.0 * len(tokenizer.decode(t)) for t in ids])
    result = cg.generate(steered, tokenizer, "a", cg.choice([text], tokenizer))
    assert result.token_ids[:-1] == ids and len(ids) > 5 and len(widths) == 1


def test_the_model_is_left_as_it_was(tokenizer):
    model = toys.tiny_model(tokenizer)

    def state():
        return [{**vars(module), "_modules": dict(module._modules)} for module in model.modules()]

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
        ({"generation_config": GenerationConfig(no_repeat_ngram_size=2)}, "NoRepeatNGram"),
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
    assert "sliding" in reason(family_model("mistral", tokenizer, sliding_window=4))
    full = {"layer_types": ["full_attention"] * 2, "sliding_window": 4}
    assert "sliding" in reason(family_model("mistral", tokenizer, **full))
    assert "Gemma2" in reason(family_model("gemma2", tokenizer, sliding_window=4))
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert "RoPE" in reason(family_model("llama", tokenizer, rope_scaling=dynamic))
    with torch.autocast("cpu"):
        assert reason(toys.tiny_model(tokenizer)) == "autocast"
