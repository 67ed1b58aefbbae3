"""`extract`, on a model whose replies are known and on one with random weights."""

import asyncio
import datetime
import decimal
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import constrained_gen as cg
from constrained_gen.runtime.block_manager import BlockManager
from constrained_gen.tasks.extraction import jobs, reading
from tests import toys
from tests.api.scripted import scripted
from tests.cases import SCHEMA
from tests.chat import templates

DATE = {"type": "string", "format": "date"}
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
TIME = {"type": "string", "format": "time"}
TEXT, NUMBER, INTEGER = ({"type": one} for one in ("string", "number", "integer"))
QUOTE, NAMES = TEXT | {"x-quote": True}, {"type": "array", "items": TEXT}


def object_of(required=(), **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def answering(reply, denies=(), converts=None):
    """A model with one reply, which denies these values when they are checked."""

    def script(prompt):
        last = prompt.rpartition("user\n")[2]
        if "Extracted: " in last:
            return "No" if any(one in last.partition("Extracted: ")[2] for one in denies) else "Yes"
        return converts if converts and "\n\nConvert " in last else reply

    return scripted(script)


@pytest.mark.parametrize(
    ("field", "text", "written", "meant", "words"),
    [
        (DATE, "4 May 2025 to 3 June 2025", '"3 June 2025"', "2025-06-03", "3 June 2025"),
        (DATE, "Ab 3. März 2026", '"2026-03-03"', "2026-03-03", "3. März 2026"),
        (DATE, "Paid 25122021", '"25122021"', "2021-12-25", "25122021"),
        (TIME, "At 14:32:45 UTC-4", '"14:32:45"', "14:32:45-04:00", "14:32:45 UTC-4"),
        (NUMBER, "Etwa 2 Millionen", '"Etwa 2 Millionen"', 2_000_000, "2 Millionen"),
        (NUMBER, "Etwa 2 Millionen", "2", 2_000_000, "2 Millionen"),
        (NUMBER, "Son 2,54 mil millones", '"2,54 million"', 2_540_000_000, "2,54 mil millones"),
        (NUMBER, "Son tres docenas", '"tres"', 36, "tres docenas"),
        (DATE, "568008 20-03-2018", '"568008 20-03-2018"', "2018-03-20", "20-03-2018"),
        (NUMBER, "收入3万元", '"3万"', 30_000, "3万"),
        (NUMBER, "Worth $2.5M", '"$2.5M"', 2_500_000, "$2.5M"),
        (NUMBER, "Net: (500)", "500", -500, "(500)"),
        (NUMBER, "Summe 1.234,56", '"1.234,56"', 1234.56, "1.234,56"),
        (NUMBER, "Amount due: $0.00", '"$0.00"', 0, "$0.00"),
        (INTEGER, "We pay $85,000", "85000", 85_000, "85,000"),
        (INTEGER, "We pay $85,000", '"85,000"', 85_000, "85,000"),
        (INTEGER, "Count 12.00", '"12.00"', 12, "12.00"),
        (INTEGER, "a dozen eggs", "12", 12, "a dozen"),
        (NUMBER, "Ann and Bo paid 250 and 2.50", "2", 2, None),
        ({"anyOf": [INTEGER, {"const": "n/a"}]}, "1,200", '"1,200"', 1200, "1,200"),
        ({"anyOf": [{"const": "new_york"}, TEXT]}, "NYC", '"New York"', "New York", None),
        ({}, "Nothing", "null", None, None),
        ({"type": "boolean"}, "Does not smoke", "false", False, None),
        (
            {"enum": ["part_time", "full_time"]},
            "Full time",
            '"Full time"',
            "full_time",
            "Full time",
        ),
        (QUOTE, "By Acme Ltd", '"acme  LTD"', "Acme Ltd", "Acme Ltd"),
        (TEXT, "To Amster-\ndam", '"Amsterdam"', "Amsterdam", "Amster-\ndam"),
        (TEXT, "In Zu\u0308rich", '"Zürich"', "Zürich", "Zu\u0308rich"),
        (TEXT, "z Janem Kowalskim", '"Jan Kowalski"', "Jan Kowalski", "Janem Kowalskim"),
        (TEXT, "No defects found", '"No defects found"', "No defects found", "No defects found"),
        (TEXT, "营收增长了很多", '"营收大增"', "营收大增", None),
    ],
)
def test_the_model_finds_and_code_converts(field, text, written, meant, words):
    schema = object_of(a=field)
    result = scripted(f'{{"a": {written}}}').extract(text, schema)
    jsonschema.validate(result.value, schema, format_checker=FORMATS)
    assert result.value == json.loads(result.text) == {"a": meant}
    span = result.fields["/a"].span
    assert result.source == text and (span and text[slice(*span)]) == words


class Typed(pydantic.BaseModel):
    price: decimal.Decimal
    at: pydantic.NaiveDatetime
    sizes: set[int]


def test_python_types_take_converted_values():
    reply = '{"price": "1.234.567.890.123.456,78", "at": "3 June 2025 2pm", "sizes": ["two", 2]}'
    result = scripted(reply).extract("1.234.567.890.123.456,78 on 3 June 2025 2pm, two", Typed)
    assert result.value.price == decimal.Decimal("1234567890123456.78")
    assert (result.value.at, result.value.sizes) == (datetime.datetime(2025, 6, 3, 14), {2})


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("3 June 2025", datetime.date(2025, 6, 3)),
        ("3 June 2025 2pm", datetime.datetime(2025, 6, 3, 14)),
    ],
)
def test_a_union_takes_all_that_the_text_has(text, meant):
    llm = scripted(json.dumps({"answer": text}))
    assert llm.extract(text, datetime.date | datetime.datetime).value == meant


