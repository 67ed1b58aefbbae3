"""Packed and int8 weights on the CPU, against the model's own forward pass."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import constrained_gen as cg
from constrained_gen.engine import engine
from constrained_gen.kernels import cpu_linear
from constrained_gen.models import cpu_layers
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from tests.cases import SCHEMA
from tests.runtime.cases import family_model, text
from tests.simulated_devices import in_own_process

pytestmark = pytest.mark.skipif(
    not cpu_linear.can_pack(torch.nn.Linear(1, 1).weight), reason="needs x86 and oneDNN"
)
PROMPTS = [text(0, 300) + "a", text(0, 300) + "bc", "d"]


@pytest.fixture
def load(tokenizer, tmp_path):
    def by_name(family="llama", dtype="float32", **options):
        model = family_model(family, tokenizer, intermediate_size=64, **options)
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # norms begin as ones, and biases as zeros
                weight.data.normal_(float("norm" in name), 0.2)
        model.save_pretrained(tmp_path / family)
        return cg.LLM(tmp_path / family, tokenizer, device="cpu", dtype=dtype)

    return by_name


def adapter_of(model):
    return runner_for(inspect_model(model)).adapter


def assert_agrees(llm):
    ours, theirs = (
        llm.generate(PROMPTS, SCHEMA, max_new_tokens=40, fast=fast) for fast in (True, False)
    )
    assert [one.path for one in ours] == ["fast"] * 3
    assert [one.token_ids for one in ours] == [one.token_ids for one in theirs]
    return [one.token_ids for one in ours]


@pytest.mark.parametrize(
    ("family", "options", "is_fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("mistral", {"sliding_window": 20}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("llama", {"hidden_act": "relu"}, False),
        ("gemma", {}, False),
        ("phi3", {}, False),
    ],
)
def test_packed_weights_give_the_models_own_tokens(load, family, options, is_fused):
    llm = load(family, **options)
    assert_agrees(llm)
    adapter = adapter_of(llm.model)
    assert len(adapter.packed.by_ids) == 1 + 2 * (4 if is_fused or family == "phi3" else 7)
    assert isinstance(adapter.decoder.layers[0].forward, cpu_layers._LlamaLayer) == is_fused
    assert not any("forward" in vars(module) for module in llm.model.modules())


def test_packed_weights_follow_edits(load, tokenizer):
    llm = load()
    weight, before = llm.model.model.layers[0].mlp.down_proj.weight, assert_agrees(llm)
    weight.data.mul_(-3)
    assert assert_agrees(llm) != before
    weight.data.div_(-3)
    alone = cg.generate(llm.model, tokenizer, PROMPTS, SCHEMA, max_new_tokens=40)
    assert [one.token_ids for one in alone] == before
    with torch.no_grad():
        weight.copy_(weight.flip(0))  # which has the same checksum
    assert assert_agrees(llm) != before


def test_an_adapter_runs_beside_packed_weights(load):
    peft = pytest.importorskip("peft")
    llm = load()
    before = assert_agrees(llm)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=64)
    peft.inject_adapter_in_model(config, llm.model).eval()
    assert assert_agrees(llm) != before and adapter_of(llm.model).packed


def test_a_callers_own_model_is_not_copied(model):
    assert adapter_of(model).packed is None


def test_no_copy_is_made_without_room_and_doctor_says_so(load, monkeypatch):
    monkeypatch.setattr(cpu_layers, "available_memory", lambda: 100_000)
    llm = load()
    assert_agrees(llm)
    assert adapter_of(llm.model).packed is None
    assert "no room for a packed copy" in str(cg.doctor(llm.model, llm.tokenizer))


def test_the_copy_goes_with_the_cache(load):
    llm = load()
    llm.generate("a", max_new_tokens=2)
    packed = weakref.ref(adapter_of(llm.model).packed)
    llm.reset_cache()
    llm.close()
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize("has_room", [True, False])
def test_int8_gives_the_probabilities_of_torchaos_own_code(load, monkeypatch, has_room):
    pytest.importorskip("torchao")
    monkeypatch.setattr(cpu_layers, "available_memory", lambda: 10**9 * has_room)
    monkeypatch.setattr(cpu_linear, "has_vnni", lambda: True)
    llm = load(dtype="int8", initializer_range=0.1)
    assert cpu_linear.is_int8(llm.model.model.layers[0].mlp.up_proj.weight)
    assert bool(adapter_of(llm.model).packed) == has_room
    for prompt in PROMPTS[1:]:
        ids = llm.tokenizer(prompt, return_tensors="pt")["input_ids"]
        options = "Q", "W", "X"
        with torch.no_grad():
            rows = [
                torch.cat([ids, torch.tensor([[llm.tokenizer.vocab[one]]])], 1) for one in options
            ]
            steps = llm.model(torch.cat(rows)).logits[:, -2:].log_softmax(-1)
        scores = [
            step[0, row[0, -1]] + step[1, llm.tokenizer.eos_token_id]
            for step, row in zip(steps, rows, strict=True)
        ]
        expected = dict(zip(options, torch.stack(scores).softmax(0).tolist(), strict=True))
        allowed = 2e-3 if has_room else torch.finfo(torch.bfloat16).eps  # which that kernel takes
        assert dict(llm.rank(prompt, options)) == pytest.approx(expected, abs=allowed)


@pytest.mark.parametrize("tokens", [0, 1, 5, 49, 600])
@pytest.mark.parametrize("is_packed", [True, False])
def test_int8_products_keep_small_inputs_beside_an_outlier(tokens, is_packed):
    quantization = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 37)
    layer.weight.data[:, 0] = 0
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    x = torch.randn(1, tokens, 256)
    x[..., 0], x[:, 3:4] = 60, 0  # one byte would leave the others five values
    with torch.no_grad():
        expected = x.double() @ layer.weight.dequantize().double().T + layer.bias
        found = (cpu_linear.packed([layer]) if is_packed else cpu_linear.unpacked(layer))(x)
    torch.testing.assert_close(found, expected.float(), atol=0.015, rtol=0)


def test_products_come_in_few_shapes_since_onednn_keeps_memory_for_each():
    heights = set()

    def doubled(rows):
        heights.add(len(rows))
        return rows * 2

    for count in range(1025):
        x = torch.arange(count * 2.0).view(1, count, 2)
        assert torch.equal(cpu_linear._in_few_shapes(doubled, x), x * 2)
    assert len(heights) < 60


@in_own_process
def test_only_the_thread_that_computes_has_a_team_of_threads():
    from tests import toys

    def threads_after_a_product():
        torch.ones(500, 500).exp() @ torch.ones(500, 500)
        return psutil.Process().num_threads()

    torch.set_num_threads(3)
    tokenizer = toys.byte_level()
    llm, seen = cg.LLM(toys.tiny_model(tokenizer), tokenizer), []
    with llm, ThreadPoolExecutor(1) as pool:
        for run in (lambda work: work(), lambda work: pool.submit(work).result()):
            run(lambda: llm.generate("a", max_new_tokens=2))
            with_team = run(threads_after_a_product)
            run(lambda: llm.generate("b", max_new_tokens=2))
            llm._engine.driver._thread.submit(int).result()
            seen.append(with_team - psutil.Process().num_threads())
    assert min(seen) >= 2


def test_the_thread_that_prepares_an_async_call_ends_its_team(model, tokenizer, monkeypatch):
    events, inspect = [], engine.inspect_model

    def noting(model):
        events.append(("load", threading.get_ident()))
        return inspect(model)

    with cg.LLM(model, tokenizer) as llm:
        monkeypatch.setattr(engine, "inspect_model", noting)
        monkeypatch.setattr(
            engine, "end_openmp_team", lambda: events.append(("end", threading.get_ident()))
        )
        asyncio.run(llm.agenerate("a", max_new_tokens=2))
    thread = events[0][1]
    assert events == [("load", thread), ("end", thread)] and thread != threading.get_ident()
