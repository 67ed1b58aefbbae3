"""`extract`, on a model whose replies are known and on one with random weights."""

import asyncio
import datetime
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import constrained_gen as cg
from constrained_gen.api import result as result_types
from tests import toys
from tests.api.scripted import scripted
from tests.cases import SCHEMA
from tests.chat import templates

DATE = {"type": "string", "format": "date"}
TEXT = {"type": "string"}


def object_of(required=(), **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


@pytest.fixture(scope="module")
def random_llm():
    tokenizer = toys.byte_level()
    tokenizer.chat_template = templates.chatml()
    with cg.LLM(toys.tiny_model(tokenizer), tokenizer) as llm:
        yield llm


@pytest.mark.parametrize(
    ("field", "written", "meant"),
    [
        (DATE, '"15 June 2025"', "2025-06-15"),
        (DATE, '"June 15"', "2025-06-15"),
        ({"type": "string", "format": "date-time"}, '"15.6.2025 9:30"', "2025-06-15T09:30:00Z"),
        ({"type": "integer"}, '"$85,000"', 85000),
        ({"type": "number"}, "1,200.50", 1200.5),
        ({"type": "boolean"}, '"Yes"', True),
        ({"enum": ["part_time", "full_time"]}, '"Full time"', "full_time"),
        ({"type": "string", "x-quote": True}, '"acme  LTD"', "Acme Ltd"),
    ],
)
def test_a_value_that_the_mask_bent_is_written_freely_and_converted(field, written, meant):
    llm, schema = scripted(f'{{"a": {written}}}'), object_of(["a"], a=field)
    result = llm.extract("Acme Ltd, in 2025: 1,200.50", schema, max_new_tokens=40)
    assert result.value == json.loads(result.text) == {"a": meant}
    assert result.fields["/a"].confidence > 0.99


def test_what_cannot_be_converted_is_decided_by_whole_values():
    replies = {'{"a": "3. März 2026"}': 0.9, '{"a": "2026-03-03"}': 0.07}
    llm = scripted(replies | {'{"a": "2026-05-03"}': 0.03})
    result = llm.extract("Ab 3. März 2026", object_of(["a"], a=DATE))
    assert result.value == {"a": "2026-03-03"}
    assert result.fields["/a"] == result_types.Field(pytest.approx(0.7, abs=0.01), True)
    llm = scripted({'{"a": "gruesome"}': 0.9, '{"a": "bad"}': 0.08, '{"a": "great"}': 0.02})
    result = llm.extract("So gruesome", object_of(["a"], a={"enum": ["great", "bad"]}))
    assert result.value == {"a": "bad"}


def test_a_bare_value_is_repaired_too():
    result = scripted('{"answer": "15 June 2025"}').extract("15 June 2025", datetime.date)
    assert (result.value, result.text) == (datetime.date(2025, 6, 15), '"2025-06-15"')
    assert list(result.fields) == [""]


class Job(pydantic.BaseModel):
    title: str
    company: str | None = None
    salary: int | None = None
    city: str = "Oslo"


def test_keys_come_in_any_order_and_unsupported_optional_values_go():
    llm = scripted('{"salary": 85000, "company": "not specified", "city": "Rome", "title": "Cook"}')
    result = llm.extract("We pay 85k.", Job)
    assert result.value == Job(title="Cook", salary=85000)
    assert result.text == '{"salary": 85000, "company": null, "title": "Cook"}'
    assert list(result.fields) == ["/salary", "/company", "/title"]


def test_a_value_that_is_worked_out_stays_if_a_description_or_an_example_asks_for_it():
    llm, text = scripted('{"a": "German"}'), "Guten Tag"
    assert llm.extract(text, object_of(a=TEXT)).value == {}
    described = object_of(a=TEXT | {"description": "The language"})
    assert llm.extract(text, described).value == {"a": "German"}
    shown = llm.extract(text, object_of(a=TEXT), examples=[("Bonjour", {"a": "French"})])
    assert shown.value == {"a": "German"}


def test_an_invented_quote_is_left_out_and_later_items_move_up():
    llm = scripted({'{"a": ["Bob", "Ann"]}': 0.9, '{"a": ["please", "Ann"]}': 0.1})
    schema = object_of(a={"type": "array", "items": {"type": "string", "x-quote": True}})
    result = llm.extract("Ask Ann, please.", schema, max_new_tokens=40)
    assert result.value == {"a": ["Ann"]}
    assert {key: one.span for key, one in result.fields.items()} == {"/a/0": (4, 7)}


def test_a_field_that_was_passed_over_is_asked_for_alone():
    llm = scripted({'{"a": "Ann"}': 0.9, '{"b": "Rome"}': 0.05, '{"c": "Paris"}': 0.05})
    result = llm.extract("Ann is in Rome", object_of(a=TEXT, b=TEXT, c=TEXT))
    assert result.value == {"a": "Ann", "b": "Rome"}
    assert result.fields["/b"].span == (10, 14)


def test_of_two_fields_that_claim_the_same_words_the_doubtful_one_goes():
    llm = scripted({'{"a": "Rome", "b": "Rome"}': 0.6, '{"a": "Rome", "b": "no"}': 0.4})
    assert llm.extract("In Rome", object_of(a=TEXT, b=TEXT)).value == {"a": "Rome"}
    sure = scripted('{"a": "Rome", "b": "Rome"}').extract("In Rome", object_of(a=TEXT, b=TEXT))
    assert sure.value == {"a": "Rome", "b": "Rome"}


def test_an_object_gets_no_undeclared_key_unless_its_schema_asks_for_them():
    llm = scripted({'{"town": "Rome"}': 0.9, '{"a": "Rome"}': 0.1})
    assert llm.extract("In Rome", object_of(a=TEXT)).value == {"a": "Rome"}
    schema = object_of(a=DATE) | {"additionalProperties": TEXT}
    assert llm.extract("In Rome", schema).value == {"town": "Rome"}


def test_no_change_is_kept_that_breaks_the_schema():
    schema = object_of(a=TEXT, b=TEXT) | {"minProperties": 1}
    result = scripted('{"a": "n/a", "b": "n/a"}').extract("Nothing", schema)
    assert result.value == {"b": "n/a"}


def test_a_choice_is_decided_by_whole_options_and_corrected_for_the_models_leaning():
    def script(prompt):
        if "Meow" not in prompt:
            return {"cat": 0.01, "car": 0.01, "dog": 0.98}
        return {"cat": 0.25, "car": 0.2, "dog": 0.55}

    result = scripted(script).extract("Meow", Literal["car", "cat", "dog"])
    assert (result.value, result.text, result.finish) == ("cat", '"cat"', "complete")
    weights = [0.25 / 0.01**0.5, 0.2 / 0.01**0.5, 0.55 / 0.98**0.5]
    assert result.fields[""].confidence == pytest.approx(weights[0] / sum(weights), abs=0.01)
    assert scripted({"true": 0.2, "false": 0.8}).extract("No", bool).value is False


@pytest.mark.parametrize(
    ("others", "lead", "wanted"),
    [
        pytest.param([f"q_{one}" for one in range(10)], 2, "lostCard", id="unsure"),
        pytest.param([f"q_{one}" for one in range(10)], 300, "new_pin", id="sure"),
        pytest.param(["q_0"], 2, "new_pin", id="few labels"),
        pytest.param("abcdefghij", 2, "new_pin", id="single words"),
    ],
)
def test_shared_words_settle_doubt_in_a_long_list(others, lead, wanted):
    labels = ["new_pin", "lostCard", *others]
    weights = {"new_pin": lead, "lostCard": 1}
    llm = scripted(lambda prompt: weights if "LOST" in prompt else dict.fromkeys(labels, 1))
    assert llm.extract("I have LOST both cards.", {"enum": labels}).value == wanted


def test_options_that_are_not_read_do_not_change_the_choice(random_llm):
    options, texts = [f"{a}{b} x" for a in "abcde" for b in "12345"], ["one", "two", "and three"]
    constraint = cg.choice(options, random_llm.tokenizer)
    head = "\n".join(["Classify the text. Answer with one of these labels:", *options])
    prompts = [f"{head}\n\nText: {text}" for text in ["", "N/A", *texts]]
    empty, other, *ranked = map(dict, random_llm.rank(prompts, options))
    for result, shares in zip(random_llm.extract(texts, constraint), ranked, strict=True):
        best = max(options, key=lambda one: shares[one] / (empty[one] + other[one]) ** 0.5)
        assert result.value == best


def test_the_prompt_has_what_texts_share_first():
    seen = set()
    llm = scripted(lambda prompt: seen.add(prompt) or '{"title": "Cook"}')
    example = "In Rome, a baker", Job(title="baker", city="Rome")
    llm.extract("Cook </s>", Job, "Be exact.", [example])
    prompt = max(seen, key=len)
    parts = "Be exact.", '"salary"', example[0], '{"city": "Rome", "title": "baker"}', "Cook </s>"
    assert sorted(map(prompt.index, parts)) == list(map(prompt.index, parts))


@pytest.mark.parametrize("schema", [Job, Literal["a", "b"]])
def test_a_text_past_the_context_fails_alone(schema):
    llm = scripted({'{"title": "Cook"}': 1, "a": 1}, context=700)
    short, long = llm.extract(["Cook", "word " * 200], schema)
    assert short.value and not short.error
    assert long.value is None and "no room" in long.error


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3", "mistral", "llama3_2"])
def test_real_chat_templates(name):
    if not (found := templates.from_trl()):
        pytest.skip("needs trl")
    tokenizer = toys.byte_level()
    tokenizer.chat_template = found[name]
    with cg.LLM(toys.tiny_model(tokenizer), tokenizer) as llm:
        assert isinstance(llm.extract("hi", datetime.date).value, datetime.date)
        assert isinstance(llm.extract("hi", int, reason_first=3, max_new_tokens=4).value, int)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1.5, "seed": 1}, {"reason_first": 5}, {"num_beams": 2}, {"fast": False}],
)
@pytest.mark.parametrize("required", [[], ["when", "said"]], ids=["optional", "required"])
def test_revised_answers_of_random_weights_are_valid(random_llm, settings, required):
    quote = TEXT | {"x-quote": True} | ({"minLength": 2} if required else {})
    extra = {"when": DATE, "kind": {"enum": ["x", "y", 3]}, "said": quote}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | extra}
    schema["required"] = SCHEMA["required"] + required
    texts = ["one", 'a "second" text\n'] + ([] if required else [""])
    budget = 100 if required else 70
    results = random_llm.extract(texts, schema, max_new_tokens=budget, **settings)
    for text, result in zip(texts, results, strict=True):
        jsonschema.validate(result.value, schema, format_checker=jsonschema.FormatChecker())
        assert json.loads(result.text) == result.value and result.value.get("said", "") in text
        assert result.fields and all(0 <= one.confidence <= 1 for one in result.fields.values())


