"""Fused layers against the model's own. Run as a module, Triton interprets the kernels."""

from array import array
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from transformers import CONFIG_MAPPING

from benchmarks.harness.architectures import randomised
from constrained_gen.kernels import formulas, guard
from constrained_gen.kernels.attention.cache import ZERO_STATE, CacheSize, KVCache, Segment
from constrained_gen.kernels.patching import distance
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.runtime.model_runner import ModelRunner
from tests.kernels.models import IDS, tiny

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64},
}
# The lengths that two sequences reach: chunks, one beside a decoding row, and decoding alone.
PASSES = ((2, 21), (70, 22), (71, 25), (72, 26), (73, 27))


def linear_error(device, dtype, tokens, depth, widths):
    from constrained_gen.kernels.triton_linear import linear

    def draw(*shape):
        return torch.randn(shape).to(device, dtype)

    def made(widths, bias):
        return [nn.Linear(depth, width, bias, device, dtype) for width in widths]

    torch.manual_seed(0)
    x, residual = draw(1, tokens, depth), draw(1, tokens, widths[0])
    several, (gate, up) = made(widths, True), made(widths[:1] * 2, False)
    with torch.no_grad():
        pairs = [
            (linear(x, several), [one(x) for one in several]),
            (linear(x, [up], residual=residual), [residual + up(x)]),
            (linear(x, [gate, up], "silu"), [formulas.gated(gate(x), up(x), "silu")]),
        ]
    return max(distance(*pair) for pair in pairs if pair[0])  # the others are left to cuBLAS


def experts_error(device, dtype, tokens):
    from constrained_gen.kernels.triton_linear import experts

    torch.manual_seed(0)
    shapes = (tokens, 128), (7, 384, 128), (7, 128, 192), (tokens, 7)
    x, gate_up, down, scores = (torch.randn(one).to(device, dtype) / 4 for one in shapes)
    shares, choices = scores.topk(3)
    gate, up = torch.einsum("tcnk,tk->tcn", gate_up[choices].float(), x.float()).chunk(2, -1)
    each = torch.einsum("tcnk,tck->tcn", down[choices].float(), formulas.gated(gate, up, "silu"))
    expected = (each * shares[..., None]).sum(1)
    return distance(experts(x, gate_up, down, choices, shares, "silu"), expected)


@torch.no_grad()
def logits_error(family, device, dtype):
    """Ours and that of the model's own forward pass, against the latter in float32."""
    model = randomised(tiny(family, **FAMILIES[family])).to(device, dtype).float()
    ids = torch.randint(model.config.vocab_size, (2, PASSES[-1][0]))
    # On the CPU, since on a GPU fla multiplies float32 with ten bits of precision.
    expected = guard(deepcopy(model).cpu())(ids).logits.to(device)
    own = distance(model.to(dtype)(ids.to(device)).logits, expected)
    runner = ModelRunner(ModelAdapter(model, fuses=True), uses_triton=True)
    assert all("forward" in vars(layer) for layer in runner.adapter.decoder.layers)
    assert not runner.adapter.needs_row_groups
    groups, slots = len(runner.layout.windows), (ZERO_STATE + 2, ZERO_STATE + 1)
    cache = KVCache(runner.layout, CacheSize((8,) * groups, ZERO_STATE + 3), runner.device)
    cache.copy_states([(ZERO_STATE, slot) for slot in slots])
    tables = [[array("q", blocks)] * groups for blocks in ((7, 3, 1, 5, 6), (2, 4))]
    starts, errors = (0, 0), []
    for ends in PASSES:
        spans = list(enumerate(zip(starts, ends, strict=True)))
        segments = [Segment(a, b - a, tables[n], slots[n]) for n, (a, b) in spans]
        tokens = torch.cat([ids[n, a:b] for n, (a, b) in spans]).tolist()
        with runner.running():
            found = runner.forward(cache, tokens, segments, [*range(len(tokens))])
        errors.append(distance(found, torch.cat([expected[n, a:b] for n, (a, b) in spans])))
        starts = ends
    return max(errors), own


@torch.no_grad()
def few_logits_error(family, device):
    """Long passes, of which the last layer finishes only the tokens that get logits."""
    model = randomised(tiny(family, **FAMILIES[family])).to(device)
    ids = torch.randint(model.config.vocab_size, (1, 1000))
    expected, finished = model(ids.to(device)).logits[0], []
    runner = ModelRunner(ModelAdapter(model, fuses=True), uses_triton=True)
    runner._graphs = runner._graphs or SimpleNamespace(run=lambda _, given, run: run(given))
    runner.adapter.decoder.norm.register_forward_hook(lambda *all: finished.append(len(all[2][0])))
    cache = KVCache(runner.layout, CacheSize((64,), ZERO_STATE + 2), runner.device)
    segment, errors = Segment(0, 1000, [array("q", range(1, 64))], ZERO_STATE + 1), []
    for wanted in ([0, 1, 517, 999], [3, 998]):
        for state in cache.states:
            state.zero_()
        with runner.running():
            found = runner.forward(cache, ids[0].tolist(), [segment], wanted)
        errors.append(distance(found, expected[wanted]))
    assert set(finished) == {256}
    return max(errors)


@torch.no_grad()
def adapted_error(device):
    """Adapters on layers whose weights a kernel would read."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["in_proj_z", "k_proj", "o_proj", "up_proj", "down_proj"]
    model = tiny("qwen3_5_text", **DELTA_NET)
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    model = inject_adapter_in_model(config, model).eval().to(device)
    runner = ModelRunner(ModelAdapter(model, fuses=True), uses_triton=True)
    assert all("forward" in vars(layer) for layer in runner.adapter.decoder.layers)
    cache = KVCache(runner.layout, CacheSize((2,), ZERO_STATE + 1), runner.device)
    segment = Segment(0, 7, [array("q", [1])])
    found = runner.forward(cache, IDS[0].tolist(), [segment], [*range(7)])
    return distance(found, model(IDS[:1].to(device)).logits[0])


if __name__ == "__main__":
    assert (error := linear_error("cpu", torch.float16, 9, 192, [32, 16, 48, 16])) < 3e-3, error
    assert (error := linear_error("cpu", torch.float16, 70, 128, [2048, 64, 64])) < 3e-3, error
    assert (error := experts_error("cpu", torch.float16, 5)) < 3e-3, error
    for family in FAMILIES.keys() & CONFIG_MAPPING.keys():
        assert (error := logits_error(family, "cpu", torch.float32)[0]) < 1e-4, (family, error)
    for family in ("qwen2", "qwen3_moe"):
        error, own = logits_error(family, "cpu", torch.float16)
        assert error < 3 * own, (family, error, own)
    with mock.patch("constrained_gen.runtime.model_runner.pinned", torch.tensor):
        assert (error := few_logits_error("llama", "cpu")) < 1e-4, error
    assert (error := adapted_error("cpu")) < 1e-4, error
    print("all agree")
