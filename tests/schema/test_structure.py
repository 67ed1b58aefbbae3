"""Objects, arrays, combinators and references: exact on these values, as jsonschema judges them."""

import itertools
import json
import random

import pytest
import torch

import constrained_gen as cg
from benchmarks.harness.judge import fault
from tests import toys

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
MANY = {f"k{index}": INTEGER for index in range(70)}

CASES = [
    ({"oneOf": [INTEGER, {"minimum": 2}]}, [1, 2.5, 3, 1.5, "a"]),
    (
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}, 1],
    ),
    ({"not": {"enum": [1, "a", [1], {"a": 1}]}}, [1, 2, "a", "b", [1], [2], {"a": 1}, {"a": 2}]),
    (
        {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}, "else": False},
        [{"a": 1}, {"a": 1, "b": 1}, {"a": 2, "b": 1}],
    ),
    (DRAFT7 | {"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, [{"a": 1}, {"c": 1}, 1]),
    ({"dependentRequired": {"a": ["b"]}}, [{"a": 1}, {"b": 1, "a": 1}, {"b": 1}]),
    ({"minProperties": 2, "maxProperties": 2}, [{"a": 1}, {"a": 1, "b": 1}, dict.fromkeys("abc")]),
    ({"propertyNames": {"maxLength": 1}}, [{"a": 1}, {"ab": 1}]),
    (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": False},
        [{"ab": 5}, {"ab": 4}, {"ab": 5.5}, {"b": 5.5}, {"c": 1}],
    ),
    (DRAFT7 | {"contains": STRING, "minContains": 0}, [[], ["a"]]),
    (
        {
            "$schema": "https://json-schema.org/draft-07/schema",
            "$ref": "#/a",
            "maximum": 3,
            "a": {},
        },
        [3, 4],
    ),
    ({"oneOf": [{"const": n % 2000} for n in range(2001)]}, [0, 1, 1999, 2000]),
    (
        {"oneOf": [{"properties": {"t": {"enum": [n, 0]}}, "required": ["t"]} for n in (1, 2)]},
        [{"t": 0}, {"t": 1}, {"t": 3}, 1],
    ),
    ({"contains": STRING, "maxContains": 1}, [[], [1, "a"], ["a", "a"]]),
    (
        {"uniqueItems": True},
        [[1, True], [1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [[1], [2]], ["a", "a"]],
    ),
    ({"prefixItems": [INTEGER], "items": STRING, "maxItems": 2}, [[1, "a"], [1, 1], [1, "", ""]]),
    (DRAFT4 | {"items": [INTEGER], "additionalItems": False}, [[1], [1, 1], ["a"]]),
    (DRAFT4 | {"minimum": 1, "exclusiveMinimum": True}, [1, 1.5]),
    (DRAFT7 | {"$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INTEGER}}, [2, "a"]),
    ({"$ref": "#a", "maximum": 1, "$defs": {"a": INTEGER | {"$anchor": "a"}}}, [2, 1]),
    ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": False}}, [{}, {"a": 1}]),
    ({"enum": [[1], [], {"a": 1}], "unevaluatedItems": False}, [[1], [], {"a": 1}]),
    ({"enum": [{"a": 1}, {}], "unevaluatedProperties": False}, [{"a": 1}, {}]),
    ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, [{"a": 1}, {"b": 1}]),
    (
        {"properties": MANY, "required": ["k69"], "additionalProperties": False},
        [{"k69": 1, "k0": 1}, {"k0": 1}],
    ),
    ({"enum": ['"/\\', "a|b", "%json{}", "\n\x7f🙂"]}, ['"/\\', "a", "%json{}", "\n\x7f🙂"]),
]


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_agrees_with_jsonschema(tokenizer, schema, values):
    constraint = cg.json_schema(schema, tokenizer, key_order="any")
    for text in (json.dumps(value, ensure_ascii=False) for value in values):
        assert constraint.accepts(text) == (fault(schema, text) is None), text


@pytest.mark.parametrize("key_order", ["required", "declared", "any"])
def test_no_key_comes_twice(tokenizer, key_order):
    constraint = cg.json_schema({"properties": {"a": INTEGER}}, tokenizer, key_order=key_order)
    assert constraint.accepts('{"a":1,"b":{"b":1},"c":2}')
    for text in (r'{"a":1,"\u0061":"x"}', '{"a":1,"a":1}', '{"b":1,"b":1}', r'{"/":1,"\/":1}'):
        assert not constraint.accepts(text)


def test_a_key_that_is_nearly_a_declared_one_takes_any_value(tokenizer):
    declared = ["a", "ab", "é", 'q"', "\\", ""]
    schema = {"properties": dict.fromkeys(declared, INTEGER)}
    constraint = cg.json_schema(schema, tokenizer)
    for key in [*declared, "abc", "b", "éé", "è", "q", 'q""', "\\\\", '"', " "]:
        for text in (json.dumps({key: value}, ensure_ascii=False) for value in (1, "x")):
            assert constraint.accepts(text) == (fault(schema, text) is None), text


def test_key_order(tokenizer):
    schema = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a"]}
    texts = ['{"a":1,"b":1}', '{"b":1,"a":1}', '{"b":1}']
    for key_order, count in (("declared", 1), ("any", 2)):
        constraint = cg.json_schema(schema, tokenizer, key_order=key_order)
        assert list(filter(constraint.accepts, texts)) == texts[:count]


@pytest.mark.parametrize("fillers", [0, 70])
@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
def test_by_default_only_required_keys_keep_their_order(tokenizer, engine, fillers):
    names = [*(f"k{n}" for n in range(fillers)), "opt", "one", "two"]
    schema = {"type": "object", "properties": dict.fromkeys(names, INTEGER)}
    schema |= {"required": ["two", "one"], "additionalProperties": INTEGER}
    constraint = cg.json_schema(schema, tokenizer, engine=engine)
    for keys in itertools.permutations(["opt", "one", "two", "other"]):
        is_allowed = [key for key in keys if key != "opt"] == ["one", "two", "other"]
        assert constraint.accepts(json.dumps(dict.fromkeys(keys, 1))) == is_allowed, keys


@pytest.mark.parametrize(
    "rule",
    [
        {"dependentRequired": {"a": ["b"]}},
        {"if": {"required": ["c"]}, "then": {"required": ["a", "b"]}},
        {"anyOf": [{"required": ["a", "b"]}, {"not": {"required": ["a"]}}]},
    ],
)
def test_keys_that_only_a_condition_requires_come_in_any_order(tokenizer, rule):
    constraint = cg.json_schema({"properties": dict.fromkeys("abc", INTEGER), **rule}, tokenizer)
    for keys in itertools.permutations("abc"):
        assert constraint.accepts(json.dumps(dict.fromkeys(keys, 1))), keys


def test_whitespace(tokenizer):
    value = {"a": [1, {}], "b": []}
    texts = {
        "compact": json.dumps(value, separators=(",", ":")),
        "single_line": json.dumps(value),
        "indented": json.dumps(value, indent=4),
        "tabs": json.dumps(value, indent="\t").replace("\n", "\r\n"),
        "spaces": "[" + " " * 30 + "]",
        "newlines": "[1,\n\n\n2]",
        "far in": "[\n" + " " * 100 + "]",
    }
    for style, expected in {
        "flexible": ["compact", "single_line", "indented", "tabs"],
        "single_line": ["single_line"],
        "compact": ["compact"],
    }.items():
        constraint = cg.json_schema({}, tokenizer, whitespace=style)
        assert [name for name, text in texts.items() if constraint.accepts(text)] == expected


def test_nullable_holds_only_where_no_draft_is_declared(tokenizer):
    schema = STRING | {"nullable": True}
    assert cg.json_schema(schema, tokenizer).parse("null") is None
    assert cg.json_schema({"nullable": True, "allOf": [STRING]}, tokenizer).parse("null") is None
    assert not cg.json_schema(DRAFT7 | schema, tokenizer).accepts("null")


def test_formats_tell_branches_apart_when_parsing_too(tokenizer):
    schema = {"oneOf": [STRING | {"format": name} for name in ("date", "date-time")]}
    assert cg.json_schema(schema, tokenizer).parse('"2024-01-02"') == "2024-01-02"


def test_parsing_does_not_backtrack(tokenizer):
    schema, text = {"anyOf": [{"pattern": r"^(\w+\s?)*$"}, STRING]}, "a" * 60 + "!"
    assert cg.json_schema(schema, tokenizer).parse(f'"{text}"') == text


def test_a_loop_of_references_adds_nothing(tokenizer):
    loop = {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}
    constraint = cg.json_schema({"anyOf": [loop["a"], INTEGER], "$defs": loop}, tokenizer)
    assert (constraint.parse("1"), constraint.accepts("true")) == (1, False)


def test_other_documents_are_passed_in(tokenizer):
    schema, other = {"$ref": "https://example.com/a.json#/$defs/n"}, {"$defs": {"n": INTEGER}}
    constraint = cg.json_schema(schema, tokenizer, documents={"https://example.com/a.json": other})
    assert (constraint.parse("1"), constraint.accepts("true")) == (1, False)


@pytest.mark.parametrize(
    ("schema", "start", "expected"),
    [
        ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, '["a","', "b"),
        ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, '["a","b"', "]"),
        ({"items": {"enum": [1, 10]}, "uniqueItems": True}, "[1,1", "0"),
        ({"propertyNames": {"pattern": "^[ab]$"}}, '{"a":true,"', "b"),
        ({"propertyNames": {"pattern": "^[ab]$"}}, '{"a":true,"b":true', "}"),
        ({"propertyNames": {"pattern": "^a+$"}}, '{"a":true,"a', "a"),
        (INTEGER | {"multipleOf": 7, "maximum": 99}, "1", "4"),
    ],
)
def test_checks_act_on_the_masks(tokenizer, schema, start, expected):
    processor = cg.json_schema(schema, tokenizer, whitespace="compact").logits_processor()
    ids = tokenizer.encode(start, add_special_tokens=False)
    allowed = toys.allowed_after(processor, ids, len(tokenizer))
    assert {tokenizer.decode([token])[0] for token in allowed} == set(expected)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": ["string", "number"]}, "uniqueItems": True},
        {"type": "array", "items": STRING, "uniqueItems": True},
        {"type": "array", "items": {"type": "string", "maxLength": 1}, "uniqueItems": True},
        {"type": "object", "additionalProperties": {"type": ["object", "null"]}},
        {"type": "array", "items": {"enum": [1, 10, "a"]}},
    ],
)
@pytest.mark.slow
def test_masks_agree_with_stepping_through_forks_and_rollbacks(tokenizer, schema):
    """Shortcuts (token groups, remembered masks) against taking each token in turn."""
    constraint = cg.json_schema(schema, tokenizer)
    grammar, chance = constraint._compiled._planner().grammar, random.Random(0)
    texts = grammar.ids.vocabulary.tokens
    processor, ids = constraint.logits_processor(), []
    for _ in range(80):
        scores = processor(torch.tensor([[0, *ids]]), torch.zeros(1, len(tokenizer)))[0]
        allowed = [token for token in scores.isfinite().nonzero()[:, 0].tolist() if texts[token]]
        matcher = grammar.backend.matcher()
        assert matcher.accept_tokens(ids)
        assert allowed == [
            t for t, text in enumerate(texts) if text and matcher.fork().accept_token(t)
        ]
        liked = [token for token in allowed if set(texts[token]) <= set(b'[{",:a1 null')]
        back = not allowed or chance.random() < 0.1
        ids = ids[:-2] if back else [*ids, chance.choice(liked or allowed)]


def test_schemas_that_need_no_check_have_none(tokenizer):
    closed = {"type": "object", "properties": {"a": STRING}, "additionalProperties": False}
    assert "Checked" not in type(cg.json_schema(closed, tokenizer)._compiled._backend).__name__
