"""The second check of an output gives a verdict, or says that it has none."""

import json
import pickle

import pytest

import constrained_gen as cg
from constrained_gen.schema.sources import json_spec

DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
INTEGER, LETTER = {"type": "integer"}, r"^\p{L}$"
DOCUMENTS = {"a.json": {"$schema": DRAFT7, "type": "string", "pattern": LETTER}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"patternProperties": {LETTER: INTEGER}}, {"é": 1, "1": ""}, {"é": ""}),
        ({"patternProperties": {LETTER: True}, "additionalProperties": False}, {"é": 1}, {"1": 1}),
        ({"patternProperties": {r"\ud83d\ude00": INTEGER}}, {"😀": 1}, {"😀": ""}),
        ({"items": {"$schema": DRAFT7, "pattern": r"^[\w-.]$"}}, ["-"], ["/"]),
        ({"properties": {"enum": {"pattern": LETTER}}}, {"enum": "é"}, {"enum": "1"}),
        ({"const": {"$schema": "a"}}, {"$schema": "a"}, {}),
        ({"$ref": "a.json"}, "é", "1"),
        ({"$ref": "./a.json"}, "é", "1"),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"items": [INTEGER]}, [1, ""], [""]),
        ({"$schema": DRAFT4, "items": True, "additionalItems": False, "minItems": 1}, [1], []),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, -1),
    ],
)
def test_values_are_checked_under_all_that_we_read(tokenizer, schema, good, bad):
    good, bad = (json.dumps(value, ensure_ascii=False) for value in (good, bad))
    constraint = cg.json_schema(schema, tokenizer, documents=DOCUMENTS)
    assert constraint.parse(good) == json.loads(good) and not constraint.accepts(bad)
    with pytest.raises(cg.ConstraintError, match="fails the schema"):
        json_spec(schema, documents=DOCUMENTS).value(bad)


@pytest.mark.parametrize(
    ("schema", "text", "cause"),
    [
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, "1", "RecursionError"),
        ({"patternProperties": {LETTER: True}, "unevaluatedProperties": False}, '{"a": 1}', r"\\p"),
    ],
)
def test_a_value_that_cannot_be_checked_is_kept_with_a_warning(tokenizer, schema, text, cause):
    with pytest.warns(UserWarning, match=f"could not check.*{cause}"):
        assert cg.json_schema(schema, tokenizer).parse(text) == json.loads(text)


def test_a_spec_pickles_after_it_has_validated():
    spec = json_spec(INTEGER)
    assert spec.value("1") == pickle.loads(pickle.dumps(spec)).value("1") == 1
