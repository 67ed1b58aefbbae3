import json

import pytest
from pydantic import BaseModel

from constrained_gen.automata.json.guessing import Guesser
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.sources import json_spec


class Line(BaseModel):
    item: str
    count: int = 1


class Order(BaseModel):
    note: str
    lines: list[Line]
    first: Line


ORDER = {"note": 'a "b\\', "lines": [{"item": "x", "count": 2}], "first": {"item": "y", "count": 3}}


def guess(text, source=Order, **options):
    guesser = Guesser(schema_language(json_spec(source, **options)))
    for byte in text.encode():
        guesser.feed(bytes([byte]))
    return guesser.guess().text.decode()


@pytest.mark.parametrize(
    "layout",
    [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}],
    ids=str,
)
@pytest.mark.parametrize(("after", "until"), [('\\\\"', "x"), ('"x"', "2"), ("]", "y")])
def test_it_follows_the_layout_up_to_the_next_value(layout, after, until):
    text = json.dumps(ORDER, **layout)
    start = text.index(after) + len(after)
    assert guess(text[:start]) == text[start : text.index(until, start)]


def test_it_stops_where_the_model_has_a_real_choice():
    assert guess('{"note": "", "lines": [{"item": ""}') == guess('{"note": "a\\') == ""


def test_inside_a_value_it_gives_what_follows_its_end():
    assert guess('{"note": "a') == '", "lines": [{"item": "'
    assert guess('{"note": "", "lines": [{"item": "", "count": 1') == "}"
    assert guess('"a', {"type": "string", "minLength": 2}) == ""


def test_it_finishes_a_key_and_gets_past_one_that_is_not_declared():
    assert guess('{"no') == 'te": "'
    schema = {"properties": {"a": {"additionalProperties": {"type": "null"}}, "b": {"const": 7}}}
    assert guess('{"a": {"x\\"": null}', schema) == ', "b": '


def test_an_open_object_is_closed_after_its_last_declared_key():
    schema = {"properties": {"a": {"type": "string"}, "b": {"const": "1"}}, "type": "object"}
    assert guess('{"a": ""', schema) == ', "b": "1"}'
    assert guess('{"a": ""', schema, whitespace="single_line") == ', "b": "1"}'
    assert guess('{"a":""', schema, whitespace="compact") == ',"b":"1"}'


def test_a_regex_gives_its_forced_text():
    guesser = Guesser(Language.of_text(parse(r"\d, then é\d")))
    guesser.feed(b"1")
    assert guesser.guess().text.decode() == ", then é"
