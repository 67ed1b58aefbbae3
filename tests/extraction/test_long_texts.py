"""Texts that are read in parts, by a model that copies what its own part states."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from constrained_gen.tasks.extraction import parts
from tests.api.scripted import scripted
from tests.extraction.test_extract import DATE, FORMATS, NAMES, NUMBER, TEXT, object_of

FILLER = "Nothing here.\n" * 8


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(parts, "WHOLE_TOKENS", 160)
    monkeypatch.setattr(parts, "PART_TOKENS", 160)


def reader(find, denies="\0", **settings):
    def script(prompt):
        text = prompt.rpartition("user\n")[2]
        if "Extracted: " in text:
            return "No" if denies in text.partition("Extracted: ")[2] else "Yes"
        found = find(text)
        if not isinstance(found, dict):
            return json.dumps(found)
        lacking = {json.dumps({key: None}): 0.1 for key in re.findall(r'"(\w+)": \{', prompt)}
        return lacking | {json.dumps({key: one}): 1 for key, one in found.items()}

    return scripted(script, **settings)


def stated(text):
    return dict(re.findall(r"(\w+)=([\w.]+)", text))


def words(result, span):
    return result.source[slice(*span)]


def test_each_value_comes_from_the_part_that_has_it_and_its_span_from_the_whole():
    text = f"Zoë 😀\n{FILLER}name=Ann\n{FILLER * 2}rent=1.5k\n{FILLER}"
    schema = object_of(["rent", "name"], rent=NUMBER, name=TEXT, city=TEXT)
    result = reader(stated).extract(text, schema)
    assert (result.value, result.finish) == ({"rent": 1500, "name": "Ann"}, "complete")
    assert [words(result, one.span) for one in result.fields.values()] == ["1.5k", "Ann"]
    assert not any(one.forced or one.alternatives for one in result.fields.values())


def test_a_single_value_goes_to_its_best_evidence_and_its_rivals_stay():
    text = f"name=Ann\n{FILLER * 2}name=Bob\n{FILLER * 2}name=Ann"
    llm = reader(lambda text: {"name": "Bob"} if "Bob" in text else stated(text))
    result = llm.extract(text, object_of(name=TEXT))
    assert result.value == {"name": "Bob"}
    (rival,) = result.fields["/name"].alternatives
    assert rival.value == words(result, rival.span) == "Ann"


def test_what_parts_make_up_loses_to_a_value_that_stands_in_the_text():
    llm = reader(lambda text: {"day": "2023-01-01", "name": "Nobody"} | stated(text))
    text = f"{FILLER * 2}day=14.3.2011 name=Ann\n{FILLER * 2}"
    result = llm.extract(text, object_of(day=DATE, name=TEXT))
    assert result.value == {"day": "2011-03-14", "name": "Ann"}
    assert not result.fields["/name"].alternatives


def test_a_value_ends_although_the_model_means_to_go_on_to_another_key():
    def script(prompt):
        name = stated(prompt.rpartition("user\n")[2]).get("name")
        going_on = {json.dumps({"name": name, "city": None}): 100}
        return going_on | {json.dumps({"name": f"{name}, or so"}): 1} if name else '{"name": null}'

    result = scripted(script).extract(f"name=Ann\n{FILLER * 2}", object_of(["name"], name=TEXT))
    assert result.value == {"name": "Ann"}


def guessing(guess):
    """A model that always lists something: the part's names, an example's, or else a guess."""

    def script(prompt):
        text, shown = prompt.rpartition("user\n")[2], re.findall(r'\n(\{"a": .*\})', prompt)
        if names := re.findall(r"N\d+x", text):
            return json.dumps({"a": names})
        return shown[0] if shown and guess not in text else {'{"a": ["here"]}': 2, '{"a": ["?': 1}

    return scripted(script)


@pytest.mark.parametrize("names", [["N1x", "N2x"], ["N1x", "N2x", "N3x", "N4x"]])
def test_parts_that_lack_a_lists_items_add_none(names):
    text = f"{FILLER * 2}{' '.join(names)}\n{FILLER * 2}N9x\n{FILLER}"
    result = guessing("\0").extract(text, object_of(a=NAMES))
    assert result.value == {"a": [*names, "N9x"]}


@pytest.mark.parametrize("whole", [160, 2048])
def test_nor_do_names_that_it_passes_over_beside_the_best_ones(monkeypatch, whole):
    monkeypatch.setattr(parts, "WHOLE_TOKENS", whole)
    text = "N1x N2x N3x\n" + "Guess here.\n" * 30
    assert guessing("Guess").extract(text, object_of(a=NAMES)).value == {"a": ["N1x", "N2x", "N3x"]}


@pytest.mark.parametrize(
    "settings", [{}, {"num_return_sequences": 2, "do_sample": True, "seed": 1}]
)
def test_long_answers_of_random_weights_are_valid(random_llm, settings):
    rows = {"type": "array", "items": object_of(["who"], who=TEXT, sum=NUMBER)}
    schema = object_of(["day", "rows"], day=DATE, ok={"type": "boolean"}, names=NAMES, rows=rows)
    results = random_llm.extract([FILLER * 5], schema, max_new_tokens=40, **settings)
    for result in results[0] if settings else results:
        jsonschema.validate(result.value, schema, format_checker=FORMATS)


def test_a_field_that_no_part_states_is_absent_or_else_says_that_it_was_forced():
    text, llm = f"name=Ann\n{FILLER * 2}", reader(lambda text: {"city": "?"} | stated(text), "?")
    assert llm.extract(text, object_of(name=TEXT, city=TEXT)).value == {"name": "Ann"}
    schema = object_of(["name", "rent"], name=TEXT, rent=NUMBER)
    result = reader(stated).extract(text, schema, max_new_tokens=40)
    jsonschema.validate(result.value, schema)
    rent = result.fields["/rent"]
    assert (result.value["name"], rent.forced, rent.confidence) == ("Ann", True, 0)


def test_a_value_that_the_budget_cut_closes_the_answer_only_if_it_wins():
    llm, schema = reader(lambda text: {"name": "x" * 99} | stated(text)), object_of(name=TEXT)
    texts = [f"name=Ann\n{FILLER * 2}", FILLER * 2]
    found, cut = llm.extract(texts, schema, max_new_tokens=24)
    assert (found.value, found.finish, cut.finish) == ({"name": "Ann"}, "complete", "closed")


class Address(pydantic.BaseModel):
    city: str
    zip: str


class Person(pydantic.BaseModel):
    name: str
    job: str | None
    home: Address | None = None


def test_what_the_parts_leave_incomplete_is_null_if_it_may_be():
    llm = reader(lambda text: {"home": stated(text)} if "city=" in text else stated(text))
    result = llm.extract(f"name=Ann\n{FILLER * 2}city=Oslo", Person)
    assert result.value == Person(name="Ann", job=None)
    assert [one.value for one in result.fields["/home"].alternatives] == ["Oslo"]


class Node(pydantic.BaseModel):
    title: str = ""
    kids: list["Node"] = []


@pytest.mark.parametrize("schema", [Node, dict[str, list[dict[str, str]]]])
def test_passages_serve_a_schema_whose_keys_cannot_be_asked_for_alone(schema):
    llm = reader(lambda text: {"kids": [{"title": one} for one in re.findall(r"N\d", text)]})
    result = llm.extract(f"N1 N2 N3 N4\n{FILLER * 2}", schema)
    assert json.loads(result.text) == {"kids": [{"title": f"N{at}"} for at in range(1, 5)]}


def test_lists_are_joined_without_doubles_and_equal_rows_stay():
    def find(text):
        rows = re.findall(r"(\w+) pays (\d+)", text)
        return [{"who": who, "sum": size} for who, size in rows]

    paid = [("Ann", 5), *((f"P{at}", at + 10) for at in range(20)), ("Ann", 5)]
    text = "".join(f"{who} pays {size}\n" for who, size in paid)
    rows = {"type": "array", "items": object_of(["who", "sum"], who=TEXT, sum=NUMBER)}
    result = reader(find).extract(text, rows)
    assert [(one["who"], one["sum"]) for one in result.value] == paid
    assert result.fields["/21/who"].span == (len(text) - 11, len(text) - 8)
    names = reader(lambda part: re.findall(r"Ann|P1\b", part))
    assert names.extract(text, NAMES).value == ["Ann", "P1"]
    assert len(names.extract(text, NAMES | {"maxItems": 1}).value) == 1


def test_a_model_that_lists_a_few_and_stops_reads_again_in_passages():
    names = [f"N{at}x" for at in range(12)]
    llm = reader(lambda part: {"a": re.findall(r"N\d+x", part)[:4]})
    result = llm.extract(" ".join(f"We met {one} there." for one in names), object_of(a=NAMES))
    assert result.value == {"a": names}


def test_so_does_one_that_repeats_its_first_item():
    def find(part):
        names = re.findall(r"N\dx", part)
        return names if len(part) < 130 else names[:1] * 30

    text = " ".join(f"We met N{at}x there today." for at in range(8))
    result = reader(find).extract(text, NAMES, max_new_tokens=50)
    assert result.value == [f"N{at}x" for at in range(8)]


def test_a_text_past_the_context_is_read_in_parts_that_fit(monkeypatch):
    monkeypatch.setattr(parts, "WHOLE_TOKENS", 2048)
    llm = reader(stated, context=600)
    assert llm.extract(FILLER * 6 + "name=Ann", object_of(name=TEXT)).value == {"name": "Ann"}


def test_a_long_text_is_classified_by_all_its_parts():
    def script(prompt):
        return {"cat": 1 + 50 * ("Meow" in prompt), "dog": 1 + 9 * ("Woof" in prompt)}

    assert scripted(script).extract(f"Woof\n{FILLER * 2}Meow", Literal["dog", "cat"]).value == "cat"
