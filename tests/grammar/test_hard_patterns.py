"""Intersections of many patterns, which llguidance's lexer cannot hold. `re` is the judge."""

import json
import random
import re

import numpy as np
import pytest
from llguidance import LLParserLimits

import constrained_gen as cg
from benchmarks.harness.judge import fault
from constrained_gen.grammar.backends.llguidance import backend
from constrained_gen.masks.bits import unpack
from tests.grammar.test_lark import check_bitmasks, spelt, walks

BANNED = "|".join(["aa", "bcb", "cé", *(f"{letter}{letter}x" for letter in "defghijklmno")])


def matching(*patterns):
    return [{"pattern": pattern} for pattern in patterns]


def text(**keywords):
    return {"type": "string", **keywords}


SCHEMAS = {
    "banned words": text(pattern=f"^(?!.*({BANNED})).*$", minLength=3, maxLength=5),
    "required words": text(pattern=f"({BANNED})", minLength=4),
    "lengths of one parity": text(pattern=f'^(?!.*({BANNED}))([ab]["é])+$', minLength=3),
    "two lengths": {
        "anyOf": [
            text(pattern=f"({BANNED})", maxLength=3),
            text(minLength=4, maxLength=5, **{"not": {"pattern": BANNED}}),
        ]
    },
    "combinators": text(
        allOf=[
            {"anyOf": matching("^...$", "ab", "bc")},
            {"anyOf": matching("^...$", "ca", "a.*é")},
            {"not": {"allOf": matching("a", "bb")}},
            {"not": {"anyOf": matching("cc", '""')}},
        ],
        maxLength=5,
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas(tokenizer, name):
    schema, constraint = SCHEMAS[name], cg.json_schema(SCHEMAS[name], tokenizer)
    for value in random.Random(0).sample(list(spelt('abcé"', 6)), 800):
        spelling = json.dumps(value, ensure_ascii=False)
        assert constraint.accepts(spelling) == (fault(schema, spelling) is None), value
    check_bitmasks(constraint, tokenizer)
    assert not any(fault(schema, output) for output in walks(constraint, tokenizer))


@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
def test_a_long_list_of_banned_words(tokenizer, engine):
    chance = random.Random(0)
    words = ["aa", "bbb", *("".join(chance.choices("abcdefgh", k=4)) for _ in range(200))]
    pattern = f"(?!.*({'|'.join(words)})).{{20,200}}"
    for output in walks(cg.regex(pattern, tokenizer, engine=engine), tokenizer, (3,)):
        assert re.fullmatch(pattern, output)


@pytest.mark.extended
def test_many_alternatives_with_a_real_vocabulary(smol_tokenizer):
    groups = [(f"{a}{b}1", f"{b}12") for a, b in ("ab", "bc", "ca")]
    groups += [(r"^\w*$", r"\d\d"), (r"\d\d", "[bc]")]
    parts = [{"anyOf": matching(*group)} for group in groups] + matching("[aA][12].*[zZ]")
    schema = text(allOf=parts, minLength=10, maxLength=20)
    outputs = walks(cg.json_schema(schema, smol_tokenizer), smol_tokenizer, (8,))
    assert not any(fault(schema, output) for output in outputs)


@pytest.mark.parametrize("source", ["[ab]*a[ab]{12}", text(pattern="^[ab]*a[ab]{12}$")], ids=str)
def test_a_row_goes_on_when_the_lexer_reaches_a_limit(tokenizer, monkeypatch, source):
    monkeypatch.setattr(backend, "_LIMITS", LLParserLimits(max_lexer_states=120))
    is_regex = isinstance(source, str)
    compiled = (cg.regex if is_regex else cg.json_schema)(source, tokenizer)._compiled
    chance, (state,) = random.Random(0), compiled.new_states([[0]], 150)
    letters, row = tokenizer.convert_tokens_to_ids(["a", "b"]), np.zeros(state.bitmask_words, "i4")
    for token in tokenizer.encode("" if is_regex else '"') + chance.choices(letters, k=120):
        state.fill_bitmask(row)
        assert token in unpack(row) and state.accept_token(token)
        assert not state.fork().accept_token(tokenizer.convert_tokens_to_ids("c"))
    written = tokenizer.decode(state.tokens).strip('"')
    for ending in ("a" * 13, "b" * 13):
        whole = written + ending if is_regex else json.dumps(written + ending)
        assert compiled.outputs.accepts(whole) == (ending[0] == "a")
