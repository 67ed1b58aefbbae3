"""What is built for a tokenizer is freed with it."""

import gc
import pickle
import weakref

import pytest

import constrained_gen as cg
from constrained_gen.grammar.backends.base import Grammar
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.vocabulary import Vocabulary
from tests import toys

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
TOOL = {"name": "f", "parameters": SCHEMA}
BUILDERS = {
    "json": lambda t: cg.json_schema(SCHEMA, t),
    "outlines": lambda t: cg.regex("[a-z]+", t, engine="outlines"),
    "lm-format-enforcer": lambda t: cg.json_schema(SCHEMA, t, engine="lm-format-enforcer"),
    "lark": lambda t: cg.lark('start: "(" start ")" | "x"', t),
    "tools": lambda t: cg.tool_call(
        [TOOL], t, format="hermes", tool_choice="required", thinking=cg.Thinking(max_tokens=2)
    ),
    "unpickled": lambda t: pickle.loads(pickle.dumps(cg.choice(["a", "b"], t))),
}


def alive():
    gc.collect()
    kinds = (Vocabulary, TokenClasses, Grammar)
    return weakref.WeakSet(one for one in gc.get_objects() if issubclass(type(one), kinds))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.slow
def test_tables_and_grammars_go_with_the_tokenizer_and_its_constraints(name):
    before = alive()
    tokenizer = toys.byte_level(size=333)  # a size of its own, so that it shares no tables
    model, constraint = toys.tiny_model(tokenizer), BUILDERS[name](tokenizer)
    for fast in (True, False):
        budget = constraint.min_tokens + 4
        cg.generate(model, tokenizer, "Go", constraint, max_new_tokens=budget, fast=fast)
    built = alive() - before
    assert any(isinstance(one, Vocabulary) for one in built)
    assert any(isinstance(one, Grammar) for one in built)
    del tokenizer, constraint  # the model stays, and must hold none of it
    gc.collect()
    assert list(built) == []
