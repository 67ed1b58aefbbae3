"""The check at load launches every kernel that a run can. Here, Triton compiles and runs none."""

import importlib.util
import sys
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels import patching
from constrained_gen.kernels.attention.cache import ZERO_STATE, CacheSize, KVCache, Segment
from constrained_gen.kernels.attention.triton_backend import PassEncoder
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime import comparison, model_runner
from constrained_gen.runtime.loading import forget_runners, runner_for
from tests import toys
from tests.kernels.fused.layers import DELTA_NET, EXPERTS
from tests.kernels.targets import compile_for, limits_of
from tests.runtime.cases import WINDOW, family_model
from tests.simulated_devices import in_own_process

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
# So wide that linear layers take each of their tiles.
WIDE = {"hidden_size": 128, "intermediate_size": 2048, "num_attention_heads": 32, "head_dim": 64}
MODELS = {
    "llama": WIDE | {"num_key_value_heads": 32, "num_hidden_layers": 1},
    "gemma2": WINDOW,
    "gpt_neox": {"num_key_value_heads": 4},
    "qwen3_moe": EXPERTS | {"hidden_size": 64},
    "qwen3_5_text": DELTA_NET | {"hidden_size": 64},
}
RARER = ("gpt_neox", "qwen3_5_text")
OPTIONS = (
    {"do_sample": True, "top_k": 5, "top_logprobs": 2},
    {"do_sample": True, "top_p": 0.5, "seed": 0},
    {"do_sample": True, "top_k": 5, "repetition_penalty": 1.1},
    {"do_sample": True, "repetition_penalty": 1.1, "seed": 0},
)


def on_launch(note):
    """`note` gets each launch's kernel and specialisation. All results are zero, and accepted."""
    import triton

    from constrained_gen.kernels import triton_ops

    compile_for("H100")
    triton.knobs.runtime.jit_cache_hook = lambda fn, key, **_: note((fn.name, key)) or True
    torch.Tensor.new_empty, torch.empty_like = torch.Tensor.new_zeros, torch.zeros_like
    patching.Launcher.for_this_machine = lambda: patching.Launcher(triton_ops, "cpu")
    patching.mismatch = lambda *_: None
    comparison._stock_logits = lambda *_: torch.tensor(torch.nan)


def run_passes(runner, counts):
    groups, blocks = len(runner.layout.windows), 256
    cache = KVCache(runner.layout, CacheSize((blocks,) * groups, ZERO_STATE + 1), runner.device)
    tables = [array("q", range(1, blocks))] * groups
    with runner.running():
        for count in counts:
            runner.forward(cache, [5] * count, [Segment(0, count, tables)], [count - 1])


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "qwen3_moe",
        *(pytest.param(one, marks=pytest.mark.extended) for one in RARER),
    ],
)
@in_own_process
def test_no_run_needs_another_kernel(family):
    sys.modules["fla"] = None  # whose kernels would not run either
    tokenizer, launches = toys.byte_level(), set()
    model = family_model(family, tokenizer, **MODELS[family]).bfloat16()
    on_launch(launches.add)
    with limits_of("H100"):
        runner = runner_for(inspect_model(model))
        checked = launches.copy()
        launches.clear()
        for options in OPTIONS:
            found = cg.generate(model, tokenizer, ["Q", "WX"], None, max_new_tokens=2, **options)
            assert found[0].path == "fast"
        run_passes(runner, [*(2**power + more for power in range(10) for more in (0, 1)), 47, 200])
        # As for a CUDA graph, passes are now padded, and the last layer may leave out tokens.
        runner._graphs = SimpleNamespace(run=lambda _, given, run: run(given))
        model_runner.pinned = torch.tensor
        run_passes(runner, [1, 9, 130, 300, 1000])
    assert {"attend", "merge_parts", "_gumbel_max"} <= {name for name, _ in launches}
    assert not launches - checked


@in_own_process
def test_a_model_runs_without_our_kernels_if_any_of_them_fails():
    tokenizer, launches, failing = toys.byte_level(), set(), set()
    model = family_model("llama", tokenizer)

    def note(launch):
        launches.add(launch)
        if launch in failing:
            raise RuntimeError("out of resource: shared memory")

    on_launch(note)
    assert runner_for(inspect_model(model)).uses_triton
    for launch in sorted(launches):
        failing = {launch}
        forget_runners(model)
        with pytest.warns(match="without our kernels"):
            assert not runner_for(inspect_model(model)).uses_triton


@in_own_process
def test_logits_from_wide_tiles_are_compared():
    on_launch(lambda _: None)
    model = family_model("llama", toys.byte_level(), num_key_value_heads=4)
    spying = mock.patch.object(PassEncoder, "_in_parts", autospec=True, return_value=[])
    with spying as spy, mock.patch("constrained_gen.runtime.loading.warm_up"):
        runner_for(inspect_model(model))
    assert any(call.args[1] for call in spy.call_args_list if call.kwargs["is_wide"])
