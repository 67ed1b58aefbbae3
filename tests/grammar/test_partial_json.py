"""Partial values, judged by `json` on the whole text."""

import copy
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import constrained_gen as cg
from constrained_gen.grammar.partial_json import PartialJsonParser
from tests import toys
from tests.structural.cases import Script, tagged

TEXTS = st.text('a "\\/\n\x01é😀,:]}', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=10,
)


def grows_into(before, after):
    if isinstance(before, dict):
        kept = list(before) == list(after)[: len(before)]
        return kept and all(grows_into(before[key], after[key]) for key in before)
    if isinstance(before, list):
        return len(before) <= len(after) and all(map(grows_into, before, after))
    if isinstance(before, str):
        return after.startswith(before)
    return type(after) in (int, float) if type(before) in (int, float) else before is after


@settings(max_examples=300)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 4))
@pytest.mark.slow
def test_values_only_grow_and_never_change(value, escaped, indent, stride):
    text = json.dumps([value], ensure_ascii=escaped, indent=indent)
    parser, seen, copies = PartialJsonParser(), [], []
    for end in range(1, len(text) + stride, stride):
        seen.append(parser.value(text[:end]))
        copies.append(copy.deepcopy(seen[-1]))
        assert seen[-1] == PartialJsonParser().value(text[:end])
    assert json.dumps(seen[-1]) == json.dumps(json.loads(text)) and seen == copies
    assert all(itertools.starmap(grows_into, itertools.pairwise(seen)))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" ", None),
        ("-", None),
        ("12", 12),
        ('"a', "a"),
        ('{"a', {}),
        ('{"a": -', {}),
        ('{"a": -12.', {"a": -12}),
        ("[1.5E+", [1.5]),
        ("[tr", [True]),
        (r'["a\u00', ["a"]),
        (r'["a\ud83d\ude0', ["a"]),
        ("[1, <end>]", [1]),
        ("{[1]: 2}", {}),
    ],
)
def test_unfinished_texts(text, value):
    assert PartialJsonParser().value(text) == value


def test_another_text_starts_afresh():
    parser = PartialJsonParser()
    assert [parser.value(text) for text in ("[1, 2", "[1", '{"a": 1')] == [[1, 2], [1], {"a": 1}]


@pytest.mark.parametrize("calling", [False, True])
def test_a_stream_never_loses_a_member(calling):
    tokenizer = tagged("plain")
    text = r'{"a": -12.5, "b\n": [1e-07, true, null, "x\u00e9\ud83d\ude00\\"], "c": {"d": 0.25}}'
    schema, script = {"type": "object"}, text
    constraint = cg.json_schema(schema, tokenizer)
    if calling:
        tools = [{"name": "f", "parameters": schema}]
        constraint = cg.tool_call(tools, tokenizer, format="hermes", parallel=True)
        first = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>\n'
        script = first + f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
    options = {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 300}
    results = list(cg.stream(toys.tiny_model(tokenizer), tokenizer, "a", constraint, **options))
    values = [one.value for one in results]
    if calling:
        begun = itertools.dropwhile(lambda one: len(one.calls) < 2, results)
        values = [one.calls[1].arguments for one in begun]
        assert {one.calls[0].arguments["n"] for one in results[-20:]} == {1}
    assert values[-1] == json.loads(text) and len(values) > 20
    assert all(itertools.starmap(grows_into, itertools.pairwise(values)))