def test_a_bare_value_is_converted_too():
    result = scripted('{"answer": "15 June 2025"}').extract("15 June 2025", datetime.date)
    assert (result.value, result.text) == (datetime.date(2025, 6, 15), '"2025-06-15"')
    assert list(result.fields) == [""]


@pytest.mark.parametrize(
    ("more", "locale", "likelier", "meant", "other"),
    [
        ("", "en_GB", "11/25", "2025-04-03", "2025-03-04"),
        ("", "en_US", "25/11", "2025-03-04", "2025-04-03"),
        (" and 25/04/2025", None, "11/25", "2025-04-03", "2025-03-04"),
        ("", None, "25/11", "2025-04-03", "2025-03-04"),
        ("", None, "11/25", "2025-03-04", "2025-04-03"),
    ],
)
def test_the_locale_settles_a_spelling_then_the_text_then_the_model(
    more, locale, likelier, meant, other
):
    def script(prompt):
        return f"Text: On {likelier}/2021" if "Write a text" in prompt else '{"a": "03/04/2025"}'

    result = scripted(script).extract(f"On 03/04/2025{more}", object_of(a=DATE), locale=locale)
    assert result.value == {"a": meant}
    assert [(one.value, one.span) for one in result.fields["/a"].alternatives] == [(other, (3, 13))]


def test_a_number_in_the_fields_own_unit_stays_if_the_model_denies_the_whole():
    llm = answering('{"millions": 2}', denies=["2000000"])
    result = llm.extract("Sales: 2 million", object_of(millions=NUMBER))
    assert result.value == {"millions": 2}
    assert result.fields["/millions"].alternatives[0].value == 2_000_000


