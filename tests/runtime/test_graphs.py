"""Buckets and graphs. Without a GPU the recording is simulated: a replay runs the function."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

import constrained_gen as cg
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.models.kv_cache import Store, bucket
from constrained_gen.runtime import buckets, graphs, loop, passes
from tests import toys
from tests.cases import PROMPTS, SCHEMA
from tests.runtime.test_parity import FAMILIES, NESTED, family_model

OPTIONS = {"max_new_tokens": 110}


class Simulated:
    """As with a real graph, inputs are read where they were, and the output is overwritten."""

    recorded, failure = 0, None

    def __init__(self, device):
        pass

    def record(self, function):
        Simulated.recorded += 1
        if Simulated.failure and Simulated.recorded > 2:
            raise Simulated.failure
        output = function()
        return lambda: output.copy_(function())


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr(buckets, "Recorder", Simulated)
    monkeypatch.setattr(buckets, "_memory", lambda device: 2**30)
    monkeypatch.setattr(buckets, "_SHORTEST", 32)
    monkeypatch.setattr(buckets, "_ROOMY", 32)
    monkeypatch.setitem(passes._FREE_TOKENS, "cpu", 256)
    monkeypatch.setattr(loop, "_passes", graphs.GraphPasses)
    monkeypatch.setattr(Simulated, "recorded", 0)
    return Simulated


def agrees(model, tokenizer, prompts):
    ours = cg.generate(model, tokenizer, prompts, NESTED, **OPTIONS)
    stock = cg.generate(model, tokenizer, prompts, NESTED, fast=False, **OPTIONS)
    return ours == stock and ours[0].path == "fast"


def test_bucket_sizes():
    assert sorted({bucket(size) for size in range(1, 25)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert all(size <= bucket(size) <= 1.5 * size for size in range(1, 3000))


def test_buckets_grow_and_are_reused(simulated, tokenizer):
    model, prompts = toys.tiny_model(tokenizer), [*PROMPTS, "a", "b"]
    assert agrees(model, tokenizer, prompts)
    recorded = simulated.recorded
    assert len(buckets.shelf_of(model)._idle) > 1
    assert agrees(model, tokenizer, prompts) and simulated.recorded == recorded
    assert agrees(model, tokenizer, [*prompts[::-1], "c"])


def test_what_is_kept_is_bounded_and_goes_with_the_model(simulated, monkeypatch, tokenizer):
    model = toys.tiny_model(tokenizer)
    monkeypatch.setattr(buckets, "_memory", lambda device: 8 * 400_000)
    for rows in (1, 2, 3, 4, 6, 24):
        cg.generate(model, tokenizer, ["a"] * rows, SCHEMA, max_new_tokens=40)
        assert 0 < sum(one.bytes for one in buckets.shelf_of(model)._idle) <= 400_000
    shelf = weakref.ref(buckets.shelf_of(model))
    del model
    gc.collect()
    assert shelf() is None


def test_replaced_weights_get_new_graphs(simulated, tokenizer):
    model = toys.tiny_model(tokenizer)
    shelf = buckets.shelf_of(model)
    model.model.layers[0].mlp = toys.tiny_model(tokenizer, seed=1).model.layers[0].mlp
    assert agrees(model, tokenizer, PROMPTS) and buckets.shelf_of(model) is not shelf


def test_moving_the_weights_frees_what_was_kept(simulated, tokenizer):
    model = toys.tiny_model(tokenizer)
    cg.generate(model, tokenizer, "a", SCHEMA, max_new_tokens=40)
    shelf = buckets.shelf_of(model)
    assert shelf._idle
    model.double()
    assert not shelf._idle


def test_a_failed_recording_costs_only_speed(simulated, monkeypatch, tokenizer):
    model = toys.tiny_model(tokenizer)
    monkeypatch.setattr(simulated, "failure", torch.cuda.OutOfMemoryError())
    assert agrees(model, tokenizer, PROMPTS) and not buckets.shelf_of(model).broken
    monkeypatch.setattr(simulated, "failure", RuntimeError("not capturable"))
    with pytest.warns(UserWarning, match="without CUDA graphs.*not capturable"):
        assert agrees(model, tokenizer, PROMPTS)
    recorded = simulated.recorded
    assert agrees(model, tokenizer, PROMPTS) and simulated.recorded == recorded


@pytest.mark.parametrize("most", [0, 300])
def test_without_our_kernel_a_large_cache_goes_on_without_graphs(
    simulated, monkeypatch, tokenizer, most
):
    monkeypatch.setattr(buckets, "_MOST_WITHOUT_KERNEL", most)
    assert agrees(toys.tiny_model(tokenizer), tokenizer, PROMPTS)
    assert bool(simulated.recorded) == bool(most)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pass_never_reads_a_tensor(tokenizer, family):
    """A graph could not record that. Fake tensors raise on it."""
    twin = ModelAdapter(family_model(family, tokenizer))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        store = Store([(torch.zeros(3, 2, 32, 8), torch.zeros(3, 2, 32, 8)) for _ in range(2)])
        logits = twin(store, torch.zeros(3, 3, 4, dtype=torch.long), 32)
    assert logits.shape == (12, len(tokenizer) + 9)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:This model decodes without")
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(tokenizer, family):
    model = family_model(family, tokenizer).cuda()
    assert agrees(model, tokenizer, PROMPTS) and agrees(model, tokenizer, PROMPTS[::-1])
    assert buckets.shelf_of(model)._idle
    options = {"do_sample": True, "repetition_penalty": 1.1, **OPTIONS}
    sampled = cg.generate(model.bfloat16(), tokenizer, PROMPTS, NESTED, **options)
    assert all(result.error is None and result.path == "fast" for result in sampled)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:This model decodes without")
def test_graphs_outlive_torch_compile_other_graphs_and_streams(tokenizer):
    """Each of the first two frees cuBLAS's workspaces, which only wide layers use."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64, "attention_bias": True}
    model, other = (
        family_model("llama", tokenizer, **sizes, initializer_range=0.02).cuda().bfloat16()
        for _ in range(2)
    )

    def run(model):
        return cg.generate(model, tokenizer, PROMPTS, NESTED, **OPTIONS)

    expected = run(other)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert run(other) == run(model) == expected
    del other
    gc.collect()
    torch.cuda.empty_cache()
    assert run(model) == expected

    def on_its_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run(model)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(on_its_own_stream, range(6))) == [expected] * 6


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:This model decodes without")
@pytest.mark.parametrize("kernel", [True, False])
def test_long_texts_on_a_gpu(monkeypatch, tokenizer, kernel):
    monkeypatch.setattr(buckets, "kernel_works", lambda *given: kernel)
    model = family_model("llama", tokenizer).cuda()
    assert agrees(model, tokenizer, ["yes no " * 170, "a"])
    prompt = tokenizer.decode(tokenizer.encode("1 a" * 1000, add_special_tokens=False)[:1000])
    assert agrees(model, tokenizer, [prompt, "b"])
    assert max(one.capacity for one in buckets.shelf_of(model)._idle) > 1024
