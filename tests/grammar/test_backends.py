"""One contract for all three engines."""

import json
import random
import re

import numpy as np
import pytest
import torch

import constrained_gen as cg
from constrained_gen.masks.bits import to_flags
from tests import cases, toys
from tests.cases import judge

ENGINES = ["llguidance", "outlines", "lm-format-enforcer"]
engines = pytest.mark.parametrize("engine", ENGINES)
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SMALL = {"type": "integer", "minimum": 1, "maximum": 3}

SOURCES = {
    "object": cases.SCHEMA,
    "regex": cases.PATTERN,
    "first_alternative": "a|ab|abc?d*",
    "empty": "(é|日本|🙂)*",
    "classes": r"\w\d\s\W\D\S.[^a-y]",
    "json_like": r'\{"a":1(,"a":1){1,200}\}',
    "explosive": "[ab]*a[ab]{24}",
    "long_text": ".{20,300}",
    "bounds": {"type": "number", "exclusiveMinimum": -2.5, "maximum": 17},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 5000},
    "escapes": {"enum": ['a"b', "c\\d", "é\n", 1.5, None, True, [1, 2], {"k": "."}]},
    "length": {"type": "string", "minLength": 12, "maxLength": 15},
    "pattern": {"type": "string", "pattern": '^[a"\\\\]+\\d$', "maxLength": 5},
    "not": {"type": "string", "maxLength": 1, "not": {"enum": ["a", ""]}},
    "unique": {"type": "array", "items": SMALL, "uniqueItems": True, "minItems": 2},
    "contains": {"type": "array", "items": SMALL, "contains": {"const": 3}, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [SMALL, {"type": "null"}], "items": False},
    "keys": {
        "type": "object",
        "propertyNames": {"pattern": "^[ab]$"},
        "additionalProperties": SMALL,
    },
    "mapping": {"type": "object", "additionalProperties": SMALL, "maxProperties": 3},
    "optional": {"type": "object", "properties": {"a": SMALL, "b": STRING}, "required": ["b"]},
    "untyped": {"properties": {"a": {"type": "number"}, "b": {"items": INTEGER}}},
    "one_of": {"oneOf": [SMALL, {"type": "integer", "minimum": 3, "maximum": 5}]},
}
TREE = {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}


def build(source, tokenizer, engine, **options):
    builder = cg.regex if isinstance(source, str) else cg.json_schema
    return builder(source, tokenizer, engine=engine, **options)


def allowed(matcher, vocabulary):
    row = np.full(vocabulary.words, -1, np.int32)
    matcher.fill_bitmask(row)
    return [token for token in np.flatnonzero(to_flags(row)[: len(vocabulary.table)]).tolist()
            if vocabulary.table[token]]  # fmt: skip


@engines
@pytest.mark.parametrize("name", SOURCES)
def test_masks_advance_rollback_and_fork_agree(tokenizer, name, engine):
    constraint = build(SOURCES[name], tokenizer, engine)
    vocabulary, matcher = constraint._compiled.vocabulary, constraint._compiled._backend.matcher()
    rng, masks = random.Random(0), []
    for _ in range(9):
        mask = allowed(matcher, vocabulary)
        assert mask or matcher.accepting
        for token in (token for token, data in enumerate(vocabulary.table) if data):
            taken = matcher.accept_token(token)
            assert taken == (token in mask), vocabulary.table[token]
            matcher.rollback(int(taken))
        if not mask:
            break
        masks.append(mask)
        assert matcher.fork().accept_token(mask[0]) and allowed(matcher, vocabulary) == mask
        assert matcher.accept_token(rng.choice(mask))
    fork = matcher.fork()
    for mask in reversed(masks):
        fork.rollback(1)
        assert allowed(fork, vocabulary) == mask


def random_outputs(constraint, tokenizer, budget, rows=8):
    """Uniform choices find what a model would not."""
    torch.manual_seed(0)
    processor, ids = constraint.logits_processor(budget), torch.zeros(rows, 1, dtype=torch.long)
    for _ in range(budget):
        scores = processor(ids, torch.rand(rows, len(tokenizer)))
        ids = torch.cat([ids, scores.argmax(dim=1, keepdim=True)], dim=1)
    return [cases.text_of(tokenizer, row) for row in ids[:, 1:].tolist()]


@engines
@pytest.mark.parametrize("name", SOURCES)
def test_random_outputs_are_valid(tokenizer, name, engine):
    constraint = build(SOURCES[name], tokenizer, engine)
    for spare in (0, 25):
        for text in random_outputs(constraint, tokenizer, constraint.min_tokens + spare):
            judge(SOURCES[name], text)
            assert constraint.accepts(text)


@engines
@pytest.mark.parametrize("family", ["byte_fallback", "unigram"])
def test_sentencepiece(family, engine):
    tokenizer, source = toys.FAMILIES[family](), {"type": "array", "items": STRING}
    for text in random_outputs(build(source, tokenizer, engine), tokenizer, 14):
        judge(source, text)


@engines
def test_every_alternative_of_a_regex_is_reachable(tokenizer, engine):
    pattern = SOURCES["first_alternative"]
    constraint = cg.regex(pattern, tokenizer, engine=engine)
    for text in ["", "a", "ab", "abc", "abd", "abcdd", "ac", "abcc"]:
        assert constraint.accepts(text) == bool(re.fullmatch(pattern, text))
    options = ["a.b", "a", "(é)", ""]
    constraint = cg.choice(options, tokenizer, engine=engine)
    assert all(map(constraint.accepts, options)) and not constraint.accepts("axb")


