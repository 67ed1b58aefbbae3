"""The runtime with our kernels and CUDA graphs."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels.patching import Launcher
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from tests.cases import PROMPTS
from tests.runtime.cases import KINDS, NESTED, both, family_model, model_of_kind, one_by_one, text

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:This model")]
OPTIONS = {"max_new_tokens": 90}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache(tokenizer, kind):
    model = model_of_kind(kind, tokenizer).cuda()
    prompts = [text(0, 700) + text(n, 100 * n) for n in range(1, 4)] + PROMPTS
    expected = one_by_one(model, tokenizer, prompts, NESTED, **OPTIONS)
    # So many rows take turns, and each call has another cache under the same graphs.
    for copies in (1, 15):
        assert (
            cg.generate(model, tokenizer, prompts * copies, NESTED, **OPTIONS) == expected * copies
        )
    assert runner_for(inspect_model(model))._graphs._graphs
    options = {"do_sample": True, "repetition_penalty": 1.1, "seed": 1, **OPTIONS}
    sampled = cg.generate(model, tokenizer, PROMPTS * 30, NESTED, **options)
    assert sampled == cg.generate(model, tokenizer, PROMPTS, NESTED, **options) * 30
    halved = cg.generate(model.bfloat16(), tokenizer, PROMPTS, NESTED, **options)
    assert all(result.error is None and result.path == "fast" for result in halved)


def test_logprobs_are_those_of_the_model(tokenizer):
    model, options = family_model("llama", tokenizer).cuda(), {"do_sample": True, "top_k": 20}
    prompts = [text(n, 60 * n) for n in range(1, 5)] * 20
    results = cg.generate(model, tokenizer, prompts, NESTED, top_logprobs=3, **options, **OPTIONS)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([*tokenizer.encode(prompt), *result.token_ids], device="cuda")
        count = len(result.token_ids)
        expected = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)
        chosen = expected.gather(1, ids[-count:, None])[:, 0]
        assert result.logprobs == pytest.approx(chosen.tolist(), abs=1e-3)
        for top, row in zip(result.top_logprobs, expected.cpu(), strict=True):
            assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
            assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-3)


def test_ranking(tokenizer):
    model, prompts, options = (
        family_model("llama", tokenizer),
        [text(0, 300), "a"],
        ["yes", "no", "Q"],
    )
    expected = cg.rank(model, tokenizer, prompts, options)
    for found, wanted in zip(
        cg.rank(model.cuda(), tokenizer, prompts, options), expected, strict=True
    ):
        assert dict(found) == pytest.approx(dict(wanted), abs=1e-4)


def test_quotes(tokenizer):
    model, quote = family_model("llama", tokenizer).cuda(), {"type": "string", "x-quote": True}
    schema = {"type": "array", "items": quote | {"minLength": 3}, "minItems": 2}
    sources = ['Ann said "no\\yes",\n\tthe café', "日本語🙂 yes no maybe", text(0, 200)]
    constraints = [cg.json_schema(schema, tokenizer, source=source) for source in sources]
    for options in ({}, {"do_sample": True, "seed": 0}):
        ours, stock = both(model, tokenizer, sources, constraints, **options, **OPTIONS)
        assert ours == stock
        for result, source in zip(ours, sources, strict=True):
            quotes = json.loads(result.text)
            assert len(quotes) >= 2 and all(len(one) >= 3 and one in source for one in quotes)


def test_graphs_are_recorded_while_the_fallback_samples(tokenizer):
    model, done = family_model("llama", tokenizer).cuda(), threading.Event()
    options = {"do_sample": True, "fast": False, "max_new_tokens": 30}

    def sample():
        for more in ({}, {"seed": 0}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}):
            assert cg.generate(model, tokenizer, "QWQW", None, **options, **more).path == "stock"
        list(cg.stream(model, tokenizer, "Q", None, **options))

    def keep_sampling():
        while not done.is_set():
            sample()

    sample()  # compiles its kernels, during which nothing would be recorded
    others = [family_model("llama", tokenizer).cuda() for _ in range(5)]
    expected = one_by_one(model, tokenizer, PROMPTS, NESTED, **OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(keep_sampling)
        try:
            for other in others:  # each records graphs of its own
                assert cg.generate(other, tokenizer, PROMPTS, NESTED, **OPTIONS) == expected
                assert runner_for(inspect_model(other))._graphs._graphs
        finally:
            done.set()
        sampling.result()


def test_without_triton(tokenizer, monkeypatch):
    launcher = Launcher(None, None)
    monkeypatch.setattr(Launcher, "for_this_machine", lambda: launcher)
    model = model_of_kind("hybrid", tokenizer).cuda()
    ours = cg.generate(model, tokenizer, PROMPTS, NESTED, **OPTIONS)
    assert ours == one_by_one(model, tokenizer, PROMPTS, NESTED, **OPTIONS)
    assert ours[0].path == "fast"


def test_a_move_frees_the_graphs_and_a_call_its_cache(tokenizer):
    def used_after_a_call():
        model = family_model("llama", tokenizer, hidden_size=512).cuda()
        cg.generate(model, tokenizer, PROMPTS, NESTED, **OPTIONS)
        model.cpu()
        gc.collect()
        return torch.cuda.memory_allocated(), model

    for _ in range(2):  # what an earlier test left may be freed only during these
        used_after_a_call()
    first, kept = used_after_a_call()
    assert used_after_a_call()[0] == first and kept is not None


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