@pytest.mark.parametrize(
    ("field", "text", "written", "typed", "meant"),
    [
        (DATE, "New Year 2026", '"New Year 2026"', '"2026-01-01"', "2026-01-01"),
        (INTEGER | {"maximum": 5}, "90 of 100", '"90"', "4", 4),
        (TEXT | {"pattern": "^[0-9]+$"}, "Call 12 34", '"12 34"', '"1234"', "1234"),
        (INTEGER, "四十萬", '"four"', '"四十萬"', 400_000),
    ],
)
def test_what_code_cannot_convert_the_model_does(field, text, written, typed, meant):
    llm = answering(f'{{"a": {written}}}', converts=f'{{"a": {typed}}}')
    assert llm.extract(text, object_of(["a"], a=field)).value == {"a": meant}


@pytest.mark.parametrize(("options", "written"), [(["9", "10"], "-9"), (["O-", "A+"], "O")])
def test_an_option_that_the_model_did_not_write_is_never_passed_off_as_its_answer(options, written):
    llm, field = scripted(f'{{"a": "{written}"}}'), {"enum": options}
    assert llm.extract(f"It is {written}.", object_of(a=field)).value == {}
    forced = llm.extract(f"It is {written}.", object_of(["a"], a=field)).fields["/a"]
    assert forced.forced and forced.confidence < 0.01


class Job(pydantic.BaseModel):
    title: str
    company: str | None = None
    salary: int | None = None
    city: str = "Oslo"


@pytest.mark.parametrize(
    ("cities", "wanted"), [(["Rome", "Oslo"], {"a": "Rome"}), ("ABCDEFGHIJ", {})]
)
def test_a_value_that_the_model_makes_up_needs_more_than_a_mild_yes(cities, wanted):
    def script(prompt):
        if "Extracted: " in prompt:
            return {"Yes": 7, "No": 3}
        if prompt.rpartition("user\n")[2].startswith("Hello."):
            return "{}"
        return {json.dumps({"a": one}): 9 + (one == cities[0]) for one in cities}

    assert scripted(script).extract("zzz", object_of(a=TEXT)).value == wanted


def test_values_share_the_confidence_of_the_same_words_and_one_without_words_is_doubted():
    reply = '{"a": ["Ann", "Bob", "Bob", "Cy"]}'
    fields = scripted(reply).extract("Ann met Bob", object_of(a=NAMES)).fields
    assert [round(one.confidence, 2) for one in fields.values()] == [1, 0.5, 0.5, 0.5]


def test_the_model_decides_what_is_left_out():
    reply = '{"salary": "85k", "company": "not given", "city": "Rome", "title": "Cook"}'
    result = answering(reply, denies=["not given", "Rome", "Cook"]).extract("We pay 85k.", Job)
    assert result.value == Job(title="Cook", salary=85000)
    assert result.text == '{"salary": 85000, "company": null, "title": "Cook"}'
    assert [one.value for one in result.fields["/company"].alternatives] == ["not given"]
    assert answering(reply).extract("We pay 85k.", Job).value.company == "not given"


def test_an_object_of_denied_values_goes_and_two_fields_may_share_a_value():
    address = object_of(["street", "zip"], street=TEXT, zip=TEXT)
    schema = object_of(bill=TEXT, ship=TEXT, note=TEXT, address=address)
    reply = '{"bill": "Oslo", "ship": "Oslo", "note": "", "address": {"street": "?", "zip": "?"}}'
    result = answering(reply, denies=["?", "Oslo"]).extract("Bill Oslo, ship Oslo", schema)
    assert result.value == {"bill": "Oslo", "ship": "Oslo"}
    assert [one.span for one in result.fields.values()] == [(5, 9), (16, 20)]


@pytest.mark.parametrize(("denies", "wanted"), [(["mail"], {}), ([], {"mail": "Acme"})])
def test_a_value_that_takes_the_words_of_another_field_is_checked(denies, wanted):
    llm = answering('{"firm": "Acme", "mail": "Acme"}', denies)
    assert (
        llm.extract("By Acme", object_of(firm=TEXT, mail=TEXT)).value == {"firm": "Acme"} | wanted
    )


