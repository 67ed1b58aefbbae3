"""PEFT's prompt learning, and its other adapters that act on the inputs."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import constrained_gen as cg
from tests.api.test_rank import OPTIONS, PROMPT, assert_ranks, encode, naive

peft = pytest.importorskip("peft")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.3}
FAMILIES = {
    "llama": LLAMA,
    "gpt2": SMALL | {"n_positions": 64, "initializer_range": 0.3},
    "t5": SMALL | {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}
VIRTUAL = {"num_virtual_tokens": 6}
KINDS = {
    "prefix": lambda task: peft.PrefixTuningConfig(task_type=task, **VIRTUAL),
    "prompt": lambda task: peft.PromptTuningConfig(task_type=task, **VIRTUAL),
    "p_tuning": lambda task: peft.PromptEncoderConfig(task_type=task, **VIRTUAL),
    "cartridge": lambda task: peft.CartridgeConfig(task_type=task, **VIRTUAL),
    "cpt": lambda task: peft.CPTConfig(task_type=task, cpt_token_ids=[5, 6, 7]),
    "alora": lambda task: peft.LoraConfig(
        task_type=task, alora_invocation_tokens=[0], init_lora_weights=False, lora_alpha=64
    ),
    "multitask": lambda task: peft.MultitaskPromptTuningConfig(
        task_type=task, num_tasks=2, **VIRTUAL
    ),
}
CASES = [(family, kind) for family in FAMILIES for kind in ("prefix", "prompt", "p_tuning")]
CASES += [("llama", kind) for kind in ("cartridge", "cpt", "alora")]


def adapted(tokenizer, family, kind):
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 1}
    config = AutoConfig.for_model(family, **FAMILIES[family], **ids)
    auto = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    task = "SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM"
    return peft.get_peft_model(auto.from_config(config), KINDS[kind](task)).eval()


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_rank_equals_a_whole_pass_per_option(tokenizer, family, kind):
    model, prompt = adapted(tokenizer, family, kind), f"<s>{PROMPT}"
    ids, start = encode(tokenizer, prompt), [0] if family == "t5" else None
    scores = {one: naive(model, ids, encode(tokenizer, one), [1], start) for one in OPTIONS}
    assert_ranks(cg.rank(model, tokenizer, prompt, OPTIONS), scores)


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_each_row_is_what_peft_generates_for_it_alone(tokenizer, family, kind):
    model, prompts = adapted(tokenizer, family, kind), [f"<s>{PROMPT}", "<s>no", "<s>yes no"]
    constraint = cg.regex("[a-z]{8}", tokenizer)
    expected = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        output = model.generate(**inputs, **constraint.generate_kwargs(10))[0]
        start = 1 if family == "t5" else inputs["input_ids"].shape[1]
        expected.append(tokenizer.decode(output[start:], skip_special_tokens=True))
    assert all(re.fullmatch("[a-z]{8}", text) for text in expected)
    results = cg.generate(model, tokenizer, prompts, constraint, max_new_tokens=10)
    *_, streamed = cg.stream(model, tokenizer, prompts, constraint, max_new_tokens=10)
    assert [one.text for one in results] == [one.text for one in streamed] == expected


@pytest.mark.parametrize("kind", ["prefix", "prompt"])
def test_virtual_tokens_take_room_in_a_table_of_positions(tokenizer, kind):
    model, prompt = adapted(tokenizer, "gpt2", kind), "<s>" * 50
    result = cg.generate(model, tokenizer, prompt, cg.regex("[a-z]{1,99}!", tokenizer))
    assert re.fullmatch("[a-z]+!", result.text) and len(result.token_ids) <= 9
    with pytest.raises(ValueError, match="positions for 8"):
        cg.rank(model, tokenizer, prompt, ["q" * 9, "a"])


def test_task_ids_reach_generate_and_rank_refuses_by_name(tokenizer):
    model, options = adapted(tokenizer, "llama", "multitask"), ["yes", "no"]
    choice, tasks = cg.choice(options, tokenizer), torch.tensor([0, 1])
    results = cg.generate(model, tokenizer, ["a", PROMPT], choice, task_ids=tasks)
    assert all(one.value in options for one in results)
    with pytest.raises(TypeError, match="task_ids"):
        cg.rank(model, tokenizer, "a", options)
