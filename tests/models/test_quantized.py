"""A quantized checkpoint loads by name onto its device, and takes the fast path."""

from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

import constrained_gen as cg
from benchmarks.census import PROMPTS, byte_tokenizer
from benchmarks.harness.architectures import small_model
from constrained_gen.models import quantization
from constrained_gen.runtime import comparison
from tests.masks.cases import DEVICES
from tests.models.quantized import FORMATS, save_bitsandbytes, save_by_layer
from tests.models.test_as_users_have_it import adapted, lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This model")]
BITSANDBYTES = {
    "nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    },
    "int8-no-outliers": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    "int8": {"load_in_8bit": True},
}
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
IDS = torch.arange(5, 40)[None]


def dense_model():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    return small_model("llama", num_hidden_layers=2, **sizes).bfloat16()


def saved(name, folder, **settings):
    if name in BITSANDBYTES:
        pytest.importorskip("bitsandbytes")
        save_bitsandbytes(dense_model(), folder, **BITSANDBYTES[name])
    else:
        quantize, own = FORMATS[name]
        save_by_layer(dense_model(), folder, quantize, own | settings)
    byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def checked(folder, device, dense=None):
    """The loaded model. Its logits are near `dense`'s, and the runtime's are near its own."""
    with cg.LLM(folder, byte_tokenizer(), device=device) as llm:
        results = llm.generate(PROMPTS, None, max_new_tokens=10, logprobs=True)
        model, target = llm.model, torch.empty(0, device=device).device
    assert (results[0].path, results[0].path_reason) == ("fast", None)
    assert {one.device for one in model.parameters()} == {target}
    expected = (dense or dense_model())(IDS).logits.float()
    found = model(IDS.to(device)).logits.float().cpu()
    # Random weights in four bits are off by 0.4, and unrelated ones by 1.4.
    assert (found - expected).norm() < 0.6 * expected.norm()
    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([*byte_tokenizer().encode(prompt), *result.token_ids], device=device)
        count = len(result.token_ids)
        own = model(ids[None]).logits[0, -count - 1 : -1].float().log_softmax(-1)
        errors += own.gather(1, ids[-count:, None])[:, 0].cpu() - torch.tensor(result.logprobs)
    assert torch.stack(errors).abs().mean() < 0.3
    return model


def weight_type(model):
    return model.model.layers[0].mlp.up_proj.weight.dtype


def has_fp8(device):
    return device != "cpu" and torch.cuda.get_device_capability() >= (8, 9)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("compressed")])
@pytest.mark.parametrize("device", DEVICES)
def test_compressed_tensors(name, device, tmp_path):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers", "5.17")
    model = checked(saved(name, tmp_path), device)
    stays = name == "compressed-fp8" and has_fp8(device)
    assert weight_type(model) == (torch.float8_e4m3fn if stays else model.dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_in_blocks(device, tmp_path):
    pytest.importorskip("transformers", "5.17")
    if has_fp8(device) and find_spec("kernels") is None:
        with pytest.raises(ImportError, match="pip install kernels"):
            cg.LLM(saved("fp8", tmp_path), device=device)
        pytest.skip("needs kernels, and the Hub")
    model = checked(saved("fp8", tmp_path), device)
    assert weight_type(model) == (torch.float8_e4m3fn if has_fp8(device) else model.dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_gptq(device, tmp_path):
    if not (find_spec("gptqmodel") and find_spec("optimum")):
        pytest.skip("needs gptqmodel and optimum")
    # The kernels that it would choose take minutes to compile.
    checked(saved("gptq", tmp_path, backend="torch" if device == "cpu" else "triton"), device)


@pytest.mark.parametrize(
    "device", [*DEVICES, pytest.param("cuda:1", marks=[pytest.mark.gpu, TWO_GPUS])]
)
def test_an_adapter_on_a_quantized_base(device, tmp_path):
    tuned = adapted(dense_model(), lora(lora_alpha=32))
    tuned.peft_config["default"].base_model_name_or_path = str(saved("nf4", tmp_path))
    tuned.save_pretrained(tmp_path / "adapter")
    checked(tmp_path / "adapter", device, tuned)


@pytest.mark.parametrize(
    ("name", "package"),
    [
        *(("nf4", "bitsandbytes"), ("gptq", "gptqmodel"), ("gptq", "optimum")),
        *(("compressed-w4a16", "compressed-tensors"), ("fp8", "accelerate")),
    ],
)
def test_a_missing_package_is_named(name, package, tmp_path, monkeypatch):
    missing = package.replace("-", "_")
    monkeypatch.setattr(quantization, "find_spec", lambda one: None if one == missing else one)
    with pytest.raises(ImportError, match=f"quantized with .* Run pip install {package}\\.$"):
        cg.LLM(saved(name, tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("name", "error", "path"), [("int8", 0.3, "fast"), ("int8", 1, "stock"), ("nf4", 0.3, "stock")]
)
def test_the_check_allows_for_inputs_in_8_bits(name, error, path, tmp_path, monkeypatch):
    def noisy(*given, own=comparison._paged_logits):
        positions, logits = own(*given)
        return positions, logits + error * logits.std(0) * torch.randn_like(logits)

    monkeypatch.setattr(comparison, "_paged_logits", noisy)
    with cg.LLM(saved(name, tmp_path), device="cpu") as llm:
        assert llm.generate("a", max_new_tokens=1).path == path


@pytest.mark.parametrize("name", BITSANDBYTES)
@pytest.mark.parametrize("device", DEVICES)
def test_bitsandbytes(name, device, tmp_path):
    # The search for outliers waits for the GPU, which a graph cannot do.
    has_no_graphs = name == "int8" and device != "cpu"
    with pytest.warns(match="without CUDA graphs") if has_no_graphs else nullcontext():
        model = checked(saved(name, tmp_path), device)
    assert weight_type(model).itemsize == 1
