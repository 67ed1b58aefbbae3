import gc
import threading
import weakref

import pytest
import torch
from pydantic import BaseModel

import constrained_gen as cg
from constrained_gen.kernels.attention.cache import KVCache
from tests import toys
from tests.cases import PROMPT, PROMPTS, SCHEMA
from tests.structural.cases import TOOLS, Script, tagged

paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])


class Note(BaseModel):
    text: str
    count: int


def scripted(tokenizer, constraint, script, prompt="a"):
    options = {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 120}
    return list(cg.stream(toys.tiny_model(tokenizer), tokenizer, prompt, constraint, **options))


@paths
def test_partial_results_and_then_the_final_one(model, tokenizer, fast):
    options = {"max_new_tokens": 30, "fast": fast}
    *partial, final = cg.stream(model, tokenizer, "a", SCHEMA, **options)
    assert final == cg.generate(model, tokenizer, "a", SCHEMA, **options) and final.error is None
    assert final.path == ("fast" if fast else "stock") and len(partial) > 3
    for one in partial:
        assert (one.finish, one.error) == ("partial", None) and final.text.startswith(one.text)
        assert one.value.keys() <= final.value.keys()


@paths
def test_a_batch_with_a_free_row(model, tokenizer, fast):
    options = {"max_new_tokens": 40, "fast": fast}
    sources = [SCHEMA, None, cg.choice(["no"], tokenizer)]
    answers = list(cg.stream(model, tokenizer, PROMPTS, sources, **options))
    assert answers[-1] == cg.generate(model, tokenizer, PROMPTS, sources, **options)
    assert any(
        (a.finish, c.value, c.finish) == ("partial", "no", "complete") for a, _, c in answers
    )
    assert list(cg.stream(model, tokenizer, [], SCHEMA)) == [[]]


@paths
def test_several_sequences_per_prompt(model, tokenizer, fast):
    options = {"max_new_tokens": 30, "fast": fast, "do_sample": True, "num_return_sequences": 2}
    answers = list(cg.stream(model, tokenizer, PROMPTS, SCHEMA, **options))
    assert {(len(answer), len(answer[0])) for answer in answers} == {(3, 2)}
    assert all(one.value for entry in answers[-1] for one in entry)


def test_drafts_of_stock_generate(model, tokenizer):
    options = {"max_new_tokens": 40, "prompt_lookup_num_tokens": 4}
    *partial, final = cg.stream(model, tokenizer, PROMPT, SCHEMA, **options)
    assert final == cg.generate(model, tokenizer, PROMPT, SCHEMA, **options)
    assert partial and all(final.text.startswith(one.text) for one in partial)


def test_free_text_is_decoded_in_linear_time(tokenizer, monkeypatch):
    decoded, decode = [], type(tokenizer).decode

    def counted(self, ids, **options):
        decoded.append(len(ids))
        return decode(self, ids, **options)

    script = "one twö " * 12
    monkeypatch.setattr(type(tokenizer), "decode", counted)
    *partial, final = scripted(tokenizer, None, script)
    assert final.text == script and all(script.startswith(one.text) for one in partial)
    assert partial and 0 < sum(decoded) < 10 * len(final.token_ids)


@pytest.mark.parametrize("source", [Note, None])
def test_never_half_a_character(tokenizer, source):
    script = '{"text": "ж😀\\n\\"ж", "count": 12}'
    *partial, final = scripted(tokenizer, source, script)
    assert final.text == script and all(script.startswith(one.text) for one in partial)
    if source:
        texts = [one.value["text"] for one in partial if one.value.get("text")]
        assert "ж" in texts and all('ж😀\n"ж'.startswith(text) for text in texts)
        assert final.value == Note(text='ж😀\n"ж', count=12)


def test_reasoning_and_calls_grow():
    tokenizer = tagged("plain")
    constraint = cg.tool_call(TOOLS, tokenizer, format="hermes", thinking=cg.Thinking())
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    results = scripted(tokenizer, constraint, f"<think>\nжar\n</think>\n\n{call}")
    assert {one.reasoning for one in results} <= {None, "", "ж", "жa", "жar"}
    assert all(call.startswith(one.text) for one in results)
    assert [cg.ToolCall("get_weather", {"city": "Os"})] in [one.calls for one in results]
    assert results[-1].calls == [cg.ToolCall("get_weather", {"city": "Oslo"})]


def test_leaving_early_stops_stock_generate(model, tokenizer):
    scores, threads = [], threading.active_count()

    def watch(input_ids, new):
        scores.append(weakref.ref(new))
        return new

    for _ in cg.stream(model, tokenizer, "a", SCHEMA, logits_processor=[watch]):
        break
    gc.collect()
    assert [one() for one in scores] == [None] and threading.active_count() == threads


def test_leaving_early_frees_the_cache(model, tokenizer):
    def stores():
        return sum(type(one) is KVCache for one in gc.get_objects())

    before = stores()
    for count, _ in enumerate(cg.stream(model, tokenizer, "a", SCHEMA)):
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if count == 2:
            assert stores() == before + 1
            break
    assert stores() == before


def test_errors_reach_the_caller(model, tokenizer):
    with pytest.raises(ValueError, match="Beam search"):
        cg.stream(model, tokenizer, "a", SCHEMA, num_beams=2)
    with pytest.raises(cg.BudgetTooSmall):
        cg.stream(model, tokenizer, "a", SCHEMA, max_new_tokens=2)
    with pytest.raises(ValueError, match="misspelt"):
        list(cg.stream(model, tokenizer, "a", SCHEMA, misspelt=1))
