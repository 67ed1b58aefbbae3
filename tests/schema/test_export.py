"""`response_format`. jsonschema judges what an exported schema admits, with nothing to fetch."""

import datetime
import json
import warnings
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic as p
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model
from referencing import Registry

import constrained_gen as cg
from constrained_gen.schema.export import response_format
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, LarkSpec, RegexSpec

DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
TEXT = {"type": "string"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Owner(BaseModel):
    born: datetime.date
    age: int | None = Field(ge=0)
    cat: Cat = Field(description="The first one")
    pet: Cat | Dog = Field(discriminator="kind")
    heirs: list["Owner"]


def closed(**properties):
    rules = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rules}


def nested(levels):
    return closed(a=nested(levels - 1)) if levels else TEXT


def export(source, **options):
    """The schema's description, a judge of it, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = response_format(json_spec(source, **options))
    assert found == json.loads(json.dumps(found)) and found["type"] == "json_schema"
    described = found["json_schema"]
    assert described.keys() == {"name", "schema", "strict"}
    Draft202012Validator.check_schema(described["schema"])
    judge = Draft202012Validator(described["schema"], registry=Registry())
    return described, judge.is_valid, " ".join(str(one.message) for one in caught)


def test_a_recursive_model_is_strict(tokenizer):
    described, admits, said = export(Owner)
    assert (described["name"], described["strict"], said) == ("Owner", True, "")
    fields = described["schema"]["properties"]
    assert fields["heirs"]["items"] == {"$ref": "#"}
    assert fields["cat"] == {"description": "The first one", "anyOf": [{"$ref": "#/$defs/Cat"}]}
    value = {"born": "2000-01-01", "age": None, "cat": {"kind": "cat"}, "pet": {"kind": "dog"}}
    value = value | {"heirs": [value | {"heirs": []}]}
    assert admits(value) and Owner.model_validate(value)
    assert not admits(value | {"age": -1}) and not admits(value | {"pet": {}})
    again = cg.json_schema({"type": "json_schema", "json_schema": described}, tokenizer)
    assert again.accepts(json.dumps(value))


def test_documents_are_bundled():
    documents = {
        "https://example.com/a/item.json": closed(n={"$ref": "../b/item.json#small"}),
        "https://example.com/b/item.json": {
            "$defs": {"item.json": {"$anchor": "small", "type": "integer", "maximum": 3}},
            "type": "string",
        },
        "https://example.com/unused.json": {"title": "unused"},
    }
    schema = closed(a={"$ref": "a/item.json"}, b={"$ref": "b/item.json"})
    described, admits, _ = export(schema | {"$id": "https://example.com/"}, documents=documents)
    assert described["strict"] and len(described["schema"]["$defs"]) == 3
    assert "example.com" not in json.dumps(described)
    assert admits({"a": {"n": 3}, "b": ""})
    assert not admits({"a": {"n": 4}, "b": ""}) and not admits({"a": {"n": 3}, "b": 1})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": DRAFT4, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$schema": DRAFT4, "maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"$schema": DRAFT7, "items": [TEXT], "additionalItems": False}, [""], ["", ""]),
        ({"dependencies": {"a": ["b"], "c": {"required": ["d"]}}}, {"a": 1, "b": 1}, {"c": 1}),
        ({"dependencies": {"a": ["b"]}, "dependentRequired": {"a": ["c"]}}, {}, {"a": 1, "b": 1}),
        ({"$schema": DRAFT7, "$ref": "#/a", "maxLength": 0, "a": TEXT}, "long", 1),
        ({"$ref": "#/$defs/a", "maxLength": 1, "$defs": {"a": TEXT}}, "a", "long"),
        ({"type": "string", "nullable": True}, None, 1),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": TEXT}}, None, 1),
        ({"$dynamicAnchor": "a", "type": "array", "items": {"$dynamicRef": "#a"}}, [[]], [1]),
        ({"items": {"$id": "i", "$ref": "#/$defs/a", "$defs": {"a": TEXT}}}, [""], [1]),
        ({"const": {"$ref": "x", "title": 1}}, {"$ref": "x", "title": 1}, {}),
        (closed(**{"$ref": TEXT, "nullable": True}), {"$ref": "", "nullable": 1}, {"$ref": ""}),
        ({"anyOf": [closed(), closed(a=TEXT)], "required": ["a"]}, {"a": ""}, {}),
        (dict[int, str], {"-12": ""}, {"a": ""}),
        (Decimal, "1.5", "one"),
        (Annotated[Decimal, Field(ge=0)], 1.5, "-1"),
    ],
)
def test_the_meaning_is_kept_in_draft_2020(schema, good, bad):
    described, admits, said = export(schema)
    assert admits(good) and not admits(bad)
    assert '"x-' not in json.dumps(described) and "admits more" not in said


@pytest.mark.parametrize(
    ("python_type", "rules", "value"),
    [
        (p.EmailStr, {"format": "email"}, "josé@münchen.de"),
        (p.condate(gt=datetime.date(2020, 1, 1)), {"format": "date"}, "2020-01-02"),
        (p.PastDatetime, {"format": "date-time"}, "2020-01-02T00:00:00Z"),
        (datetime.time, {"format": "time"}, "10:00:00Z"),
        (datetime.timedelta, {"format": "duration"}, "P1234567D"),
        (p.UUID4, {"format": "uuid"}, "a8098c1a-f86e-41da-bd1a-00112444be1e"),
        (p.constr(strip_whitespace=True, min_length=1), {"minLength": 1}, " a "),
        (p.constr(pattern=r"\Aa+\z"), {"pattern": "^a+$"}, "aa"),
        (p.Base64Bytes, {}, "/w=="),
        (p.SecretStr, {}, ""),
        (Path, {}, "a"),
    ],
)
def test_our_narrowing_is_not_exported(python_type, rules, value):
    model = create_model("M", a=(python_type, ...))
    described, admits, _ = export(model)
    assert described["strict"] and admits({"a": value}) and model(a=value)
    assert described["schema"]["properties"]["a"] == {"title": "A", "type": "string", **rules}


def test_a_naive_time_gets_no_offset():
    described, admits, said = export(create_model("M", a=(p.NaiveDatetime, ...)))
    assert described["strict"] and not said
    assert admits({"a": "2020-01-02T03:04:05"}) and not admits({"a": "2020-01-02T03:04:05Z"})


@pytest.mark.parametrize(
    "source",
    [
        Annotated[Decimal, Field(decimal_places=2)],
        dict[Annotated[int, Field(gt=3)], str],
        p.FutureDate,
        p.IPvAnyNetwork,
        p.ByteSize,
    ],
)
def test_a_limit_that_is_lost_is_announced(source):
    assert "admits more" in export(source)[2]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (True, "top level"),
        (list[int], "top level"),
        (Cat | Dog, "top level"),
        (create_model("M", a=(int, 1)), "also 'a'"),
        (closed(a={"type": "object"}), "#/properties/a is an open object"),
        (closed(a=True), "no type"),
        (closed(a={"type": "array"}), "items"),
        (closed(a={"type": "array", "items": TEXT, "uniqueItems": True}), "'uniqueItems'"),
        (closed(a={"anyOf": [TEXT | {"not": {"const": ""}}]}), "anyOf/0 has 'not'"),
        (closed(a=TEXT | {"format": "uri"}), "'uri'"),
        (closed(a=TEXT | {"pattern": "^(?!a)"}), "lookaround"),
        (create_model("M", a=(Literal['6" nail', "b"], ...)), "quote"),
        (create_model("M", a=(Literal["a\nb"], ...)), "control character"),
        (closed(**{'a"': TEXT}), "quote"),
        (closed(a={"type": "array", "items": TEXT, "const": []}), "lists an array"),
        (create_model("M", a=(p.HttpUrl, ...)), "'uri'"),
    ],
)
def test_what_is_not_strict_says_why(source, reason):
    described, _, said = export(source)
    assert described["strict"] is False and reason in said


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: closed(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": nested(n - 1)}}, 10),
        (lambda n: closed(**{f"k{index}": TEXT for index in range(n)}), 5_000),
        (lambda n: closed(a={"type": "integer", "enum": list(range(n))}), 1_000),
        (lambda n: closed(a=TEXT | {"const": "x" * (n - 1)}), 120_000),
        (
            lambda n: closed(a=TEXT | {"enum": [*map(chr, range(256, 506)), "x" * (n - 250)]}),
            15_000,
        ),
    ],
)
def test_the_size_limits_of_strict_mode(make, limit):
    assert response_format(json_spec(make(limit)))["json_schema"]["strict"] is True
    with pytest.warns(UserWarning, match=f"the limit is {limit:,}"):
        assert response_format(json_spec(make(limit + 1)))["json_schema"]["strict"] is False


def test_names():
    for title, name in {
        "An order (v2)": "An_order_v2",
        "注文": "response",
        "a" * 99: "a" * 64,
    }.items():
        assert export(closed() | {"title": title})[0]["name"] == name
    assert response_format(json_spec(Cat), "my-cat")["json_schema"]["name"] == "my-cat"
    for name in ("", "a b", "a\n", "a" * 65, 3):
        with pytest.raises(ValueError, match="1 to 64"):
            response_format(json_spec(Cat), name)


@pytest.mark.parametrize("spec", [RegexSpec("a"), ChoiceSpec(("a",)), LarkSpec('start: "a"')])
def test_other_constraints_are_refused(spec):
    with pytest.raises(cg.ConstraintError, match=r"json_schema\(\)"):
        response_format(spec)
