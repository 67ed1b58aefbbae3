"""Constraints, and tiny models with each kind of layer."""

import random

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import constrained_gen as cg
from tests.cases import PATTERN, SCHEMA
from tests.structural.cases import TOOLS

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


WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "head_dim": 32,
}
# By the kind of cache that they need.
KINDS = {
    "full": ("llama", {}),
    "window": ("mistral", {"sliding_window": 20}),
    "hybrid": ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "delta net": ("qwen3_5_text", DELTA_NET),
}


def family_model(family, tokenizer, **options):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    options = {"sliding_window": None, "vocab_size": len(tokenizer) + 9, **options}
    config = AutoConfig.for_model(family, **sizes | heads | ids | options)
    return AutoModelForCausalLM.from_config(config).eval()


def model_of_kind(kind, tokenizer):
    family, options = KINDS[kind]
    if kind == "convolution" and not hasattr(transformers.cache_utils, "LinearAttentionLayer"):
        pytest.skip("this transformers keeps recurrent states in a class per model")
    return family_model(family, tokenizer, **options)


def both(model, tokenizer, prompts, constraint, **options):
    """The answers of our runtime, and of stock `generate`."""
    found = []
    for fast in (True, False):
        torch.manual_seed(0)
        found.append(cg.generate(model, tokenizer, prompts, constraint, fast=fast, **options))
    first = found[0]
    while isinstance(first, list):
        first = first[0]
    assert (first.path, first.path_reason) == ("fast", None)
    return found


def one_by_one(model, tokenizer, prompts, constraint, **options):
    """Stock `generate`, with no padding."""
    return [cg.generate(model, tokenizer, p, constraint, fast=False, **options) for p in prompts]


def text(seed, length):
    """Exactly so many tokens of the toy tokenizers."""
    return "".join(random.Random(seed).choices("QWXZJKUVBDFGH", k=length))
