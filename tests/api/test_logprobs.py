"""`logprobs=True`. The judge is a plain forward pass of the model."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import constrained_gen as cg
from constrained_gen import grammar
from constrained_gen.api.constraint import compiled_of
from constrained_gen.engine.encoding import EncodedRequest
from constrained_gen.engine.fields import Spans, fields_of
from constrained_gen.grammar import token_logprobs
from tests import toys
from tests.cases import SCHEMA
from tests.chat import templates

PROMPTS = ["one", "a longer prompt, with more words", "three"]
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 1.7, "seed": 3},
    "penalty": {"repetition_penalty": 1.8},
    "stock": {"fast": False, "repetition_penalty": 1.8, "min_new_tokens": 5},
    "stock sampling": {"fast": False, "do_sample": True},
    "beams": {"num_beams": 3},
    "lookup": {"prompt_lookup_num_tokens": 3},
}


def judged(model, prompt, ids):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("mode", MODES)
def test_logprobs_are_those_of_the_model_before_mask_and_settings(model, tokenizer, mode):
    prompts = PROMPTS[:1] if mode == "lookup" else PROMPTS
    options = {"max_new_tokens": 60, "top_logprobs": 7, **MODES[mode]}
    results = cg.generate(model, tokenizer, prompts, SCHEMA, logprobs=True, **options)
    for prompt, result in zip(prompts, results, strict=True):
        wanted = judged(model, tokenizer(prompt).input_ids, result.token_ids)
        chosen = wanted[range(len(wanted)), result.token_ids]
        assert result.logprobs == pytest.approx(chosen.tolist(), abs=1e-3)
        assert [list(step) for step in result.top_logprobs] == wanted.topk(7).indices.tolist()
        assert set(result.fields) == set(pointers(json.loads(result.text)))
        assert all(0 <= field.confidence <= 1 for field in result.fields.values())


def pointers(value, at=""):
    if not value or not isinstance(value, dict | list):
        return [at]
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    escaped = ((str(key).replace("~", "~0").replace("/", "~1"), one) for key, one in pairs)
    return [found for key, one in escaped for found in pointers(one, f"{at}/{key}")]


def test_both_paths_give_the_same_fields_and_asking_changes_no_token(model, tokenizer):
    run = lambda **more: cg.generate(model, tokenizer, PROMPTS, SCHEMA, max_new_tokens=60, **more)  # noqa: E731
    for plain, fast, stock in zip(
        run(), run(logprobs=True), run(logprobs=True, fast=False), strict=True
    ):
        assert (plain.logprobs, plain.top_logprobs, plain.fields) == (None, None, {})
        assert plain.token_ids == fast.token_ids and fast.path == "fast"
        for ours, theirs in zip(fast.fields.values(), stock.fields.values(), strict=True):
            assert ours.forced == theirs.forced
            assert ours.confidence == pytest.approx(theirs.confidence, rel=1e-2)


def test_a_stream_unpacks_each_steps_best_tokens_once(model, tokenizer, monkeypatch):
    options = {"max_new_tokens": 60, "top_logprobs": 3}
    whole, unpacked = cg.generate(model, tokenizer, "one", SCHEMA, **options), []
    unpack = grammar.top_logprobs
    monkeypatch.setattr(grammar, "top_logprobs", lambda *a: unpacked.append(a) or unpack(*a))
    answers = list(cg.stream(model, tokenizer, "one", SCHEMA, **options))
    assert len(answers) > 5 and len(unpacked) == len(whole.token_ids)
    assert all(
        one.top_logprobs == whole.top_logprobs[: len(one.token_ids)]
        for one in answers
        if one.token_ids
    )


def test_a_stream_has_a_logprob_for_every_token_so_far(model, tokenizer):
    with cg.LLM(model, tokenizer) as llm:
        answers = list(llm.stream("one", SCHEMA, max_new_tokens=60, logprobs=True))
    assert all(len(one.logprobs or ()) == len(one.token_ids) for one in answers)
    assert answers[-1].fields


def test_an_encoder_decoder_has_logprobs(tokenizer):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config).eval()
    result = cg.generate(
        model, tokenizer, "one", cg.choice(["yes", "no"], tokenizer), logprobs=True
    )
    ids = torch.tensor([result.token_ids])
    loss = model(torch.tensor([tokenizer("one").input_ids]), labels=ids).loss.item()
    assert math.log(result.fields[""].confidence) == pytest.approx(-loss * ids.numel(), abs=1e-3)


@pytest.fixture
def written(smol_tokenizer):
    """The fields of an output in pieces. A piece is sure, or a dict whose first key was taken."""

    def step(*parts):
        return token_logprobs(*(np.array([part]) for part in parts))[0]

    def fields(schema, *pieces, **options):
        def token(text):
            (found,) = [smol_tokenizer.eos_token_id] if text == "" else smol_tokenizer.encode(text)
            return found

        constraint = compiled_of(cg.json_schema(schema, smol_tokenizer, **options))
        ids, steps = [], []
        for piece in (*pieces, "") if "" not in pieces[-1] or type(pieces[-1]) is str else pieces:
            if isinstance(piece, str):
                sure = smol_tokenizer.encode(piece) or [token("")]
                ids += sure
                steps += [step(0.0, [one], [0.0]) for one in sure]
                continue
            best, taken = sorted(piece, key=piece.get, reverse=True), next(iter(piece))
            ids.append(token(taken))
            top = [math.log(piece[one]) for one in best]
            steps.append(step(math.log(piece[taken]), list(map(token, best)), top))
        row = EncodedRequest(None, [0], constraint, None, budget=200)
        found = fields_of(row, [0], ids, steps, False)
        return {key: (round(one.confidence, 3), one.forced) for key, one in found.items()}

    return fields


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def test_doubt_about_keys_and_layout_is_no_doubt_about_a_value(written):
    found = written(
        record(a=TEXT, b=WHOLE),
        {'{"': 0.1, "```": 0.9},
        {"a": 0.2, "name": 0.8},
        '": "',
        {"Ann": 0.5, "Bob": 0.4},
        {'",': 0.1, '"}': 0.8, " Lee": 0.1},
        ' "b": ',
        {"3": 0.9, "4": 0.1},
        {"}": 0.3, "\n": 0.2, ",": 0.3, "0": 0.2},
    )
    assert found == {"/a": (0.45, False), "/b": (0.72, False)}


def test_a_value_is_forced_where_the_model_wanted_what_the_mask_banned(written):
    date = {"type": "string", "format": "date"}
    found = written(record(a=date), '{"a": "15', {"0": 0.01, " June": 0.99}, '6-05-23"}')
    assert found == {"/a": (0.01, True)}
    assert written(record(a=WHOLE), '{"a":', {" ": 0.2, " null": 0.8}, "0}") == {"/a": (0.2, True)}
    thousands = written(record(a=WHOLE, b=WHOLE), '{"a": 1,', {" ": 0.05, "2": 0.95}, '"b": 2}')
    assert thousands == {"/a": (0.05, True), "/b": (1, False)}
    assert written(WHOLE, "12", {"": 0.3, " kg": 0.7}) == {"": (0.3, True)}


def test_a_token_that_was_sampled_against_a_legal_favourite_is_not_forced(written):
    assert written(record(a=TEXT), '{"a": "', {"Ann": 0.1, "Bob": 0.9}, '"}') == {
        "/a": (0.1, False)
    }


def test_pointers_escape_keys_and_name_empty_containers(written):
    text = '{"a/b~": [[], {"é\\"": null}, "x,]"], "": { }}'
    assert list(written({}, text)) == pointers(json.loads(text))


def test_the_budget_forces_the_value_that_it_closes(smol, smol_tokenizer):
    prompt, schema = "Write a long story, as JSON.", record(story=TEXT)
    result = cg.generate(smol, smol_tokenizer, prompt, schema, max_new_tokens=12, logprobs=True)
    assert result.finish == "closed" and result.fields["/story"].forced


def weather(city: str, days: int):
    """The forecast."""


@pytest.mark.parametrize("style", templates.CALLING)
def test_tool_arguments_have_fields_in_every_style(style):
    tokenizer = templates.templated(templates.CALLING[style])
    model = toys.tiny_model(tokenizer)
    tools = cg.tool_call([weather], tokenizer, tool_choice="required")
    budget = tools.min_tokens + 10
    result = cg.generate(model, tokenizer, "Rain?", tools, max_new_tokens=budget, logprobs=True)
    assert set(result.fields) == {"/0/name", "/0/arguments/city", "/0/arguments/days"}
    logs = [math.log(field.confidence) for field in result.fields.values()]
    assert all(sum(result.logprobs) < one < 0 for one in logs)


def test_spans_prefer_whole_words_and_follow_the_order_of_the_output():
    source = "Annual: Ann met Bob, then Ann left. 東京と東京"
    spans = Spans(source)
    found = [spans.find(text) for text in ("Ann", "Ann", "Bob", "東京", "京", "Eve", None)]
    assert found == [(8, 11), (26, 29), (16, 19), (36, 38), (40, 41), None, None]


@pytest.mark.parametrize(
    "options",
    [{"logprobs": 5}, {"top_logprobs": 1000}, {"logprobs": False, "top_logprobs": 2}],
)
def test_bad_keywords_are_named(model, tokenizer, options):
    with pytest.raises((TypeError, ValueError), match="logprobs"):
        cg.generate(model, tokenizer, "one", SCHEMA, **options)
