"""Tiny random models whose norm weights are not the trivial ones that hide a lost weight."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IDS = torch.tensor([[5, 17, 99, 3, 250, 42, 7], [9, 8, 301, 77, 4, 11, 64]])


def tiny(model_type="qwen2", loader=AutoModelForCausalLM, **overrides):
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(model_type, **{**SHAPE, **overrides}))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.add_(torch.randn_like(weight) * 0.3)
    return model.eval()


def split_map(first, second):
    """A `device_map` that puts the second layer and the head on another device."""
    return {
        "model.embed_tokens": first,
        "model.rotary_emb": first,
        "model.layers.0": first,
        "model.layers.1": second,
        "model.norm": second,
        "lm_head": second,
    }
