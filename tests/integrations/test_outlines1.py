"""outlines 1.x: its types as constraints, and our processor in its Generator."""

import outlines
import pytest
from outlines import types
from torch._dynamo import config

import constrained_gen as cg
from tests import cases, toys
from tests.cases import PATTERN, PROMPTS, SCHEMA, judge
from tests.grammar.test_backends import engines, random_outputs
from tests.wide import IMAGE, wide_tokenizer

TERMS = {
    "regex": (types.Regex(PATTERN), PATTERN),
    "schema": (types.JsonSchema(SCHEMA), SCHEMA),
    "choice": (types.Choice(["a.b", "c"]), r"a\.b|c"),
    "mixed_choice": (types.Choice([1.5, "c"]), r"1\.5|c"),
    "built_in": (types.ipv4, types.ipv4.pattern),
    "composed": ("n. " + types.digit.between(2, 3) + types.either("!", "?"), r"n\. \d{2,3}[!?]"),
}


@engines
@pytest.mark.parametrize("name", TERMS)
def test_types_are_constraints(model, tokenizer, name, engine):
    term, source = TERMS[name]
    judge(source, cg.generate(model, tokenizer, "yes", term, engine=engine, max_new_tokens=40).text)


def test_every_built_in_type(tokenizer):
    terms = [term for term in vars(types).values() if isinstance(term, types.Regex)]
    assert len(terms) > 15
    for term in terms:
        if term is types.isbn:  # its lookaheads may be refused, but never ignored
            continue
        constraint = cg.regex(term, tokenizer)
        for text in random_outputs(constraint, tokenizer, constraint.min_tokens + 3, rows=2):
            judge(term.pattern, text)


def test_a_grammar(model, tokenizer):
    term = types.CFG('start: "(" start ")" | "a"')
    text = cg.generate(model, tokenizer, "yes", term, max_new_tokens=9).text
    assert text == "(" * (len(text) // 2) + "a" + ")" * (len(text) // 2)


def test_what_would_be_ignored_is_refused(tokenizer):
    with pytest.raises(cg.UnsupportedSchema, match="whitespace_pattern"):
        cg.json_schema(types.JsonSchema(SCHEMA, whitespace_pattern="[ ]*"), tokenizer)
    with pytest.raises(cg.UnsupportedSchema, match="inside Sequence"):
        cg.regex("x" + types.JsonSchema(SCHEMA), tokenizer)
    compact = cg.json_schema(types.JsonSchema({"const": [1]}, whitespace_pattern=""), tokenizer)
    assert compact.accepts("[1]") and not compact.accepts("[ 1]")


@pytest.mark.parametrize("budget", [None, 32])
def test_generator_single_and_batched(budget):
    tokenizer = toys.byte_level()
    model = outlines.from_transformers(toys.tiny_model(tokenizer), tokenizer)
    processor = cases.build(SCHEMA, tokenizer).logits_processor(budget)
    generator = outlines.Generator(model, processor=processor)
    options = {"max_new_tokens": budget or cases.AMPLE}
    for text in [generator("yes", **options), *generator.batch(PROMPTS, **options)]:
        judge(SCHEMA, text)


@pytest.fixture
def dynamo_restored():
    """Building outlines' processor changes this for the process. monkeypatch would delete it."""
    with config.patch(suppress_errors=False):
        yield


@pytest.mark.slow
def test_a_tokenizer_wider_than_the_head(monkeypatch, dynamo_restored):
    monkeypatch.setattr("torch.compile", lambda function=None, **options: function or (lambda f: f))
    tokenizer = wide_tokenizer()
    model = outlines.from_transformers(toys.tiny_model(tokenizer, width=IMAGE), tokenizer)
    with pytest.raises(ValueError, match=r"mask|vocab"):
        outlines.Generator(model, types.Regex("[a-z]{8}"))("yes", max_new_tokens=12)
    generator = outlines.Generator(
        model, processor=cg.regex("[a-z]{8}", tokenizer).logits_processor()
    )
    judge("[a-z]{8}", generator("yes", max_new_tokens=12))
