"""A tool that cannot be enforced as it is loses only its faulty rules, and those are named."""

import copy
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import constrained_gen as cg
from constrained_gen.schema.algebra.document import subschemas
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.pointers import keys_of
from constrained_gen.schema.relaxing import relaxed
from constrained_gen.schema.repair import IN_PLACE, INSIDE
from constrained_gen.schema.tools import read_tools
from tests.schema.strategies import VALUES, schemas

BAD = r"\bcat\b"
WORD = {"type": "string", "pattern": BAD}
INTEGER = {"type": "integer"}
DRAFT_3, DRAFT_7 = (f"http://json-schema.org/draft-0{draft}/schema#" for draft in (3, 7))


def arguments(parameters):
    return read_tools([{"name": "f", "parameters": parameters}], "flexible", "any")[0].arguments


def check(parameters):
    schema_language(arguments(parameters))


def requiring(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture
def relax(tokenizer):
    """Whether the relaxed schema's grammar takes a value, and the pointers of what was dropped."""

    def run(schema):
        before = json.dumps(schema)
        with pytest.raises((cg.UnsupportedSchema, ValueError, TypeError)):
            check(schema)
        found, unenforced = relaxed(schema, check, seconds=60)
        assert json.dumps(schema) == before
        assert all(one.reason and "Cannot enforce" not in one.reason for one in unenforced)
        constraint = cg.json_schema(json.loads(arguments(found).schema), tokenizer, key_order="any")
        pointers = [one.pointer for one in unenforced]
        return lambda value: constraint.accepts(json.dumps(value)), pointers

    return run


# A value's schema, the pointers of what is dropped, values that pass, and values that still fail.
_DROPPED = [
    (WORD | {"maxLength": 3}, "/pattern", ["dog"], [1, "long"]),
    ({"type": "string", "pattern": "("}, "/pattern", ["a"], [1]),
    ({"type": "string", "$ref": "#/$defs/gone"}, "/$ref", ["a"], [1]),
    ({"type": "string", "$ref": "https://example.com/a.json"}, "/$ref", ["a"], [1]),
    ({"type": "Widget", "minimum": 1}, "/type", ["a", 1], [0]),
    ({"type": "string", "enum": []}, "/enum", ["a"], [1]),
    ({"type": "string", "enum": "a|b"}, "/enum", ["c"], [1]),
    ({"type": "string", "enum": [1, 2]}, "/enum", ["a"], [1]),
    ({"type": "string", "format": 3, "formatMinimum": "a"}, "/format /formatMinimum", ["a"], [1]),
    (INTEGER | {"minimum": 2, "maximum": 1}, "/maximum", [2], [1]),
    (INTEGER | {"minimum": 0, "maximum": float("inf")}, "/maximum", [9], [-1]),
    (INTEGER | {"multipleOf": 0, "default": float("nan")}, "/multipleOf", [9], ["a"]),
    ({"type": "array", "items": INTEGER, "minItems": 10**9}, "/minItems", [[]], [["a"]]),
    ({"type": "array", "items": [INTEGER, 7]}, "/items/1", [[1, "a"]], [["a"]]),
    ({"type": "string", "const": "x" * 200_000}, "/const", ["a"], [1]),
    ({"properties": {"a": 7, "b": INTEGER}}, "/properties/a", [{"a": 1}], [{"b": ""}]),
    ({"allOf": [INTEGER, {"type": "string"}]}, "/allOf", [1], []),
    (requiring(a=False, b=INTEGER), "/required", [{"b": 1}], [{}, {"a": 1, "b": 1}]),
    (WORD | {"$id": "http://["}, "/pattern", ["a"], [1]),
    ("a city", "", [1, "a"], []),
    # What may stay impossible does.
    ({"anyOf": [{"not": {}}, {"enum": []}, WORD]}, "/anyOf/2/pattern", ["a"], [1]),
    # Where a wider part would make the whole narrower.
    ({"type": "string", "not": WORD}, "/not /not/pattern", ["dog"], [1]),
    ({"oneOf": [WORD, {"const": "dog"}]}, "/oneOf /oneOf/0/pattern", ["dog", "cat"], [1]),
    ({"if": WORD, "then": {"maxLength": 3}}, "/if /if/pattern", ["horse"], []),
    ({"if": INTEGER, "then": {"minimum": 1}, "else": WORD}, "/else/pattern", [1, "a"], [0, None]),
    (
        {"contains": WORD, "maxContains": 1},
        "/contains/pattern /maxContains",
        [["cat", "dog"]],
        [[1]],
    ),
    ({"contains": INTEGER, "minContains": -1}, "/minContains", [[]], []),
    (
        {
            "patternProperties": {BAD: INTEGER, "^s": {"type": "null"}},
            "additionalProperties": False,
        },
        f"/additionalProperties /patternProperties/{BAD}",
        [{"cat": 1}],
        [{"cat": "a"}, {"s": 1}],
    ),
    (
        {"properties": ["a"], "additionalProperties": False},
        "/additionalProperties /properties",
        [{"a": 1}],
        [],
    ),
    ({"prefixItems": {}, "items": False}, "/items /prefixItems", [[1]], []),
    (
        {"allOf": [{"$ref": "#/gone"}], "unevaluatedProperties": False},
        "/allOf/0/$ref /unevaluatedProperties",
        [{"a": 1}],
        [],
    ),
    (
        {"allOf": [{"properties": {"a": WORD}}], "unevaluatedProperties": False},
        "/allOf/0/properties/a/pattern",
        [{"a": "dog"}],
        [{"b": 1}],
    ),
]
_MENDED = [
    ({"type": "int"}, "", [1], [1.5]),
    ({"type": ["String", None]}, "", ["a", None], [1]),
    ({"type": "any"}, "", [1, "a"], []),
    ("string", "", ["a"], [1]),
    ({"type": "list", "items": "float", "uniqueItems": "true"}, "", [[1.5]], [["a"], [1, 1]]),
    ({"type": "string", "maxLength": "2", "enum": None}, "", ["ab"], ["abc"]),
    (INTEGER | {"divisibleBy": 2, "minimum": 0, "exclusiveMinimum": True}, "", [2], [0, 3]),
    ({"type": "dict", "properties": [], "required": "a"}, "", [{"a": 1}], [{}]),
    (
        {"properties": {"a": INTEGER | {"required": True}, "b": INTEGER | {"required": False}}},
        "",
        [{"a": 1}],
        [{"b": 1}, {"a": 1, "b": ""}],
    ),
]


@pytest.mark.parametrize(("value", "dropped", "good", "bad"), _DROPPED + _MENDED, ids=lambda _: "")
def test_only_the_faulty_rule_goes(relax, value, dropped, good, bad):
    accepts, pointers = relax(requiring(x=value, n=INTEGER))
    expected = dropped.split() or [""] * (value == "a city")
    assert pointers == [f"/properties/x{one}" for one in expected]
    assert [one for one in good + bad if accepts({"x": one, "n": 1})] == good
    neighbours = [{"x": good[0]}, {"x": good[0], "n": ""}, {"x": good[0], "n": 1, "other": 1}]
    assert not any(map(accepts, neighbours))


@pytest.mark.parametrize(
    ("schema", "dropped", "good", "bad"),
    [
        ({"a": WORD, "type": INTEGER}, "/a/pattern", [{"a": "", "type": 1}], [{"a": 1}, {"b": 1}]),
        ({"type": "array", "items": INTEGER}, "/type", [{}], [[]]),
        ({"$ref": "#/$defs/a", "$defs": {"a": INTEGER}}, "/$defs/a/type", [{}], [1]),
        ({"$ref": "#/gone", "properties": {"a": INTEGER}}, "/$ref", [{"b": 1}], [{"a": ""}]),
        ({"$schema": 7} | requiring(a=INTEGER), "", [{"a": 1}], [{}]),
        (
            {"$schema": DRAFT_3, "extends": {"properties": {"a": {"required": True}}}},
            "",
            [{"a": 1}],
            [{}],
        ),
        (
            {"properties": {}, "patternProperties": {BAD: INTEGER}},
            f"/patternProperties/{BAD}",
            [{"cat": 1}],
            [{"cat": ""}],
        ),
        (requiring(a={"$ref": "#"}, b=INTEGER), "/required", [{"b": 1}], [{}]),
        (
            {"$schema": DRAFT_7, "$ref": "#/definitions/a", "required": ["b"]}
            | {"definitions": {"a": requiring(a={"$ref": "#/gone", "type": "null"})}},
            "/definitions/a/properties/a/$ref",
            [{"a": 1, "b": 1}],
            [{"a": 1}, {"b": 1}],
        ),
        (
            requiring(a={"$ref": "#/parts/w"}, b={"not": {"$ref": "#/parts/w"}})
            | {"parts": {"w": WORD}, "$defs": {"unused": WORD}},
            "/parts/w/pattern /properties/b/not",
            [{"a": "cat", "b": "dog"}],
            [{"a": 1, "b": 1}],
        ),
        (
            requiring(a={"oneOf": [WORD, INTEGER]}, b={"$ref": "#/properties/a/oneOf/1"}),
            "/properties/a/oneOf /properties/a/oneOf/0/pattern",
            [{"a": "", "b": 1}],
            [{"a": "", "b": ""}],
        ),
        (
            requiring(a={"$ref": "n.json"}, b=WORD) | {"$defs": {"n": INTEGER | {"$id": "n.json"}}},
            "/properties/b/pattern",
            [{"a": 1, "b": ""}],
            [{"a": "", "b": ""}],
        ),
        (["a"], None, [{"a": 1}], [[]]),
    ],
    ids=lambda _: "",
)
def test_roots_and_references(relax, schema, dropped, good, bad):
    accepts, pointers = relax(schema)
    assert pointers == ([""] if dropped is None else dropped.split())
    assert list(filter(accepts, good + bad)) == good


def test_deep_nesting_is_kept(relax):
    schema, good, bad = INTEGER, 1, ""
    for level in range(120):
        schema = {"type": "object", "properties": {"a": schema}}
        good, bad = ({"a": good}, {"a": bad}) if level else ({}, {})
    assert relax(schema)[1] == []
    validator = jsonschema.Draft202012Validator(relaxed(schema, check)[0])
    assert validator.is_valid(good)
    assert not validator.is_valid(json.loads(json.dumps(bad).replace("{}", '{"a": ""}')))


@pytest.mark.slow
@pytest.mark.parametrize("link", [lambda a: {"allOf": [a]}, lambda a: requiring(a=a, b=a)])
def test_long_chains_are_cut(relax, link):
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(600)}
    schema = requiring(n=INTEGER) | {"$defs": links | {"d600": {}}}
    schema["properties"]["x"] = {"$ref": "#/$defs/d0"}
    found, unenforced = relaxed(schema, check)
    check(found)
    assert unenforced
    assert found["properties"]["n"] == INTEGER


