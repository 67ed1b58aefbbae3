"""What the check of a model must refuse, though a short text hides it, and must leave alone."""

import copy
import logging
import warnings
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.masking_utils import create_causal_mask

import constrained_gen as cg
from benchmarks.census import byte_tokenizer, examine, our_results, stock_tokens
from benchmarks.harness.architectures import small_model
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from tests.masks.cases import DEVICES
from tests.models.test_as_users_have_it import checked_tokens, fast_tokens, reason_for_stock


def changed(module, forward):
    """As a model's own class would have it, since a replaced `forward` is refused at sight."""
    kind = type(module)
    module.__class__ = type(
        kind.__name__, (kind,), {"forward": lambda *a, **k: forward(kind.forward, *a, **k)}
    )


@pytest.fixture
def faint():
    """With the small weights of a fresh model in half precision, which hide most faults."""
    return AutoModelForCausalLM.from_config(small_model("llama").config).bfloat16().eval()


def test_an_unknown_attention_argument(faint):
    changed(faint.model.layers[2].self_attn, lambda own, *a, **k: own(*a, **k, decay=0.999))
    assert reason_for_stock(faint) == "the attention argument decay"


def test_experts_with_a_capacity(faint):
    def drop_overflow(own, mlp, x):
        chosen = torch.nn.functional.one_hot(x[..., :8].argmax(-1), 8)
        place = (chosen.cumsum(1) * chosen).sum(-1, keepdim=True)
        return own(mlp, x) * (place <= max(x.shape[1] // 2, 4))

    changed(faint.model.layers[3].mlp, drop_overflow)
    assert "place in the batch" in reason_for_stock(faint)


def test_tokens_that_mix_outside_attention(faint):
    changed(faint.model.layers[3].mlp, lambda own, mlp, x: own(mlp, x + x.roll(1, 1) / 2))
    assert "place in the batch" in reason_for_stock(faint)


def test_a_mask_that_changes_far_into_the_text(faint, monkeypatch):
    def limited(**given):
        return create_causal_mask(**given, and_mask_function=lambda b, h, q, k: q - k < 200)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", limited)
    runner = runner_for(inspect_model(faint))
    assert [window.size for window in runner.layout.windows] == [200]


def test_windows_and_scales_that_begin_past_the_checked_text():
    assert examine("gpt_neo", window_size=40).path == "fast"
    assert examine("llama4_text", floor_scale=40, attention_chunk_size=40, attn_scale=2.0).path == (
        "fast"
    )


def test_a_fault_that_only_decoding_shows_in_half_precision():
    model = small_model("llama").bfloat16()

    def spoil_decoding(own, norm, x):
        return own(norm, x) * (-1 if x.shape[1] == 2 else 1)  # the check decodes two rows

    changed(model.model.norm, spoil_decoding)
    assert "logits that differ" in reason_for_stock(model)


def test_a_cache_that_is_shorter_than_the_mask():
    assert examine("moshi", sliding_window=40).path == "stock"


def test_weights_that_a_forward_pass_rescales():
    model = small_model("llama")
    changed(model.model.norm, lambda own, norm, x: (norm.weight.mul_(0.5), own(norm, x))[1])
    before = model.model.norm.weight.clone()
    assert "changes the weights" in str(cg.doctor(model, byte_tokenizer()))
    assert torch.equal(model.model.norm.weight, before)


def test_no_index_past_a_table(monkeypatch):
    model, lookup = small_model("gpt2"), torch.embedding
    model.transformer.wpe = torch.nn.Embedding(12, 64)

    def checked(weight, ids, *args):
        if ids.max() >= len(weight):
            pytest.fail("this would have ended a CUDA context")
        return lookup(weight, ids, *args)

    monkeypatch.setattr(torch, "embedding", checked)
    result = cg.generate(model, byte_tokenizer(), "ab", None, max_new_tokens=5)
    assert "embedding table" in result.path_reason and len(result.token_ids) == 5


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "mpt", "mamba2", "gemma3", "rwkv", "big_bird"])
def test_the_check_leaves_no_trace(name):
    model = small_model(name)

    def state():
        weights = {key: one.tolist() for key, one in model.state_dict().items() if one.ndim < 2}
        held = [{key: id(value) for key, value in vars(one).items()} for one in model.modules()]
        configs = copy.deepcopy([model.config.to_dict(), model.generation_config.to_dict()])
        return weights, held, configs, torch.get_rng_state().tolist()

    before, records, logger = state(), [], logging.getLogger("transformers")
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cg.doctor(model, byte_tokenizer())
    logger.removeHandler(handler)
    assert state() == before and not records and not caught


@pytest.mark.parametrize(
    "name", ["gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm", "idefics3"]
)
def test_text_on_a_vision_language_model(name):
    checked_tokens(small_model(name, AutoModelForImageTextToText))


@pytest.mark.slow
def test_a_placeholder_in_the_text():
    """Gemma 4 embeds it as padding, which its text model alone would not."""
    pytest.importorskip("transformers.models.gemma4")
    model = small_model("gemma4", image_token_id=byte_tokenizer().encode("m")[0])
    assert fast_tokens(model) == stock_tokens(model)


def test_a_soft_cap_is_applied_as_the_models_attention_does():
    model = small_model("gemma2")
    capped = checked_tokens(model)
    try:
        model.set_attn_implementation("sdpa")  # which drops the cap
    except ValueError:
        pytest.skip("this transformers refuses sdpa for a soft cap")
    assert checked_tokens(model) != capped


@pytest.mark.parametrize(
    ("name", "setting"), [("glm_moe_dsa", "index_topk"), ("qwen4_text", "indexer_budget")]
)
@pytest.mark.slow
def test_sparse_attention_is_fast_while_it_skips_nothing(name, setting):
    pytest.importorskip("transformers.models.qwen4")
    # The longest prompt has 76 tokens, and 9 more are read.
    assert examine(name, **{setting: 88}).path == "fast"
    assert examine(name, **{setting: 84}).path == "stock"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("error:This model")
@pytest.mark.slow
def test_sparse_attention_on_each_device(device):
    pytest.importorskip("transformers.models.qwen4", reason="needs the indexer cache of 5.27")
    # No experts, which a CUDA graph cannot hold in float32.
    build = partial(small_model, "glm_moe_dsa", mlp_layer_types=["dense"] * 4)
    checked_tokens(build(index_topk=88).to(device))
    assert "sparse attention" in reason_for_stock(build(index_topk=84).to(device))


def test_a_config_that_asks_for_router_logits():
    model = small_model("mixtral", output_router_logits=True)
    assert our_results(model) == our_results(small_model("mixtral"))
    assert our_results(model)[0].path == "fast"