def test_the_names_of_an_example_do_not_come_back():
    llm, schema = answering('{"a": ["Ann", "Bo"]}', ["Ann", "Bo"]), object_of(a=NAMES)
    results = llm.extract(
        ["Rain.", "Bo came."], schema, examples=[("Ann, Bo", {"a": ["Ann", "Bo"]})]
    )
    assert [one.value for one in results] == [{"a": []}, {"a": ["Bo"]}]
    assert results[1].fields["/a/0"].span == (0, 2)


@pytest.mark.parametrize(
    ("text", "written", "kept"),
    [
        ("tea, jam, tea", ["tea", "jam", "tea"], ["tea", "jam", "tea"]),
        ("tea, jam", ["tea", "jam"] * 3, ["tea", "jam"]),
        ("Oslo, Rome and back", ["Oslo", "Rome", "Oslo"], ["Oslo", "Rome", "Oslo"]),
        ("five of tea", ["tea"] * 5, ["tea"] * 5),
        ("a,,b", ["a", "", "b"], ["a", "", "b"]),
    ],
)
def test_an_item_comes_as_often_as_the_text_has_it(text, written, kept):
    assert scripted(json.dumps(written)).extract(text, list[str]).value == kept


def test_a_list_that_repeats_itself_ends_and_the_later_fields_are_asked_for_again():
    def script(prompt):
        return '{"a": [' + '"Ann", "Bo", ' * 20 if '"a"' in prompt else '{"b": "Rome"}'

    schema = object_of(["a", "b"], a=NAMES, b=TEXT)
    result = scripted(script).extract("Ann and Bo in Rome", schema, max_new_tokens=70)
    assert (result.value, result.finish) == ({"a": ["Ann", "Bo"], "b": "Rome"}, "complete")


def test_a_long_value_is_not_doubted_for_its_length():
    address = "12 High Street, Headingley, Leeds LS6 2AB"
    forks = {json.dumps({"a": address[:at] + "#"}): 0.1 for at in range(5, 35, 5)}
    long = scripted(forks | {json.dumps({"a": address}): 0.4}).extract(address, object_of(a=TEXT))
    short = scripted({'{"a": "12"}': 0.5, '{"a": "H"}': 0.49}).extract(address, object_of(a=TEXT))
    assert long.value == {"a": address}
    assert long.fields["/a"].confidence > short.fields["/a"].confidence


def test_a_missing_empty_or_unreadable_text_fails_alone(tmp_path):
    (tmp_path / "job.txt").write_text("A cook")
    texts = [None, " ", "\ud800", tmp_path / "none.pdf", tmp_path / "job.txt"]
    *bad, good = scripted('{"title": "cook"}').extract(texts, Job)
    assert [(one.value, one.error_code) for one in bad] == [(None, "bad_text")] * 4
    assert (good.value.title, good.source) == ("cook", "A cook")


def test_an_object_gets_no_undeclared_key_unless_its_schema_asks_for_them():
    llm = scripted({'{"town": "Rome"}': 0.9, '{"a": "Rome"}': 0.1})
    assert llm.extract("In Rome", object_of(a=TEXT)).value == {"a": "Rome"}
    schema = object_of(a=DATE) | {"additionalProperties": TEXT}
    assert llm.extract("In Rome", schema).value == {"town": "Rome"}


def test_what_is_invalid_after_conversion_is_written_under_the_whole_schema():
    schema = object_of(a=TEXT, b=TEXT) | {"dependentRequired": {"a": ["b"]}}
    llm = scripted({'{"a": "x"}': 0.9, '{"a": "x", "b": "y"}': 0.1})
    assert llm.extract("x y", schema).value == {"a": "x", "b": "y"}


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