@pytest.mark.parametrize(
    "fault",
    [
        lambda at: {"type": "string", "pattern": f"{BAD}{at}"},
        lambda at: {"$ref": f"other{at}.json"},
        lambda at: {"type": "string", "enum": []},
        lambda at: {"type": "array", "uniqueItems": True, "minItems": 200 + at},
        lambda at: {"allOf": [INTEGER, {"const": f"{at}"}]},
    ],
)
def test_many_faults_take_few_compilations(fault):
    tried = []
    schema = requiring(**{f"p{at}": fault(at) for at in range(100)})
    _, unenforced = relaxed(schema, lambda one: (tried.append(one), check(one)), seconds=60)
    assert sorted(keys_of(one.pointer)[1] for one in unenforced) == sorted(schema["properties"])
    assert len(tried) <= 2


def test_a_refusal_without_a_pointer_is_traced():
    def engine(schema):
        if "multipleOf" in json.dumps(schema):
            raise RuntimeError("No steps.")

    schema = requiring(a=INTEGER | {"minimum": 1}, b=INTEGER | {"multipleOf": 2, "maximum": 9})
    found, unenforced = relaxed(schema, engine, seconds=60)
    assert unenforced == [("/properties/b/multipleOf", "multipleOf", "No steps")]
    assert found["properties"] == {"a": INTEGER | {"minimum": 1}, "b": INTEGER | {"maximum": 9}}


