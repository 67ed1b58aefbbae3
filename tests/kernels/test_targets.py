"""Our kernels compile for other GPUs, as our own code would launch them there, and fit."""

import importlib.util
import re
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    CacheSize,
    KVCache,
    Segment,
    StateSpec,
    Window,
)
from constrained_gen.kernels.attention.triton_backend import PassEncoder, TritonAttention
from constrained_gen.runtime.warm_up import PASS_SIZES
from tests.kernels.targets import compile_for, limits_of, too_large
from tests.simulated_devices import in_own_process

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
CPU, HALF, BRAIN, FULL = torch.device("cpu"), torch.float16, torch.bfloat16, torch.float32
OTHERS = ("T4", "A10", "L4", "MI300X", "RX 7900")

# Heads, key heads, the widths of keys and values, the type, the window, and what else it takes.
USUAL = {
    "SmolLM2-1.7B": (32, 32, 64, 64, HALF, 0, "rope"),
    "Llama 8B": (32, 8, 128, 128, BRAIN, 0, "rope"),
    "Gemma 2": (8, 4, 256, 256, HALF, 4096, "softcap"),
}
RARER = {
    "GPT-2": (12, 12, 64, 64, FULL, 0, ""),
    "Qwen2.5-7B": (28, 4, 128, 128, HALF, 0, "rope"),
    "gpt-oss": (64, 8, 64, 64, BRAIN, 128, "sinks"),
    "BLOOM-3B": (32, 32, 80, 80, HALF, 0, "alibi"),
    "Phi-3": (32, 32, 96, 96, HALF, 0, ""),
    "DeepSeek-V2-Lite": (16, 16, 192, 128, BRAIN, 0, ""),
    "Falcon-7B": (71, 1, 64, 64, HALF, 0, ""),
    "Gemma 4": (8, 1, 512, 512, BRAIN, 0, ""),
    "the largest": (71, 1, 512, 512, FULL, 0, ""),
}


def spec_of(shape):
    return AttentionSpec(*shape[:5], Window(shape[5]), 0)


def paged_pass(layout, size):
    cache = KVCache(layout, CacheSize((2,), 3), CPU)
    encoder = PassEncoder(layout, CPU)
    meta = encoder.encode(cache, [0], [Segment(0, 1, [array("q", [1])])], size)
    return TritonAttention(encoder, size, torch.tensor(meta))


def launch_attention(shape, size):
    heads, kv_heads, key, value, dtype, _, extra = shape
    widths = (heads, key), (kv_heads, key), (kv_heads, value)
    paged_pass(CacheLayout((spec_of(shape),), ()), size).attend(
        *(0, *(torch.empty(size, *one, dtype=dtype) for one in widths), 0.1),
        softcap=50.0 if extra == "softcap" else None,
        sinks=torch.empty(heads, dtype=dtype) if extra == "sinks" else None,
        slopes=torch.empty(heads) if extra == "alibi" else None,
        angles=(torch.empty(1, size, key),) * 2 if extra == "rope" else None,
    )


def launch_linear(tokens, hidden, inner, keys, dtype, bias=False):
    from constrained_gen.kernels.triton_linear import linear, takes

    def layers(depth, *widths, bias=False):
        made = (torch.nn.Linear(depth, width, bias, "meta", dtype) for width in widths)
        return [one.to_empty(device=CPU) for one in made]

    x, (down,) = torch.empty(tokens, hidden, dtype=dtype), layers(inner, hidden)
    if takes([down.weight]):
        linear(x, layers(hidden, hidden, keys, keys, bias=bias))
        linear(x, layers(hidden, inner, inner), "silu")
        linear(x.new_empty(tokens, inner), [down], residual=x)


def launch_experts(tokens, dtype):
    """With the widths of Qwen3-30B-A3B."""
    from constrained_gen.kernels.triton_linear import experts, takes

    shapes = (tokens, 2048), (8, 1536, 2048), (8, 2048, 768), (tokens, 8)
    x, gate_up, down, shares = (torch.empty(one, dtype=dtype) for one in shapes)
    if takes([torch.nn.Parameter(down)]):
        experts(x, gate_up, down, shares.long(), shares, "silu")


def launch_recurrent(dtype):
    """With the widths of Qwen3.5."""
    from constrained_gen.kernels.triton_delta_net import delta_net

    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    states = StateSpec((6144, 4), dtype), StateSpec((16, 128, 128), FULL)
    paged, slots = paged_pass(CacheLayout((), states), 16), torch.tensor([2])
    paged.write_state(0, slots, paged.read_state(0, slots))
    layer = SimpleNamespace(
        **dict.fromkeys(("num_k_heads", "num_v_heads"), 16),
        **dict.fromkeys(("head_k_dim", "head_v_dim"), 128),
        **dict.fromkeys(("A_log", "dt_bias"), empty(16)),
        conv1d=SimpleNamespace(weight=empty(6144, 1, 4)),
        norm=SimpleNamespace(weight=empty(128)),
        conv_kernel_size=4,
        layer_norm_epsilon=1e-6,
    )
    delta_net(layer, [empty(1, 16, width) for width in (6144, 2048, 16, 16)], paged, 0)


