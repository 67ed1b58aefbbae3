"""What the runtime does not cover goes through stock `generate`, in batches that fit."""

import pytest
import torch

import constrained_gen as cg
from constrained_gen.hf.fallback import StockBatch
from tests.cases import SCHEMA
from tests.runtime.cases import one_by_one, text

PROMPTS = [text(n, length) for n, length in enumerate([300, 5, 310, 6, 7, 305])]
OPTIONS = {"max_new_tokens": 60, "fast": False}


@pytest.fixture
def batches(monkeypatch):
    """The shape of each batch's prompts. One of over `batches.most` tokens runs out of memory."""

    class Shapes(list):
        most = 10**9

    seen, run = Shapes(), StockBatch.run

    def noting(batch, **more):
        ids = batch._inputs["input_ids"]
        if ids.numel() > seen.most:
            raise torch.cuda.OutOfMemoryError
        seen.append(tuple(ids.shape))
        return run(batch, **more)

    monkeypatch.setattr(StockBatch, "run", noting)
    return seen


@pytest.mark.slow
def test_prompts_of_like_length_go_together_within_the_memory(model, tokenizer, batches):
    expected = one_by_one(model, tokenizer, PROMPTS, SCHEMA, max_new_tokens=60)
    batches.clear()
    assert cg.generate(model, tokenizer, PROMPTS, SCHEMA, max_memory="2.6MB", **OPTIONS) == expected
    assert batches == [(2, 305), (3, 7), (1, 310)]
    *_, last = cg.stream(model, tokenizer, PROMPTS, SCHEMA, max_memory="2.6MB", **OPTIONS)
    assert last == expected


def test_a_batch_that_runs_out_of_memory_is_halved(model, tokenizer, batches):
    expected = cg.generate(model, tokenizer, PROMPTS, SCHEMA, **OPTIONS)
    batches.most = 307
    found = cg.generate(model, tokenizer, PROMPTS, SCHEMA, **OPTIONS)
    assert "Out of memory on this row alone" in found.pop(2).error
    assert found == expected[:2] + expected[3:]


def test_a_callers_processor_sees_the_whole_batch(model, tokenizer, batches):
    bias = cg.LogitsBias([{n + 30: 99.0} for n in range(6)])
    options = {"logits_processor": [bias], "max_memory": "1MB", "max_new_tokens": 1}
    results = cg.generate(model, tokenizer, PROMPTS, None, **options)
    assert [one.token_ids for one in results] == [[n + 30] for n in range(6)]
    assert batches == [(6, 310)]
