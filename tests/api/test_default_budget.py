"""Without a budget, a row has the room of the context, and ends early if it only repeats itself."""

import json
import random

import lark
import pytest

import constrained_gen as cg
from constrained_gen.grammar import first_repetition
from constrained_gen.hf.fallback import StockBatch
from constrained_gen.kernels.attention.cache import KVCache
from tests import toys
from tests.api.scripted import scripted
from tests.chat.templates import CALLING, templated
from tests.runtime.cases import both, text
from tests.server.serving import say
from tests.structural.cases import tagged

NUMBERS = list(range(1000, 1140))
STRING = {"type": "string", "pattern": "^Q+$"}
NESTED = 'start: "(" start ")" | "x"'
paths = pytest.mark.parametrize("fast", [True, False])


def long_context(tokenizer):
    model = toys.tiny_model(tokenizer)
    model.config.max_position_embeddings = 131072
    return model


def biased(tokenizer, piece):
    return {"logit_bias": {tokenizer.encode(piece, add_special_tokens=False)[0]: 1000}}


@pytest.mark.slow
def test_a_long_list_is_whole(monkeypatch):
    tokenizer = templated(CALLING["hermes"])
    assert len(say(monkeypatch, tokenizer, json.dumps(NUMBERS))) > 512
    model = long_context(tokenizer)
    with cg.LLM(model, tokenizer) as llm:
        *_, streamed = llm.stream("Go", list[int])
        results = [cg.generate(model, tokenizer, "Go", list[int]), streamed]
    assert [(one.value, one.finish) for one in results] == [(NUMBERS, "complete")] * 2


@pytest.mark.extended
def test_a_long_list_is_whole_in_stock_generate_and_extract():
    with scripted(json.dumps({"a": NUMBERS})) as llm:
        for call in (llm.generate, llm.extract):
            result = call("Go", {"properties": {"a": {"type": "array"}}, "required": ["a"]})
            assert (result.path, result.value) == ("stock", {"a": NUMBERS})


@pytest.mark.slow
def test_a_row_that_repeats_itself_ends_soon_and_says_so(tokenizer):
    constraints = [None, STRING, cg.regex("Q+Z", tokenizer), bool]
    options = biased(tokenizer, "Q")
    ours, stock = both(long_context(tokenizer), tokenizer, ["a"] * 4, constraints, **options)
    assert ours == stock and all(len(one.token_ids) < 600 for one in ours)
    free, string, pattern, other = ours
    assert (free.finish, free.cut_by, free.value) == ("truncated", "repetition", None)
    assert "only repeated itself" in free.error and free.text == "Q" * 512
    assert (string.finish, string.cut_by) == (pattern.finish, pattern.cut_by)
    assert (string.finish, string.cut_by) == ("closed", "repetition")
    assert "Q" * 512 in json.loads(string.text) and pattern.text.strip("Q") == "Z"
    assert (other.finish, other.cut_by) == ("complete", None)


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 5},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
@pytest.mark.parametrize("constraint", [None, STRING])
def test_repetition_ends_in_every_mode(tokenizer, options, constraint):
    options = options | biased(tokenizer, "Q")
    found = cg.generate(long_context(tokenizer), tokenizer, "a", constraint, **options)
    for result in found if isinstance(found, list) else [found]:
        assert result.cut_by == "repetition" and len(result.token_ids) < 600


@pytest.mark.extended
@paths
def test_repetition_in_a_grammar_in_thinking_and_in_a_call(fast):
    tokenizer = tagged("special")
    model = long_context(tokenizer)

    parameters = {"type": "object", "properties": {"words": STRING}, "required": ["words"]}
    note = {"name": "note", "parameters": parameters}

    def run(constraint, piece, prompt="a"):
        options = biased(tokenizer, piece)
        result = cg.generate(model, tokenizer, prompt, constraint, fast=fast, **options)
        assert (result.finish, result.cut_by) == ("closed", "repetition")
        return result

    assert lark.Lark(NESTED, parser="lalr").parse(run(cg.lark(NESTED, tokenizer), "(").text)
    thinking = cg.json_schema(bool, tokenizer, thinking=cg.Thinking(max_tokens=None))
    assert run(thinking, "Q", prompt="<think>").value in (True, False)
    call = run(cg.tool_call([note], tokenizer, tool_choice="required", format="hermes"), "Q")
    assert call.calls == [] and "repeated itself" in call.error


@pytest.mark.slow
def test_repetition_that_is_asked_for_is_kept(tokenizer):
    model, options = long_context(tokenizer), biased(tokenizer, "Q")
    result = cg.generate(model, tokenizer, "a", cg.regex("Q{700}", tokenizer), **options)
    assert (result.value, result.finish) == ("Q" * 700, "complete")
    result = cg.generate(model, tokenizer, "a", None, max_new_tokens=600, **options)
    assert (result.text, result.cut_by) == ("Q" * 600, "budget")


@pytest.mark.parametrize("period", [1, 7, 128, 700])
def test_what_counts_as_repetition(period):
    chance = random.Random(period)
    start, stretch = (chance.choices(range(50_000), k=count) for count in (99, period))
    least = len(start) + max(512, 4 * period)
    assert least <= first_repetition(start + stretch * 999) < least + 32
    assert first_repetition((start + stretch * 999)[: least - 1] + start * 3) is None


def test_a_sparse_table_is_no_repetition():
    rows = ([int(row == column) for column in range(100)] for row in range(100))
    assert first_repetition([cell for row in rows for cell in (*row, 2)]) is None


def test_a_short_output_takes_a_small_cache(tokenizer, monkeypatch):
    sizes, make = [], KVCache.__init__
    model = long_context(tokenizer)
    cg.generate(model, tokenizer, "a", bool)
    monkeypatch.setattr(KVCache, "__init__", lambda *given: sizes.append(given[2]) or make(*given))
    assert cg.generate(model, tokenizer, "a", bool).error is None
    assert cg.generate(model, tokenizer, text(0, 100), bool, max_memory="100kB").error is None
    assert max(size.blocks[0] for size in sizes) < 50


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 0}, {"num_beams": 2}])
@pytest.mark.slow
def test_stock_batches_are_sized_for_what_is_written(tokenizer, options, monkeypatch):
    monkeypatch.setattr("constrained_gen.engine.stock_path.EXPECTED_TOKENS", 10)
    model, prompts = long_context(tokenizer), [text(n, 5 + n) for n in range(4)]
    constraints = [cg.regex(f"[Q-Z]{{{count}}}", tokenizer) for count in (3, 70, 4, 5)]
    options = options | {
        "fast": False,
        "max_memory": "600kB" if "num_beams" in options else "300kB",
    }
    pairs = zip(prompts, constraints, strict=True)
    expected = [cg.generate(model, tokenizer, *pair, **options) for pair in pairs]
    sizes, run = [], StockBatch.run
    monkeypatch.setattr(StockBatch, "run", lambda one: sizes.append(len(one._rows)) or run(one))
    assert cg.generate(model, tokenizer, prompts, constraints, **options) == expected
    assert sizes[0] == 4 > sizes[-1] and len(expected[1].value) == 70