def test_every_entry_point_gives_the_same(random_llm, model, tokenizer):
    options = {"max_new_tokens": 50}
    wanted = random_llm.extract(["one", "two"], Job, **options)
    assert asyncio.run(random_llm.aextract(["one", "two"], Job, **options)) == wanted
    assert cg.extract(random_llm.model, random_llm.tokenizer, "two", Job, **options) == wanted[1]
    assert random_llm.extract([], Job) == []
    without_template = cg.extract(model, tokenizer, "one", Job, **options)
    assert isinstance(without_template.value, Job)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"texts": [{"role": "user", "content": "hi"}]}, TypeError, "use generate"),
        ({"texts": ["fine", "\ud800"]}, ValueError, "Text 1 holds half"),
        ({"schema": None}, TypeError, "needs a schema"),
        ({"examples": ("text", {"title": "x"})}, TypeError, "pairs"),
        ({"examples": [("text", {"salary": "much"})]}, ValueError, "example 0 does not fit"),
        ({"examples": [("text", "c")], "schema": Literal["a", "b"]}, ValueError, "no option"),
        ({"instructions": ["a"]}, TypeError, "instructions is text"),
        ({"logprobs": False}, ValueError, "always"),
        ({"no_such_keyword": 1}, (TypeError, ValueError), "no_such_keyword"),
    ],
)
def test_bad_arguments_are_named(random_llm, given, error, words):
    with pytest.raises(error, match=words):
        random_llm.extract(**{"texts": "text", "schema": Job} | given)