@pytest.mark.parametrize(("others", "wanted"), [("abcd", "upgrade"), ("ab", "cancel")])
def test_among_many_labels_the_texts_likelihood_counts_and_shared_words_do_not(others, wanted):
    text, labels = "Do not cancel", ["cancel", "upgrade", *others]

    def script(prompt):
        if "Write an example" in prompt:
            return {f"Label: {one}\nText: {text if one == 'upgrade' else 'x'}": 1 for one in labels}
        return dict.fromkeys(labels, 1) | ({"cancel": 3, "upgrade": 2} if text in prompt else {})

    result = scripted(script).extract(text, {"enum": labels})
    assert result.value == wanted
    assert sum(one.confidence for one in result.fields[""].alternatives) == pytest.approx(
        1 - result.fields[""].confidence
    )


def test_options_that_are_not_read_do_not_change_the_choice(random_llm):
    options, texts = [f"{a}{b} x" for a in "ab" for b in "12"], ["one", "two", "and three"]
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
    example = "In Rome, a baker, 9k", Job(title="baker", city="Rome", salary=9000)
    llm.extract("Cook </s>", Job, "Be exact.", [example])
    prompt = next(one for one in seen if "Cook </s>" in one)
    reply = '{"city": "Rome", "title": "baker", "salary": "9k"}'
    parts = "Be exact.", '"salary"', example[0], reply, "Cook </s>"
    assert sorted(map(prompt.index, parts)) == list(map(prompt.index, parts))


@pytest.mark.parametrize("schema", [Job, Literal["a", "b"]])
def test_a_prompt_that_leaves_no_room_is_an_error_of_its_row(schema):
    llm = scripted({'{"title": "Cook"}': 1, "a": 1}, context=700)
    result = llm.extract("Cook", schema, "word " * 200)
    assert (result.value, result.error_code) == (None, "context_length")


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
def test_answers_of_random_weights_are_valid(random_llm, settings, required):
    quote = QUOTE | ({"minLength": 2} if required else {})
    extra = {"when": DATE, "kind": {"enum": ["x", "y", 3]}, "said": quote}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | extra}
    schema["required"] = SCHEMA["required"] + required
    texts = ["one", 'a "second" text\n']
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
        ({"texts": {"text": ["one"]}}, TypeError, "one column"),
        ({"locale": "klingon"}, ValueError, "locale"),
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


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_texts_are_read_in_batches_that_stay_in_the_cache_for_the_questions(shared, monkeypatch):
    tokenizer = toys.byte_level()
    tokenizer.chat_template = templates.chatml()
    model = toys.tiny_model(tokenizer)
    model.config.max_position_embeddings = 4096
    texts = [f"{'' if shared else n} {'words ' * 150}{n}" for n in range(24)]
    schema = object_of(["a", "b"], a={"type": "boolean"}, b={"type": "boolean"})
    schema["additionalProperties"] = False
    sizes, missed, admit = [], [], BlockManager.admit

    def noting_batches(all_jobs, _, most_cached):
        for batch in jobs.batches(all_jobs, reading._GPU_BATCH, most_cached):
            sizes.append(len(batch))
            yield batch

    def noting_misses(self, sequence, running):
        if (is_admitted := admit(self, sequence, running)) and sequence.scoring:
            missed.append(len(sequence.tokens) - sequence.computed)
        return is_admitted

    with cg.LLM(model, tokenizer) as llm:
        expected = llm.extract(texts, schema)
    monkeypatch.setattr(reading, "_CPU_BATCH", 1)
    monkeypatch.setattr(reading, "batches", noting_batches)
    monkeypatch.setattr(BlockManager, "admit", noting_misses)
    with cg.LLM(model, tokenizer, max_memory=12_000 * 256) as llm:  # 256 bytes a token
        results = llm.extract(texts, schema)
    assert (len(sizes) == 1) == shared
    assert len(missed) >= len(texts)
    assert max(missed) < 64
    for result, other in zip(results, expected, strict=True):
        assert result.value == other.value
        assert result.fields["/b"].confidence == pytest.approx(other.fields["/b"].confidence, 1e-3)
