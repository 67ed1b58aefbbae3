import enum
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLParserLimits

import constrained_gen as cg
from constrained_gen.grammar.backends.llguidance import backend as llguidance
from tests import toys

SCHEMA = {"type": "array", "items": {"type": "integer"}}


def test_every_source_of_a_schema(tokenizer, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA))
    for source in (SCHEMA, json.dumps(SCHEMA), path, str(path), list[int]):
        constraint = cg.json_schema(source, tokenizer)
        assert (constraint.parse("[1, 2]"), constraint.accepts('["a"]')) == ([1, 2], False)


def test_changing_the_schema_later_changes_nothing(tokenizer):
    schema = {"type": "integer"}
    constraint = cg.json_schema(schema, tokenizer)
    schema["type"] = "string"
    assert constraint.parse("1") == 1


def test_parse_takes_ids_up_to_eos(tokenizer):
    ids = tokenizer.encode("[10]", add_special_tokens=False)
    constraint = cg.json_schema(SCHEMA, tokenizer)
    assert constraint.parse([*ids, tokenizer.eos_token_id, 50, 50]) == [10]
    with pytest.raises(cg.Incomplete):
        constraint.parse(ids[:-1])
    with pytest.raises(cg.ConstraintError, match=r"does not allow 'x\]' after '\[1'"):
        constraint.parse("[1x]")
    with pytest.raises(TypeError, match="row by row"):
        constraint.parse([ids, ids])


@settings(max_examples=50)
@given(st.lists(st.text(max_size=6), min_size=1, max_size=4), st.text(max_size=3))
@pytest.mark.slow
def test_options_stay_text(tokenizer, options, other):
    constraint = cg.choice(options, tokenizer)
    assert all(constraint.parse(option) == option for option in options)
    assert constraint.accepts(other) == (other in options)


def test_a_long_list_of_options(tokenizer):
    constraint = cg.choice([f'"{number}"/é' for number in range(0, 3000, 2)] + [""], tokenizer)
    texts = ['"2998"/é', '"20"/é', "", '"2999"/é', '"20"']
    assert list(filter(constraint.accepts, texts)) == texts[:3]


def test_string_enum_members_are_their_values(tokenizer):
    mood = enum.Enum("Mood", {"GOOD": "good"}, type=str)
    assert cg.choice(mood, tokenizer).accepts("good")


def test_a_compiled_pattern_keeps_its_flags(tokenizer):
    assert cg.regex(re.compile("a b", re.IGNORECASE | re.VERBOSE), tokenizer).accepts("AB")


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda t: cg.regex("(", t), cg.ConstraintError, "malformed"),
        (lambda t: cg.regex(r"(a)\1", t), cg.ConstraintError, "backreference"),
        (lambda t: cg.regex("a^b", t), cg.ConstraintError, "No text"),
        (lambda t: cg.lark("start: missing", t), cg.ConstraintError, "missing"),
        (lambda t: cg.choice([], t), ValueError, "at least one"),
        (lambda t: cg.choice("yes", t), TypeError, "list of strings"),
        (lambda t: cg.json_schema(["a"], t), TypeError, "choice"),
        (lambda t: cg.json_schema({}, t, whitespace="none"), ValueError, "compact"),
        (lambda t: cg.regex("a", t, engine="other"), ValueError, "llguidance"),
        (lambda t: cg.regex("a", t, eos_token_id=[]), cg.ConstraintError, "EOS"),
    ],
)
def test_bad_input(tokenizer, build, error, words):
    with pytest.raises(error, match=words):
        build(tokenizer)


def test_an_engine_failure_in_mid_run_raises(tokenizer, monkeypatch):
    monkeypatch.setattr(llguidance, "_LIMITS", LLParserLimits(max_items_in_row=30))
    constraint = cg.lark('%llguidance {}\nstart: part\npart: "a" part | "a"', tokenizer)
    letters = tokenizer.encode("a", add_special_tokens=False) * 60
    with pytest.raises(cg.ConstraintError, match="llguidance failed after"):
        toys.allowed_after(constraint.logits_processor(), letters, len(tokenizer))


def test_a_dead_end_raises():
    tokenizer = toys.unigram()
    processor = cg.lark('start: "a" | "b" "{"', tokenizer).logits_processor()
    with pytest.raises(cg.DeadEnd, match=r"Row 0.*'b'"):
        toys.allowed_after(processor, tokenizer.convert_tokens_to_ids(["b"]), len(tokenizer))


def test_a_choice_among_many_that_begin_alike(model, tokenizer):
    options = ["item", *(f"item {number}{'é' * (number % 3)}" for number in range(3000))]
    constraint = cg.choice(options, tokenizer)
    for spare in (0, 1, 9):
        settings = {"do_sample": True, "max_new_tokens": constraint.min_tokens + spare}
        results = cg.generate(model, tokenizer, ["a"] * 8, constraint, **settings)
        assert {result.value for result in results} <= set(options)
    for text in ("item 2999éé", "item 299", "item 1é", "item ", "item 3000"):
        state = constraint._compiled._backend.language.start().feed(text.encode())
        assert (state is not None and state.finish() == b"") == (text in options)


def test_its_repr_names_the_backend_that_runs(tokenizer):
    size = f"{len(tokenizer)} tokens"
    assert repr(cg.gbnf('root ::= "a"', tokenizer)) == f"<Constraint gbnf, earley, {size}>"
    assert repr(cg.regex("a", tokenizer)) == f"<Constraint regex, llguidance, {size}>"