def test_with_no_time_left_types_and_required_stay():
    schema = requiring(a=INTEGER | {"minimum": 2, "maximum": 1})
    found, unenforced = relaxed(schema, check, seconds=0)
    assert (found["properties"], found["required"]) == ({"a": INTEGER}, ["a"])
    assert [one.keyword for one in unenforced] == ["maximum", "minimum"]


def test_a_check_that_nothing_passes_has_its_error_raised():
    with pytest.raises(ZeroDivisionError):
        relaxed(requiring(a=WORD), lambda _: 1 / 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, deadline=None)
@given(schemas(), st.lists(VALUES, min_size=8, max_size=8), st.data())
def test_whatever_is_lost_valid_values_stay_valid(schema, values, data):
    schema = json.loads(json.dumps(requiring(x=schema) | {"additionalProperties": False}))
    faulty = copy.deepcopy(schema)
    nodes = subschemas(faulty["properties"]["x"], tuple(sorted(IN_PLACE | INSIDE)))
    places = [(node, name) for node in nodes for name in node if name != "const"]
    for node, name in data.draw(st.lists(st.sampled_from(places), max_size=2)) if places else ():
        node[name] = "(" if name != "required" else 7
    original = jsonschema.Draft202012Validator(schema)
    wider = jsonschema.Draft202012Validator(json.loads(arguments(relaxed(faulty, check)[0]).schema))
    for value in values:
        assert wider.is_valid({"x": value}) or not original.is_valid({"x": value})
