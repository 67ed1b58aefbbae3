"""Each reported fault on the CPU, with the real packages: it happens, and `guard` cures it."""

import copy
import functools
import re
import sys
import tempfile
from pathlib import Path

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import constrained_gen as cg
from constrained_gen.kernels import guard
from tests import toys
from tests.kernels import third_party
from tests.kernels.models import (
    IDS,
    assert_close,
    assert_same_forwards,
    decoded_logits,
    forwards,
    logits,
    tiny,
    tiny_qwen3_next,
)
from tests.kernels.simulated_triton import CPU_ERRORS
from tests.simulated_devices import in_own_process


def assert_fails_on_the_cpu(model):
    with pytest.raises(Exception, match=CPU_ERRORS):
        logits(model)


def assert_generates_under_a_constraint(model):
    tokenizer = toys.byte_level(size=300)
    constraint = cg.regex(r"\d{2}-[a-c]{2}", tokenizer)
    with pytest.raises(Exception, match=CPU_ERRORS):
        cg.generate(model, tokenizer, "a", constraint, max_new_tokens=8, guard_kernels=False)
    result = cg.generate(model, tokenizer, "a", constraint, max_new_tokens=8)
    assert re.fullmatch(r"\d{2}-[a-c]{2}", result.text)


@pytest.mark.parametrize("route", third_party.LIGER_ROUTES)
@in_own_process
def test_liger_on_the_cpu(route, tmp_path):
    original = tiny()
    expected = decoded_logits(original)
    model = third_party.ligered(route, original, tmp_path)
    assert_fails_on_the_cpu(model)
    keys = list(model.state_dict())

    assert guard(model) is model
    assert_close(decoded_logits(model), expected)
    assert list(model.state_dict()) == keys

    once = forwards(model)
    assert_same_forwards(guard(model), once)

    clone = copy.deepcopy(model)
    model.model.norm.weight.data.zero_()
    assert_close(decoded_logits(clone), expected)


@in_own_process
def test_a_bystander_of_liger_is_guarded_without_touching_globals():
    patched, bystander = tiny(), tiny()
    expected = logits(bystander)
    third_party.apply_liger(patched)
    assert_fails_on_the_cpu(bystander)
    modeling = sys.modules[type(bystander).__module__]
    before = dict(vars(modeling))

    assert_close(logits(guard(bystander)), expected)
    assert all(vars(modeling)[name] is value for name, value in before.items())
    assert_fails_on_the_cpu(patched)

    compiled = torch.compile(guard(patched), backend="eager", fullgraph=True)
    assert_close(logits(compiled), expected)

    third_party.apply_liger(patched)
    assert_fails_on_the_cpu(patched)
    assert_close(logits(guard(patched)), expected)


@in_own_process
def test_the_other_families_that_liger_patches():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    families = {
        "llama": {},
        "gemma2": {},
        "phi3": {},
        "olmo2": {},
        "mixtral": {"num_local_experts": 4},
        "qwen3_moe": experts,
    }
    for model_type, shape in families.items():
        original = tiny(model_type, **shape)
        expected = logits(original)
        for route in ("class", "instance"):
            with tempfile.TemporaryDirectory() as folder:
                model = (
                    original
                    if route == "instance"
                    else third_party.ligered(route, original, folder)
                )
                if route == "instance":
                    third_party.apply_liger(model, model_type)
                assert_fails_on_the_cpu(model)
                assert_close(logits(guard(model)), expected)


@in_own_process
def test_liger_after_offload_gets_its_hooks_back(tmp_path):
    expected = logits(tiny())
    model = accelerate.disk_offload(tiny(), tmp_path, execution_device="cpu")
    third_party.apply_liger(model)
    assert_fails_on_the_cpu(model)

    guard(model)
    assert_close(logits(model), expected)
    assert model.model.norm.weight.is_meta

    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_close(logits(model), expected)


@in_own_process
def test_fla_on_the_cpu(tmp_path):
    expected = third_party.without_fla(tmp_path)
    third_party.wire_in_fla()
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_fails_on_the_cpu(model)
    assert not cg.doctor(model, toys.byte_level(size=300)).ok

    assert_generates_under_a_constraint(model)
    assert_close(decoded_logits(model), expected)
    once = forwards(model)
    assert_same_forwards(guard(model), once)
    with pytest.raises(ValueError, match="packed sequences"):
        model(IDS[:1], cu_seq_lens_q=torch.tensor([0, 3, 7]))

    both = third_party.ligered("class", tiny_qwen3_next(), tmp_path / "both")
    assert_close(decoded_logits(guard(both)), expected)


