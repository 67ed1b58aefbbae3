"""The device and dtype that a model's name is loaded in. GPUs and instruction sets are mocked."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import constrained_gen as cg
from constrained_gen.models import devices
from tests import toys
from tests.cases import SCHEMA

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GB = 10**9


@pytest.fixture
def saved(tokenizer, tmp_path):
    def save(dtype, model=None):
        (model or toys.tiny_model(tokenizer)).to(dtype).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return tmp_path

    return save


def best_dtype(device, stored, family="llama", parameters=10**6):
    config = AutoConfig.for_model(family, dtype=stored)
    return devices.best_dtype(config, torch.device(device), lambda: parameters)


@pytest.mark.parametrize(
    ("stored", "is_native", "loaded"),
    [(BF16, True, BF16), (BF16, False, FP32), (FP16, True, FP32), (FP32, True, FP32)],
)
def test_a_cpu_gets_bfloat16_if_it_has_it_and_nothing_is_lost(
    saved, monkeypatch, stored, is_native, loaded
):
    monkeypatch.setattr(devices, "_cpu_has_bfloat16", lambda: is_native)
    assert cg.LLM(saved(stored), device="cpu").model.dtype == loaded


def test_weights_stay_narrow_where_float32_would_not_fit(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(devices, "free_memory", lambda device: 24 * GB)
    assert [best_dtype("cpu", BF16, parameters=size * GB) for size in (3, 8)] == [FP32, BF16]


@pytest.mark.parametrize(
    ("capability", "family", "stored", "loaded"),
    [
        ((7, 5), "llama", BF16, FP16),
        ((7, 5), "gemma3_text", BF16, BF16),
        ((7, 5), "llama", FP32, FP32),
        ((8, 6), "llama", BF16, BF16),
        ((8, 6), "llama", FP16, FP16),
    ],
)
def test_nvidia_cards(monkeypatch, capability, family, stored, loaded):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert best_dtype("cuda", stored, family) == loaded


@pytest.mark.parametrize(("name", "loaded"), [("gfx1030", FP16), ("gfx942:xnack-", BF16)])
def test_amd_cards(monkeypatch, name, loaded):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card = SimpleNamespace(gcnArchName=name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert best_dtype("cuda", BF16) == loaded


@pytest.mark.parametrize(("scale", "loaded"), [(1, FP16), (1e4, BF16)])
def test_a_model_that_overflows_float16_keeps_its_range(
    saved, tokenizer, monkeypatch, scale, loaded
):
    model = toys.tiny_model(tokenizer)
    model.model.layers[0].mlp.up_proj.weight.data *= scale
    monkeypatch.setattr(devices, "best_dtype", lambda *_: FP16)  # as on a T4
    assert cg.LLM(saved(BF16, model), device="cpu").model.dtype == loaded


def test_a_mac_gets_its_gpu_for_a_model_that_fits(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 21 * GB)
    counts = lambda: 8 * GB, lambda: 14 * GB, None
    assert [devices.best_device(BF16, one).type for one in counts] == ["mps", "cpu", "cpu"]
    for is_new, loaded in (True, BF16), (False, FP16):
        monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_, new=is_new: new)
        assert best_dtype("mps", BF16) == loaded


@pytest.mark.parametrize("dtype", ["float16", torch.float16])
def test_a_dtype_that_is_asked_for(saved, dtype):
    llm = cg.LLM(saved(FP32), device="cpu", dtype=dtype)
    assert llm.model.dtype == FP16 and llm.generate("a", max_new_tokens=2).path == "fast"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dtype": "fp8"}, "one of auto, float32, bfloat16, float16, int8; got 'fp8'"),
        ({"dtype": torch.int32}, "dtype must be one of"),
        *(({"device": one}, f"no device {one} here") for one in ("gpu", "cuda:99", "hpu", "xla")),
    ],
)
def test_what_cannot_be_loaded_is_refused(saved, given, message):
    with pytest.raises(ValueError, match=message):
        cg.LLM(saved(FP32), **given)


def test_a_loaded_model_takes_no_dtype(model, tokenizer):
    assert cg.LLM(model, tokenizer, device="auto", dtype="auto").model is model
    with pytest.raises(TypeError, match="dtype applies to a model's name"):
        cg.LLM(model, tokenizer, dtype="bfloat16")


def test_int8_is_refused_where_it_would_change_nothing(saved, tokenizer, monkeypatch):
    pytest.importorskip("torchao")
    config = AutoConfig.for_model("gpt2", n_embd=32, n_layer=1, n_head=2, vocab_size=len(tokenizer))
    folder = saved(FP32, AutoModelForCausalLM.from_config(config))
    with pytest.raises(ValueError, match=r"has no nn\.Linear layers"):
        cg.LLM(folder, dtype="int8")
    monkeypatch.setattr("constrained_gen.models.quantization.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="int8 weights need torchao"):
        cg.LLM(folder, dtype="int8")
    config.quantization_config = {"quant_method": "gptq"}
    config.save_pretrained(folder)
    with pytest.raises(ValueError, match="quantized with gptq already"):
        cg.LLM(folder, dtype="int8")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "is_fast", "computed"),
    [("auto", True, BF16), ("auto", False, FP16), ("int8", True, BF16)],
)
def test_on_a_gpu(saved, monkeypatch, dtype, is_fast, computed):
    if dtype == "int8":
        pytest.importorskip("torchao")
    monkeypatch.setattr(devices, "is_fast_in", lambda _, kind: is_fast or kind != BF16)
    llm = cg.LLM(saved(BF16), dtype=dtype)
    assert (llm.model.device.type, llm.model.dtype) == ("cuda", computed)
    result = llm.generate("a" * 200, SCHEMA, max_new_tokens=60)
    jsonschema.validate(json.loads(result.text), SCHEMA)
    report = str(cg.doctor(llm.model, llm.tokenizer))
    assert result.path == "fast" and "It runs on our Triton kernels" in report
    assert torch.cuda.get_device_name() in report
    beams = {"max_new_tokens": 6, "do_sample": True, "temperature": 3.0, "num_beams": 2}
    first, again, other = (llm.generate("a", seed=seed, **beams).text for seed in (1, 1, 2))
    assert first == again != other
