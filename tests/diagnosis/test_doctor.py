import functools
import re

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import constrained_gen as cg
from constrained_gen.cli.main import main
from tests import toys
from tests.kernels import simulated_triton, third_party
from tests.kernels.models import assert_same_forwards, forwards, split_map, tiny
from tests.simulated_devices import SIM0, SIM1, in_own_process, with_simulated_devices


@functools.cache
def tokenizer():
    return toys.byte_level(size=300)


def healthy(**overrides):
    return tiny(**{"vocab_size": 300, "eos_token_id": tokenizer().eos_token_id, **overrides})


def problems(model, topic):
    report = cg.doctor(model, tokenizer())
    found = [finding for finding in report.findings if finding.level != "ok"]
    assert all(finding.remedy for finding in found)
    assert report.ok == all(finding.level == "warning" for finding in found)
    return "\n".join(str(finding) for finding in found if finding.topic == topic)


def test_a_healthy_model():
    model = healthy()
    report = cg.doctor(model, tokenizer())
    assert report.ok
    assert [finding.message for finding in report.findings[:5]] == [
        "The tokenizer has 300 ids and the head 300 logits.",
        "Generation stops at [1].",
        "On cpu: the whole model.",
        "No fused kernels are patched in.",
        "The model takes the fast path. It runs on torch's kernels.",
    ]
    assert report.findings[5].message.startswith("It computes in float32 on ")
    assert {finding.topic for finding in report.findings[6:]} <= {"speed"}
    cg.kernels.patch(model)
    text = str(cg.doctor(model, tokenizer()))
    assert "Patched in by cg.kernels.patch: 2 × RoPE, 2 × SwiGLU, 5 × RMSNorm." in text
    assert "agree with torch" in text


def test_the_reason_for_a_fallback():
    assert "Reason: training mode; call model.eval()." in problems(healthy().train(), "path")
    assert "Reason: a context of under" in problems(healthy(max_position_embeddings=9), "path")


def test_vocabulary_sizes():
    assert "resize_token_embeddings(300)" in problems(healthy(vocab_size=290), "vocabulary")
    assert "ban the 20 without a token" in str(cg.doctor(healthy(vocab_size=320), tokenizer()))
    narrow_head = healthy()
    narrow_head.lm_head = torch.nn.Linear(64, 290)
    assert problems(narrow_head, "vocabulary").startswith("warning")
    padded = healthy()
    padded.generation_config.pad_token_id = 300
    assert "pad id 300" in problems(padded, "vocabulary")


@pytest.mark.parametrize(
    ("stops", "named", "level", "words"),
    [
        (7, 7, "error", "eos_token_id = [7, 1]"),
        (None, None, "error", "stops at nothing"),
        (900, 1, "error", "[900] lie beyond"),
        ([1, 900], 1, "warning", "[900] lie beyond"),
        (1, [1, 9], "warning", "names the EOS ids [9]"),
    ],
)
def test_eos_disagreements(stops, named, level, words):
    model = healthy()
    model.generation_config.eos_token_id, model.config.eos_token_id = stops, named
    found = problems(model, "eos")
    assert found.startswith(level)
    assert words in found


@with_simulated_devices
def test_placement():
    layers = {f"model.layers.{index}": SIM0 if index < 3 else SIM1 for index in range(4)}
    spread = accelerate.dispatch_model(
        healthy(num_hidden_layers=4), {**split_map(SIM0, "cpu"), **layers}, main_device=SIM0
    )
    text = str(cg.doctor(spread, tokenizer()))
    assert "On sim:0: model.embed_tokens, model.layers.0-2." in text
    assert "On sim:1: model.layers.3." in text
    assert "On sim:0 (offloaded): model.norm, lm_head." in text
    assert not problems(spread, "placement")
    assert not problems(accelerate.cpu_offload_with_hook(healthy(), SIM1)[0], "placement")

    by_hand = healthy()
    by_hand.model.layers[1].to(SIM1)
    assert "no hook moves tensors" in problems(by_hand, "placement")
    assert "No hook brings the weights" in problems(healthy().to("meta"), "placement")
    flash = healthy()
    flash.config._attn_implementation = "flash_attention_2"
    assert "set_attn_implementation" in problems(flash, "placement")


