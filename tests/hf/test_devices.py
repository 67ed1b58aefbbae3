"""A compiled static cache on the GPU, and memory that does not grow."""

import gc
import weakref

import pytest
import torch
from transformers import CompileConfig

import constrained_gen as cg
from benchmarks import memory
from tests import cases, toys
from tests.cases import PATTERN, PROMPTS, judge

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.slow
def test_a_compiled_static_cache(tokenizer, device):
    model = toys.tiny_model(tokenizer).to(device)
    # transformers takes the same path with this backend, which compiles in a few seconds.
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    constraint = cg.regex(PATTERN, tokenizer)
    for budget in (None, constraint.min_tokens + 3):
        options = {"logits_processor": [constraint.logits_processor(budget)], "max_new_tokens": 40}
        expected = cases.texts(model, tokenizer, PROMPTS, **options)
        options |= {"cache_implementation": "static", "compile_config": config}
        for _ in range(2):
            assert cases.texts(model, tokenizer, PROMPTS, **options) == expected
        for text in expected:
            judge(PATTERN, text)
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.slow
def test_no_tensor_is_left_behind(tokenizer, device, monkeypatch):
    def in_use(device):
        gc.collect()
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return tensors, torch.cuda.memory_allocated() if device.type == "cuda" else 0

    monkeypatch.setattr(memory, "in_use", in_use)
    monkeypatch.setattr(memory, "READINGS", 2)
    for run, count in ((memory.over_schemas, 140), (memory.over_calls, 10)):
        first, last = run(tokenizer, torch.device(device), count)
        assert last == first


@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
@pytest.mark.slow
def test_old_grammars_are_let_go(tokenizer, engine):
    def use(number):
        constraint = cg.regex(f"{number}[a-z]+", tokenizer, engine=engine)
        toys.allowed_after(constraint.logits_processor(12), [], len(tokenizer))
        return weakref.ref(constraint._compiled._backend)

    first, *_ = map(use, range(150))
    gc.collect()
    assert first() is None