def launch_small_kernels(dtype):
    from constrained_gen.kernels import triton_ops as ops
    from constrained_gen.masks.triton_kernel import launch

    x, scores = torch.empty(2, 16384, dtype=dtype), torch.empty(2, 151936, dtype=dtype)
    heads, seeds = x.view(1, -1, 8, 128).transpose(1, 2), torch.zeros(2, dtype=torch.int64)
    ops.rms_norm(x, x[0], 1e-6, 0.0, False)
    ops.rope(heads, heads, heads[:, 0], heads[:, 0])
    for activation in ("silu", "gelu_tanh", "gelu"):
        ops.gated(x, x, activation)
    for noise in (seeds, ops.exponential(seeds, 151936)):
        ops.gumbel_max(scores, torch.ones(2), noise)
    ops.top_scores(scores, 5)
    launch(scores, torch.empty(2, 4748, dtype=torch.int32), scores)


def assert_attention_fits(target, shapes, size):
    compile_for(target)
    for model, shape in shapes.items():
        with limits_of(target) as kernels:
            launch_attention(shape, size)
        assert [kernel.name for kernel in kernels].count("attend") == 2, model
        assert not too_large(kernels, target), model


@pytest.mark.parametrize("target", OTHERS)
@in_own_process
def test_attention_of_usual_models(target):
    assert_attention_fits(target, USUAL, 128)


@pytest.mark.extended
@pytest.mark.parametrize("target", OTHERS)
@in_own_process
def test_attention_of_rarer_models(target):
    assert_attention_fits(target, RARER, 1024)


@pytest.mark.extended
@pytest.mark.parametrize("target", OTHERS)
@in_own_process
def test_all_other_kernels(target):
    compile_for(target)
    dtype = HALF if target in ("A10", "RX 7900") else BRAIN
    with limits_of(target) as kernels:
        launch_attention((8, 1, 512, 512, dtype, 0, ""), 1)  # which merges the most parts
        for tokens in PASS_SIZES:
            launch_linear(tokens, 4096, 14336, 1024, dtype)  # Llama 8B
        launch_linear(1, 896, 4864, 128, dtype, bias=True)  # Qwen2.5-0.5B
        for tokens in (1, 128):
            launch_experts(tokens, dtype)
        launch_recurrent(dtype)
        launch_small_kernels(dtype)
    assert not too_large(kernels, target)
    left_to_torch = {"_linear", "_expert"} if target == "T4" else set()
    assert {kernel.name for kernel in kernels} == launched_in_the_source() - left_to_torch


def launched_in_the_source():
    """The kernels that some line of the package gives a grid, so that a new one is not missed."""
    text = "".join(one.read_text() for one in Path(cg.__file__).parent.rglob("triton_*.py"))
    functions = re.findall(r"@triton\.jit.*\ndef (\w+)", text)
    return {name for name in functions if re.search(rf"\b{name}\[", text)}


@pytest.mark.parametrize(
    ("model", "narrow", "wide"),
    [
        ("SmolLM2-1.7B", (1, 16, 128, 4, 2), (1, 128, 64, 4, 5)),
        ("Llama 8B", (4, 16, 128, 4, 2), (4, 64, 64, 4, 3)),
        ("Gemma 2", (2, 16, 32, 4, 3), (2, 64, 32, 8, 3)),
        ("GPT-2", (1, 16, 128, 4, 2), (1, 64, 64, 4, 3)),
        ("Falcon-7B", (71, 128, 128, 4, 2), (71, 128, 64, 4, 5)),
        ("Gemma 4", (8, 16, 16, 4, 3), (8, 32, 16, 8, 3)),
    ],
)
def test_an_h100_gets_the_tuned_tiles(model, narrow, wide):
    spec = spec_of((USUAL | RARER)[model])
    with limits_of("H100"):
        sizes = PassEncoder(CacheLayout((spec,), ()), CPU).tile_sizes
    assert (sizes[spec, False], sizes[spec, True]) == (narrow, wide)


def test_keys_are_split_for_the_multiprocessors_that_there_are():
    layout, parts = CacheLayout((spec_of(USUAL["Llama 8B"]),), ()), {}
    cache, row = KVCache(layout, CacheSize((2,), 0), CPU), Segment(16000, 1, [array("q", [1])])
    for target in ("T4", "H100"):
        with limits_of(target):
            encoder = PassEncoder(layout, CPU)
        parts[target] = encoder.encode(cache, [0], [row], 8)[encoder.at("split", 8)]
    assert parts == {"T4": 19, "H100": 64}
