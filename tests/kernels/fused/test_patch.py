import copy
import pickle
import sys

import accelerate
import pytest
import torch
from transformers.activations import ACT2FN

from constrained_gen.kernels import guard, patch, unpatch
from constrained_gen.kernels.patching import Launcher
from tests.kernels import simulated_triton, third_party
from tests.kernels.fused.parity import assert_parity
from tests.kernels.models import IDS, assert_close, assert_same_forwards, forwards, logits, tiny
from tests.simulated_devices import SIM0, in_own_process, with_simulated_devices

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"]


@with_simulated_devices
def test_each_kernel_matches_its_formula():
    simulated_triton.install()
    assert_parity(Launcher.for_this_machine(), SIM0, torch.float32, 1e-5)


@with_simulated_devices
def test_every_family_runs_on_our_kernels_and_keeps_its_logits():
    launches = simulated_triton.install()
    for model_type in FAMILIES:
        model = tiny(model_type, num_hidden_layers=1)
        expected = logits(model)
        report = patch(model)
        assert not report.rejected and not report.unknown, model_type
        gated = "GeGLU" if "gemma" in model_type else "SwiGLU"
        assert set(report.patched.values()) == {"RMSNorm", gated, "RoPE"}

        launches.clear()
        assert torch.equal(logits(model), expected)
        assert not launches
        assert_close(logits(model.to(SIM0), SIM0), expected, 1e-5)
        assert len(launches) == len(report.patched)


@with_simulated_devices
def test_torch_takes_the_calls_that_a_kernel_would_get_wrong():
    launches = simulated_triton.install()
    model = tiny(num_hidden_layers=1).to(SIM0)
    patch(model)
    launches.clear()
    assert model(IDS.to(SIM0)).logits.grad_fn is not None
    assert not launches

    mlp, seen = model.model.layers[0].mlp, []
    x = torch.randn(2, 64).to(SIM0)
    with torch.no_grad():
        assert model.model.norm(x[:0]).shape == (0, 64)
        assert model.model.norm(hidden_states=x).shape == (2, 64)
        with mlp.act_fn.register_forward_hook(lambda *args: seen.append(args)):
            mlp(x)
        mlp.act_fn = torch.nn.ReLU()
        assert torch.equal(mlp(x), type(mlp).forward(mlp, x))
    assert len(seen) == 1
    assert not launches


@with_simulated_devices
def test_a_faulty_kernel_is_left_out_with_a_warning():
    simulated_triton.install()
    from constrained_gen.kernels import triton_ops

    def crash(*args):
        raise RuntimeError("no such instruction")

    right = triton_ops.rms_norm
    triton_ops.rms_norm = lambda x, weight, eps, *rest: right(x, weight, eps * 10, *rest)
    triton_ops.gated = crash
    model = tiny()
    expected = logits(model)
    with pytest.warns(UserWarning) as caught:
        report = patch(model.to(SIM0))
    assert ["disagrees" in str(w.message) for w in caught].count(True) == 1
    assert ["no such instruction" in str(w.message) for w in caught].count(True) == 1
    assert set(report.patched.values()) == {"RoPE"}
    assert len(report.rejected) == 7
    assert_close(logits(model, SIM0), expected)


def test_a_module_that_computes_something_else_is_left_out(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x * self.weight)
    with pytest.warns(UserWarning, match="RMSNorm for LlamaRMSNorm: it disagrees"):
        report = patch(model)
    assert set(report.patched.values()) == {"SwiGLU", "RoPE"}


def test_unknown_modules_are_left_alone_and_listed():
    model = tiny("llama")
    first, second = model.model.layers
    first.mlp.act_fn = ACT2FN["relu"]
    first.input_layernorm.forward = lambda x: x
    second.input_layernorm.__class__ = type("Mine", (type(model.model.norm),), {})
    report = patch(model)
    assert report.unknown == {
        "model.layers.0.mlp": "LlamaMLP: no kernel for the activation ReLU",
        "model.layers.0.mlp.act_fn": "ReLU: not a known class",
        "model.layers.0.input_layernorm": "LlamaRMSNorm: it has been given a custom forward",
        "model.layers.1.input_layernorm": "Mine: not a known class",
    }
    assert "Left alone: 1 × Mine" in str(report)

    other = tiny("gpt2")
    before, report = forwards(other), patch(other)
    assert not report.patched
    assert "transformer.ln_f" in report.unknown
    assert_same_forwards(other, before)


def test_patch_changes_one_instance_and_unpatch_undoes_it():
    model, other = tiny(), tiny()
    modeling = sys.modules[type(model).__module__]
    names, before, others = dict(vars(modeling)), forwards(model), forwards(other)
    weights, expected = dict(model.state_dict(keep_vars=True)), logits(model)
    random_state = torch.get_rng_state()

    assert patch(model).patched == patch(model).patched
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(vars(modeling)[name] is value for name, value in names.items())
    assert_same_forwards(other, others)
    after = model.state_dict(keep_vars=True)
    assert after.keys() == weights.keys() and all(after[key] is weights[key] for key in after)
    patched = forwards(model)
    assert_same_forwards(guard(model), patched)

    clone = copy.deepcopy(model)
    unpatch(clone)
    assert "forward" not in vars(clone.model.norm)
    assert_same_forwards(model, patched)
    assert torch.equal(logits(clone), expected)
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 64)
    assert torch.equal(pickle.loads(pickle.dumps(mlp))(x), mlp(x))

    unpatch(model)
    unpatch(model)
    assert_same_forwards(model, before)


@pytest.mark.parametrize("hooks_first", [True, False])
def test_accelerate_hooks_survive(hooks_first, tmp_path):
    model = tiny()
    expected = logits(model)
    steps = [lambda: accelerate.disk_offload(model, tmp_path, "cpu"), lambda: patch(model)]
    for step in steps if hooks_first else reversed(steps):
        step()
    assert torch.equal(logits(model), expected)
    unpatch(model)
    assert torch.equal(logits(model), expected)
    assert model.model.norm._old_forward.__func__ is type(model.model.norm).forward


def test_gradients_are_those_of_the_unpatched_model():
    original, model = tiny(), tiny()
    patch(model)
    for each in (original, model):
        each(IDS, labels=IDS).loss.backward()
    for own, expected in zip(model.parameters(), original.parameters(), strict=True):
        assert_close(own.grad, expected.grad)


@pytest.mark.extended
@in_own_process
def test_a_patched_model_compiles_into_one_graph_beside_liger():
    model = tiny(num_hidden_layers=1)
    expected = logits(model)
    third_party.apply_liger(model)
    ligers = forwards(model)
    assert len(patch(model).patched) == 5
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True)), expected)

    # With a graph break, the copy of attention's forward is compiled as a frame of its own.
    for layer in model.model.layers:
        layer.self_attn.v_proj.forward = torch.compiler.disable(layer.self_attn.v_proj.forward)
    torch.compiler.reset()
    assert_close(logits(torch.compile(model, backend="eager")), expected)
    for layer in model.model.layers:
        del layer.self_attn.v_proj.forward

    unpatch(model)
    assert vars(model.model.norm)["forward"] == ligers["model.norm"][0]["forward"]