@in_own_process
def test_the_gated_norm_that_older_transformers_takes_from_fla():
    fused = pytest.importorskip("fla.modules").FusedRMSNormGated(32, eps=1e-6)
    own = tiny_qwen3_next(layer_types=["full_attention"] * 2)
    own = sys.modules[type(own).__module__].Qwen3NextRMSNormGated(32)
    fused.weight = own.weight = torch.nn.Parameter(torch.randn(32))
    x, gate = torch.randn(2, 5, 32)
    with pytest.raises(Exception, match=CPU_ERRORS):
        fused(x, gate)
    assert_close(guard(fused)(x, gate), own(x, gate))


def torch_chunk_gated_delta_rule(q, k, v, g, beta):
    return "torch"


class KeepsKernelsInAttributes(torch.nn.Module):
    """As the linear attention of transformers 4.57 does."""

    def forward(self, x):
        return self.chunk_gated_delta_rule(x, x, x, g=x[..., 0], beta=x[..., 0])


@in_own_process
def test_a_kernel_kept_in_an_attribute():
    layer, x = KeepsKernelsInAttributes(), torch.randn(1, 4, 2, 16).bfloat16()
    fla = pytest.importorskip("fla.ops.gated_delta_rule")
    layer.chunk_gated_delta_rule = fla.chunk_gated_delta_rule
    with pytest.raises(Exception, match=CPU_ERRORS):
        layer(x)
    assert guard(layer)(x) == "torch"
    once = forwards(layer)
    assert_same_forwards(guard(layer), once)


class ImportsItsRope(torch.nn.Module):
    def forward(self, *tensors):
        return imported_rope(*tensors)  # noqa: F821


@in_own_process
def test_a_custom_module_that_imported_ligers_rope():
    globals()["imported_rope"] = third_party.liger().liger_rotary_pos_emb
    own = sys.modules[type(tiny()).__module__].apply_rotary_pos_emb
    tensors = (*torch.randn(2, 1, 2, 3, 8), *torch.randn(2, 1, 3, 8))
    with pytest.raises(Exception, match=CPU_ERRORS):
        ImportsItsRope()(*tensors)
    assert all(map(torch.equal, guard(ImportsItsRope())(*tensors), own(*tensors)))


@in_own_process
def test_hub_kernels_on_the_cpu(tmp_path):
    expected = decoded_logits(tiny())
    offloaded = accelerate.disk_offload(tiny(), tmp_path / "weights", execution_device="cpu")
    for name, model in {"loaded": tiny(), "offloaded": offloaded}.items():
        third_party.kernelize(model, tmp_path / name)
        assert_fails_on_the_cpu(model)
        assert_close(decoded_logits(guard(model)), expected)
        once = forwards(model)
        assert_same_forwards(guard(model), once)


@in_own_process
def test_constrained_generation_on_a_liger_model(tmp_path):
    assert_generates_under_a_constraint(third_party.ligered("auto", tiny(), tmp_path))


@in_own_process
def test_a_kernel_without_a_torch_version_is_refused_before_it_launches():
    layer = guard(third_party.liger().LigerDyT(8))
    with pytest.raises(RuntimeError, match=r"LigerDyT.*no torch version"):
        layer(torch.randn(2, 8))


@in_own_process
def test_an_unpatched_model_is_not_touched_and_no_kernel_package_is_imported(tmp_path):
    offloaded = accelerate.disk_offload(tiny(), tmp_path, execution_device="cpu")
    wrapped = accelerate.cpu_offload(tiny(), execution_device="cpu")
    hooked = wrapped.model.norm.forward
    wrapped.model.norm.forward = lambda x: hooked(x)
    custom = tiny()
    custom.model.norm.forward = functools.partial(lambda self, x: x, custom.model.norm)
    models = (tiny(), tiny("gpt2"), offloaded, wrapped, custom)
    for name in list(sys.modules):
        if name.partition(".")[0] in ("fla", "liger_kernel", "triton"):
            del sys.modules[name]
    for model in models:
        before, imported = forwards(model), set(sys.modules)
        assert_same_forwards(guard(model), before)
        assert set(sys.modules) == imported


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match="Expected a torch model, got PosixPath"):
        guard(Path("model"))
