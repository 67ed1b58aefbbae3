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


def tiny_qwen3_next(**overrides):
    shape = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "dtype": torch.float32,
    }
    return tiny("qwen3_next", **{**shape, **overrides})


def logits(model, device="cpu"):
    with torch.no_grad():
        return model(IDS.to(device), return_dict=True).logits.float().cpu()


def decoded_logits(model, device="cpu"):
    """The logits of three greedy steps, which reach the cache and the decoding kernels too."""
    output = model.generate(
        IDS.to(device),
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits).float().cpu()


def assert_close(got, expected, tolerance=1e-4):
    assert got.shape == expected.shape
    assert (got - expected).norm() / expected.norm() < tolerance


def forwards(model):
    """Everything that a patch could leave behind on the modules."""
    return {
        name: (dict(vars(module)), list(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }


def assert_same_forwards(model, before):
    for name, (state, hooks) in forwards(model).items():
        assert hooks == before[name][1], name
        assert state.keys() == before[name][0].keys(), name
        for key in filter(lambda key: callable(state[key]), state):
            assert state[key] == before[name][0][key], (name, key)