@engines
def test_whitespace_and_key_order(tokenizer, engine):
    value = {"name": "a b", "age": 20, "tags": ["a", "b"]}
    spellings = {
        "compact": json.dumps(value, separators=(",", ":")),
        "single_line": json.dumps(value),
        "indented": json.dumps(value, indent=4),
    }
    for style in ("compact", "single_line", "flexible"):
        constraint = cg.json_schema(cases.SCHEMA, tokenizer, engine=engine, whitespace=style)
        for name, text in spellings.items():
            assert constraint.accepts(text) == (style in (name, "flexible")), (style, name)
    for text in (json.dumps(value, indent=40), " " + json.dumps(value), json.dumps(value) + " "):
        assert not constraint.accepts(text)
    backwards = json.dumps(dict(reversed(value.items())))
    constraint = cg.json_schema(cases.SCHEMA, tokenizer, engine=engine, key_order="any")
    assert constraint.accepts(backwards)
    declared = cg.json_schema(cases.SCHEMA, tokenizer, engine=engine, key_order="declared")
    assert declared.accepts(json.dumps(value)) and not declared.accepts(backwards)
    assert not constraint.accepts(backwards[:-1] + ', "age": 20}')
    for text in random_outputs(constraint, tokenizer, 50):
        judge(cases.SCHEMA, text)


@engines
@pytest.mark.parametrize("indent", [0, 61, 63, 64])
def test_masks_bound_indentation(engine, indent):
    tokenizer = toys.byte_level()
    tokenizer.add_tokens(["   ", "\n" + " " * 65])
    compiled = build({"type": "array", "items": SMALL}, tokenizer, engine)._compiled
    vocabulary, matcher = compiled.vocabulary, compiled._backend.matcher()
    assert matcher.accept_tokens(vocabulary.byte_ids(b"[\n" + b" " * indent))
    texts = {vocabulary.table[token] for token in allowed(matcher, vocabulary)}
    assert (b" " in texts, b"   " in texts) == (indent <= 63, indent <= 61)
    assert matcher.accept_tokens(vocabulary.byte_ids(b"1"))
    assert len(tokenizer) - 1 not in allowed(matcher, vocabulary)


@engines
@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (INTEGER, "01"),
        (INTEGER, "1e-1"),
        ({"type": "number"}, "1."),
        (STRING, '"a\tb"'),
        (STRING, r'"\x"'),
        (SOURCES["mapping"], '{"a":1,"a":2}'),
        ({"type": "array", "items": INTEGER}, "[1,]"),
    ],
)
def test_broken_json_is_not_accepted(tokenizer, engine, schema, text):
    assert not cg.json_schema(schema, tokenizer, engine=engine).accepts(text)


@pytest.mark.parametrize(
    ("schema", "keyword", "pointer"),
    [
        (TREE, "$ref", "/properties/next/$ref"),
        ({"type": "array"}, "items", "/items"),
        ({"type": "object"}, "additionalProperties", "/additionalProperties"),
        ({"type": "object", "properties": {"a": {}}}, "type", "/properties/a/type"),
    ],
)
def test_only_outlines_refuses_unbounded_nesting(tokenizer, schema, keyword, pointer):
    with pytest.raises(cg.UnsupportedSchema, match=re.escape(pointer)) as caught:
        cg.json_schema(schema, tokenizer, engine="outlines")
    assert (caught.value.keyword, caught.value.pointer) == (keyword, pointer)
    for engine in ("llguidance", "lm-format-enforcer"):
        for text in random_outputs(build(schema, tokenizer, engine), tokenizer, 20, rows=4):
            judge(schema, text)


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_only_llguidance_runs_lark(tokenizer, engine):
    assert cg.lark('start: "a"+', tokenizer).accepts("aa")
    with pytest.raises(cg.ConstraintError, match="cannot run a Lark grammar"):
        cg.lark('start: "a"+', tokenizer, engine=engine)


def test_a_missing_engine_names_its_extra(tokenizer, monkeypatch):
    monkeypatch.setattr("constrained_gen.grammar.backends.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install '\.\[outlines\]'"):
        cg.regex("not cached", tokenizer, engine="outlines")


@pytest.mark.parametrize("thinking", [None, cg.Thinking()], ids=["answer", "reply"])
def test_a_constraint_knows_the_backend_that_runs_it(tokenizer, thinking):
    dialect = "%llguidance {}\n"
    for build_one, text, name in [
        (cg.gbnf, 'root ::= "a"+', "earley"),
        (cg.lark, 'start: "a"+', "earley"),
        (cg.lark, dialect + 'start: "a"+', "llguidance"),
        (cg.lark, dialect + 'start: s\ns: s s | "a"', "earley"),  # ambiguous
        (cg.regex, "a+", "llguidance"),
    ]:
        compiled = build_one(text, tokenizer, thinking=thinking)._compiled
        assert (compiled.engine, compiled.backend_name) == ("llguidance", name), text
    compiled = cg.regex("a+", tokenizer, engine="outlines", thinking=thinking)._compiled
    assert compiled.backend_name == "outlines"