@in_own_process
def test_it_names_liger_without_launching_or_changing_anything():
    model, wrapped, subclassed, geglu = (healthy() for _ in range(4))
    third_party.apply_liger(model)
    launches, before = simulated_triton.record_launches(), forwards(model)
    text = str(cg.doctor(model, tokenizer()))
    assert "by Liger: 2 × apply_rotary_pos_emb, 2 × LigerSwiGLUMLP, 5 × LigerRMSNorm." in text
    assert "cannot run on cpu" in problems(model, "kernels")
    assert_same_forwards(model, before)

    report = cg.doctor(cg.kernels.guard(model), tokenizer())
    assert report.ok
    assert "5 × LigerRMSNorm" in str(report)
    assert "are guarded" in str(report)

    fused = third_party.apply_liger(wrapped).model.norm.forward
    wrapped.model.norm.forward = functools.wraps(fused)(lambda x: fused(x))
    assert "cannot get at the kernels of model.norm" in problems(wrapped, "kernels")

    class Subclassed(type(subclassed.model.layers[0].self_attn)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    subclassed.model.layers[0].self_attn.__class__ = Subclassed
    assert "get at the kernels of model.layers.0.self_attn," in problems(subclassed, "kernels")

    mlp = geglu.model.layers[0].mlp
    mlp.forward = third_party.liger().LigerGEGLUMLP.forward.__get__(mlp)
    assert "LigerGEGLUMLP from Liger disagrees" in problems(geglu, "agreement")
    assert not launches


@in_own_process
def test_it_finds_weights_that_a_patch_has_lost(tmp_path):
    healthy().save_pretrained(tmp_path)
    biased = tiny("llama", mlp_bias=True)
    for make in (healthy, functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path)):
        found = problems(third_party.lose_weights(make(), mlps=False), "weights")
        assert "weights of model.layers.0.input_layernorm, model.layers.1.input_layernorm," in found
        found = problems(third_party.lose_weights(make(), norms=False), "weights")
        assert "weights of model.layers.0.mlp, model.layers.1.mlp," in found

    # Liger's class has no biases, so loading drops them.
    found = problems(third_party.ligered("class", biased, tmp_path / "biased"), "weights")
    assert "model.layers.0.mlp" in found

    tuned = third_party.ligered("class", healthy(), tmp_path / "tuned")
    for weight in tuned.parameters():
        weight.data += torch.randn_like(weight) * 0.01
    assert not problems(tuned, "weights")
    assert not problems(AutoModelForCausalLM.from_config(tuned.config), "weights")


def test_the_command(tmp_path, capsys):
    tokenizer().save_pretrained(tmp_path)
    healthy(model_type="llama").save_pretrained(tmp_path)
    assert main(["doctor", str(tmp_path), "--device", "cpu"]) == 0
    assert "On cpu: the whole model." in capsys.readouterr().out
    healthy(model_type="llama", vocab_size=290).save_pretrained(tmp_path)
    assert main(["doctor", str(tmp_path), "--device", "cpu"]) == 1
    assert "Remedy: " in capsys.readouterr().out


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="Expected a torch model"):
        cg.doctor(tokenizer(), healthy())
    with pytest.raises(TypeError, match="Expected a transformers tokenizer"):
        cg.doctor(healthy(), "gpt2")


@pytest.mark.parametrize(
    ("dtype", "is_native", "advice"),
    [
        (torch.float32, True, 'dtype="bfloat16" would be faster'),
        (torch.float32, False, 'dtype="int8" would be faster'),
        (torch.bfloat16, False, 'emulates bfloat16, which is slow.\n.*dtype="float32"'),
        (torch.float16, True, 'emulates float16, which is slow.\n.*dtype="bfloat16"'),
    ],
)
def test_it_names_a_faster_dtype(monkeypatch, dtype, is_native, advice):
    monkeypatch.setattr("constrained_gen.models.devices._cpu_has_bfloat16", lambda: is_native)
    monkeypatch.setattr("constrained_gen.diagnosis.hardware.has_vnni", lambda: True)
    assert re.search(advice, str(cg.doctor(healthy().to(dtype), tokenizer())))


def test_it_names_a_faster_device(monkeypatch):
    monkeypatch.setattr("constrained_gen.diagnosis.hardware.accelerator_type", lambda: "xpu")
    assert 'Load the model with device="xpu"' in problems(healthy(), "speed")
