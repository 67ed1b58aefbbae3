"""lm-format-enforcer's parser objects, and the function that replaces its own."""

import json
import pickle

import pytest
import torch
from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    JsonSchemaParser,
    RegexParser,
    SequenceParser,
    StringParser,
    UnionParser,
)
from pydantic import BaseModel, Field

import constrained_gen as cg
from constrained_gen.integrations.lmfe import (
    build_token_enforcer_tokenizer_data,
    build_transformers_prefix_allowed_tokens_fn,
)
from tests import cases
from tests.cases import PATTERN, PROMPTS, SCHEMA, judge
from tests.grammar.test_backends import SOURCES, engines, random_outputs
from tests.hf.test_mismatched_heads import tiny_mllama
from tests.wide import IMAGE, wide_tokenizer


class Pet(BaseModel):
    legs: int = Field(ge=2, le=4)
    weight: float | None = Field(default=None, gt=0.5)


class Owner(BaseModel):
    title: str = Field(max_length=3)
    pets: list[Pet]


class Doubled(CharacterLevelParser):
    """Two characters, each written twice."""

    def __init__(self, text=""):
        self.text = text

    def add_character(self, new_character):
        return Doubled(self.text + new_character)

    def get_allowed_characters(self):
        return "" if self.can_end() else self.text[-1] if len(self.text) % 2 else "aé日"

    def can_end(self):
        return len(self.text) == 4


PARSERS = {
    "schema": (lambda: JsonSchemaParser(SCHEMA), SCHEMA),
    "regex": (lambda: RegexParser(PATTERN), PATTERN),
    "negated": (lambda: RegexParser('"[^"a]{2,5}"'), '"[^"a]{2,5}"'),
    "tree": (
        lambda: SequenceParser(
            [StringParser("é."), UnionParser([RegexParser("a{1,4}"), StringParser("ab")])]
        ),
        r"é\.(a{1,4}|ab)",
    ),
    "custom": (lambda: SequenceParser([Doubled(), StringParser("!")]), r"(aa|éé|日日){2}!"),
}


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", PARSERS)
def test_the_prefix_function(model, tokenizer, name, options):
    make, source = PARSERS[name]
    function = build_transformers_prefix_allowed_tokens_fn(tokenizer, make())
    options |= {"prefix_allowed_tokens_fn": function, "max_new_tokens": 400}
    for text in cases.texts(model, tokenizer, PROMPTS, **options):
        judge(source, text)


@pytest.mark.parametrize("name", PARSERS)
def test_parsers_are_constraints(model, tokenizer, name):
    make, source = PARSERS[name]
    judge(source, cg.generate(model, tokenizer, "yes", make(), max_new_tokens=40).text)
    constraint = pickle.loads(pickle.dumps(cg.json_schema(make(), tokenizer)))
    for text in random_outputs(constraint, tokenizer, constraint.min_tokens + 3, rows=4):
        judge(source, text)


@engines
def test_a_schema_parser_keeps_every_keyword(tokenizer, engine):
    constraint = cg.json_schema(
        JsonSchemaParser(Owner.model_json_schema()), tokenizer, engine=engine
    )
    for text in random_outputs(constraint, tokenizer, 50):
        Owner.model_validate_json(text)
    assert constraint.accepts('{"pets": [{"weight": 0.75, "legs": 2}], "title": ""}')
    for pets in ('{"legs": 5}', '{"legs": 2, "weight": 0.5}', '{"legs": 2, "other": 1}'):
        assert not constraint.accepts(f'{{"title": "", "pets": [{pets}]}}')


def test_the_parsers_config_is_honoured(tokenizer):
    config = CharacterLevelParserConfig(
        max_consecutive_whitespaces=0, force_json_field_order=True, max_json_array_length=1
    )
    schema = {**Owner.model_json_schema(), "required": ["pets", "title"]}
    constraint = cg.json_schema(JsonSchemaParser(schema, config), tokenizer)
    assert constraint.accepts('{"pets":[{"legs":2}],"title":""}')
    assert not constraint.accepts('{"pets":[{"legs":2},{"legs":2}],"title":""}')
    assert not constraint.accepts('{"title":"","pets":[]}')
    assert not constraint.accepts('{"pets": [],"title":""}')


@pytest.mark.parametrize(
    "name", ["bounds", "multiple", "not", "unique", "contains", "tuple", "keys", "one_of"]
)
def test_a_schema_survives_the_trip_through_a_parser(tokenizer, name):
    constraint = cg.json_schema(JsonSchemaParser(SOURCES[name]), tokenizer)
    for text in random_outputs(constraint, tokenizer, constraint.min_tokens + 15, rows=6):
        judge(SOURCES[name], text)


def test_any_json(tokenizer):
    for text in random_outputs(cg.json_schema(JsonSchemaParser(None), tokenizer), tokenizer, 12):
        judge({}, text)


@pytest.mark.parametrize("name", ["object", "keys", "unique"])
@pytest.mark.slow
def test_a_schema_inside_a_sequence(tokenizer, name):
    parser = SequenceParser(
        [StringParser("= "), JsonSchemaParser(SOURCES[name]), StringParser(";")]
    )
    constraint = cg.json_schema(parser, tokenizer)
    for text in random_outputs(constraint, tokenizer, constraint.min_tokens + 12, rows=3):
        assert text.startswith("= ") and text.endswith(";")
        judge(SOURCES[name], text[2:-1])
    assert not constraint.accepts('= {"a":1,"a":1};') and not constraint.accepts("= [1,1];")


def test_a_failing_parser_raises(tokenizer):
    class Broken(Doubled):
        def add_character(self, new_character):
            raise KeyError("oops")

    with pytest.raises(cg.ConstraintError, match="oops"):
        cg.regex(Broken(), tokenizer)


def test_what_cannot_apply_to_a_parser_is_refused(tokenizer):
    with pytest.raises(cg.ConstraintError, match='engine="lm-format-enforcer"'):
        cg.regex(RegexParser("a"), tokenizer, engine="llguidance")
    with pytest.raises(TypeError, match="whitespace"):
        cg.json_schema(RegexParser("a"), tokenizer, whitespace="compact")
    with pytest.raises(TypeError, match="JsonSchemaParser"):
        build_transformers_prefix_allowed_tokens_fn(tokenizer, SCHEMA)


def test_its_own_keywords_and_tokenizer_data(tokenizer):
    function = build_transformers_prefix_allowed_tokens_fn(
        tokenizer_data=build_token_enforcer_tokenizer_data(tokenizer),
        character_level_parser=StringParser("z"),
    )
    assert function(0, torch.tensor([5])).tolist() == tokenizer.encode("z")


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.slow
def test_llama_vision_whose_image_token_has_no_logit(with_model):
    model, tokenizer = tiny_mllama(), wide_tokenizer()
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    schema = {"type": "string", "minLength": 12, "maxLength": 12}
    parser = JsonSchemaParser(schema)
    function = build_transformers_prefix_allowed_tokens_fn(tokenizer, parser, *[model] * with_model)
    output = model.generate(
        torch.tensor([[IMAGE, 5]]), prefix_allowed_tokens_fn=function, max_new_tokens=80
    )
    assert len(json.loads(cases.text_of(tokenizer, output[0, 2:].tolist()))) == 12
