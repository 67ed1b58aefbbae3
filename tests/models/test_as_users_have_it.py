"""Adapters, patches, wrappers and quantised weights keep the fast path, and stock's tokens."""

import gc
import weakref

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers import AutoModelForCausalLM

import constrained_gen as cg
from benchmarks.census import PROMPTS, byte_tokenizer, our_results, stock_tokens
from benchmarks.harness.architectures import small_model
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from tests.kernels import third_party
from tests.simulated_devices import in_own_process


@pytest.fixture
def model():
    return small_model("qwen2", num_hidden_layers=2, layer_types=["full_attention"] * 2)


def fast_tokens(model):
    results = our_results(model)
    assert (results[0].path, results[0].path_reason) == ("fast", None)
    return [list(result.token_ids) for result in results]


def checked_tokens(model):
    """Stock's, and from one runner, though stock `generate` and `guard` run in between."""
    first = fast_tokens(model)
    runner = runner_for(inspect_model(model))
    assert first == stock_tokens(model) == fast_tokens(model)
    assert runner_for(inspect_model(model)) is runner
    return first


def reason_for_stock(model):
    results = our_results(model)
    assert results[0].path == "stock"
    return results[0].path_reason


def lora(**options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )


def adapted(model, config):
    return pytest.importorskip("peft").get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"], "lora_dropout": 0.1}]
)
@pytest.mark.slow
def test_lora_as_it_is_switched_off_and_merged(model, options):
    original = checked_tokens(model)
    model = adapted(model, lora(**options))
    tuned = checked_tokens(model)
    with model.disable_adapter():
        assert checked_tokens(model) == original != tuned
    model.merge_adapter()
    assert checked_tokens(model) == tuned
    model.unmerge_adapter()
    assert fast_tokens(model) == tuned == checked_tokens(model.merge_and_unload())


@pytest.mark.slow
def test_several_adapters_share_no_prefixes(model):
    model = adapted(model, lora())
    model.add_adapter("other", lora())
    model.eval()
    found = []
    with cg.LLM(model, byte_tokenizer()) as llm:
        for names in (["default"], ["other"], ["default", "other"], ["default"]):
            model.base_model.set_adapter(names)
            results = llm.generate(PROMPTS, None, max_new_tokens=10)
            found.append([list(result.token_ids) for result in results])
            assert results[0].path == "fast" and found[-1] == stock_tokens(model)
    assert found[1] != found[0] == found[3] != found[2]


@pytest.mark.slow
def test_an_adapter_that_transformers_loads(model, tmp_path):
    original = fast_tokens(model)
    adapted(type(model)(model.config), lora()).save_pretrained(tmp_path)
    model.load_adapter(str(tmp_path))
    assert checked_tokens(model) != original
    model.disable_adapters()
    assert checked_tokens(model) == original


def test_an_adapter_that_adds_tokens_falls_back(model):
    config = pytest.importorskip("peft").PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3
    )
    assert "PromptTuningConfig" in reason_for_stock(adapted(model, config))


def test_our_patch_and_guard(model):
    original = fast_tokens(model)
    cg.kernels.patch(model)
    assert checked_tokens(cg.kernels.guard(model)) == original
    cg.kernels.unpatch(model)
    assert fast_tokens(model) == original


@pytest.mark.parametrize("route", [*third_party.LIGER_ROUTES, "hub"])
@pytest.mark.extended
@in_own_process
def test_other_libraries_kernels(route, tmp_path):
    model = small_model("qwen2")
    original = stock_tokens(model)
    if route == "hub":
        third_party.kernelize(model, tmp_path)
    else:
        model = third_party.ligered(route, model, tmp_path)
    assert "takes the fast path" in str(cg.doctor(model, byte_tokenizer()))
    assert checked_tokens(model) == original


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "bloom", "lfm2"])
@pytest.mark.slow
def test_autocast_and_half_precision(name):
    model = small_model(name)
    exact = our_results(model)[0]
    with torch.autocast("cpu"):
        assert our_results(model)[0].path == exact.path
    assert our_results(model)[0] == exact
    assert our_results(model.bfloat16())[0].path == exact.path


@pytest.mark.parametrize("how", ["wrapped", "forward", "in place", "layers"])
def test_torch_compile(model, how):
    original = fast_tokens(model)

    def backend(graph, inputs):
        raise AssertionError("the runtime has graphs of its own")

    if how == "wrapped":
        model = torch.compile(model, backend=backend)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    else:
        for at, layer in enumerate(model.model.layers):
            model.model.layers[at] = torch.compile(layer, backend=backend)
        model.eval()
    assert fast_tokens(model) == original


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    # On a CPU with bfloat16 instructions, bitsandbytes needs widths that are multiples of 64.
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    small_model("qwen2", intermediate_size=128, **layers).save_pretrained(tmp_path)
    # With a threshold, which features stay unquantised depends on the other tokens of a pass.
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=0.0)
    options = {"quantization_config": config, "device_map": "cpu", "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert checked_tokens(model) != checked_tokens(adapted(model, lora()))


def test_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    fast_tokens(model)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    checked_tokens(model)
    assert runner_for(inspect_model(model)).adapter.is_quantised


def test_a_device_map_on_one_device(model):
    original = fast_tokens(model)
    pytest.importorskip("accelerate").dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert hasattr(model, "_hf_hook") and checked_tokens(model) == original


def test_gradient_checkpointing(model):
    original = fast_tokens(model)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert checked_tokens(model) == original


@pytest.mark.parametrize("name", ["qwen2", "mamba"])
def test_weights_made_in_inference_mode(name):
    with torch.inference_mode():
        model = small_model(name)
        inside = our_results(model)
    assert our_results(model) == inside and inside[0].path == our_results(small_model(name))[0].path


@pytest.mark.parametrize(
    "register", [register_module_forward_hook, register_module_forward_pre_hook]
)
def test_a_hook_on_all_modules_is_run(model, register):
    fast_tokens(model)
    seen = set()
    with register(lambda module, *_: seen.add(module)):
        assert "hook" in reason_for_stock(model)
    assert model.lm_head in seen
    fast_tokens(model)


def test_a_forward_pass_that_returned_hidden_states(model):
    model(torch.tensor([[5]]), output_hidden_states=True)  # which leaves hooks behind
    checked_tokens(model)


def test_rope_that_rewrites_its_buffers():
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    rope = {"rope_scaling": {"type": "longrope", **factors}}
    checked_tokens(small_model("phi3", original_max_position_embeddings=40, **rope))


def test_the_runner_dies_with_the_model():
    model = adapted(small_model("qwen2"), lora())
    model.get_base_model().get_compiled_call(None)
    fast_tokens(model)
    runner = weakref.ref(runner_for(inspect_model(model)))
    del model
    gc.collect()
    gc.collect()
    assert runner() is None
