import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, field_validator
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    GPT2Config,
    GPT2LMHeadModel,
)

import constrained_gen as cg
from tests import toys


class Address(BaseModel):
    city: str


class Person(BaseModel):
    name: str
    age: int
    address: Address


def test_a_nested_record_from_a_real_model(smol, smol_tokenizer):
    prompt = "Extract the person as JSON: Ann is 31 years old and lives in Oslo."
    result = cg.generate(smol, smol_tokenizer, prompt, Person, max_new_tokens=80)
    assert result.value == Person(name="Ann", age=31, address=Address(city="Oslo"))
    assert result.finish == "complete"
    assert result.text == smol_tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_a_batch_gives_what_single_prompts_give(smol, smol_tokenizer):
    prompts = ["2 + 2 = ?", [{"role": "user", "content": "In which year did World War II end?"}]]
    number = cg.regex(r"\d{1,4}", smol_tokenizer)
    before = (smol_tokenizer.padding_side, smol_tokenizer.pad_token)
    batch = cg.generate(smol, smol_tokenizer, prompts, number)
    assert batch == [cg.generate(smol, smol_tokenizer, prompt, number) for prompt in prompts]
    assert batch[1].value == "1945"
    assert (smol_tokenizer.padding_side, smol_tokenizer.pad_token) == before


@pytest.mark.slow
def test_an_encoder_decoder():
    name = "google/flan-t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    mood = cg.choice(["positive", "negative"], tokenizer)
    prompts = [
        f"Review: {review} Is this review positive or negative?"
        for review in ("A wonderful film.", "This film is terrible and I hate it.")
    ]
    assert [r.value for r in cg.generate(model, tokenizer, prompts, mood)] == [
        "positive",
        "negative",
    ]
    inputs = tokenizer(prompts[0], return_tensors="pt")
    assert mood.parse(model.generate(**inputs, logits_processor=[mood.logits_processor()])[0]) == (
        "positive"
    )


def test_one_constraint_per_prompt(model, tokenizer):
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    sources = [schema, Literal["x", 2], cg.regex("b{3}", tokenizer), None]
    results = cg.generate(model, tokenizer, ["a", "b c", "d", "e"], sources, max_new_tokens=90)
    jsonschema.validate(results[0].value, schema)
    assert results[1].value in ("x", 2)
    assert results[2].value == "bbb"
    assert results[3].text == tokenizer.decode(results[3].token_ids, skip_special_tokens=True)
    assert tokenizer.pad_token is None


@pytest.mark.parametrize("thinking", [None, cg.Thinking("<t>", "</t>", 2)])
def test_more_schemas_do_not_read_the_tokenizer_more(model, tokenizer, thinking, monkeypatch):
    kind, reads, counts = type(tokenizer), [], []
    own = kind.added_tokens_decoder.fget
    counted = property(lambda self: reads.append(1) or own(self))
    monkeypatch.setattr(kind, "added_tokens_decoder", counted)
    for count in (2, 2, 9):  # the first call fills caches
        reads.clear()
        schemas = [{"const": number} for number in range(count)]
        options = {"thinking": thinking, "max_new_tokens": 30}
        results = cg.generate(model, tokenizer, ["a"] * count, schemas, **options)
        assert [one.value for one in results] == list(range(count))
        counts.append(len(reads))
    assert 0 < counts[1] == counts[2]


def test_several_sequences_per_prompt(model, tokenizer):
    digits = cg.regex(r"\d{3}", tokenizer)
    groups = cg.generate(
        model, tokenizer, ["a", "b"], digits, do_sample=True, num_return_sequences=3
    )
    assert [len(group) for group in groups] == [3, 3]
    assert all(re.fullmatch("[0-9]{3}", result.value) for group in groups for result in group)


def test_a_row_stopped_from_outside_is_truncated_though_its_text_would_parse(model, tokenizer):
    digits = cg.regex(r"\d+", tokenizer)
    result = cg.generate(model, tokenizer, "a", digits, max_time=0.0)
    assert (result.finish, result.value) == ("truncated", None)
    assert result.text.isdigit()


def test_a_failing_validator_spoils_only_its_row(model, tokenizer):
    class Picky(BaseModel):
        flag: bool

        @field_validator("flag")
        @classmethod
        def never(cls, value):
            raise ValueError("not today")

    bad, good = cg.generate(model, tokenizer, ["a", "b"], [Picky, bool])
    assert bad.value is None
    assert "not today" in bad.error
    assert good.value in (True, False)


def test_generation_stops_on_either_eos(tokenizer):
    model = toys.tiny_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.bos_token_id
    for eos in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        only_a = cg.choice(["a"], tokenizer)
        result = cg.generate(model, tokenizer, "a", only_a, sequence_bias={(eos,): 100.0})
        assert (result.value, result.token_ids[1:]) == ("a", [eos])


def test_a_pad_token_that_the_model_cannot_embed():
    tokenizer = toys.byte_level()
    model = toys.tiny_model(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    results = cg.generate(model, tokenizer, ["a", "a b c d"], bool)
    assert [type(result.value) for result in results] == [bool, bool]


def test_the_callers_generation_config_is_used_and_kept(model, tokenizer):
    config = GenerationConfig(num_beams=2, num_return_sequences=2, max_new_tokens=9)
    before = config.to_dict()
    assert len(cg.generate(model, tokenizer, "a", bool, generation_config=config)) == 2
    assert config.to_dict() == before


def test_the_budget_stays_inside_a_table_of_positions(tokenizer):
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=16, n_embd=8, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    model, letters = GPT2LMHeadModel(config).eval(), cg.regex("q+", tokenizer)
    result = cg.generate(model, tokenizer, "z" * 12, letters, max_new_tokens=50, min_new_tokens=50)
    assert (result.value, result.finish) == ("qqq", "closed")
    long, short = cg.generate(model, tokenizer, ["z" * 17, "z"], letters)
    assert long.error_code == "context_length" and "context of 16" in long.error
    assert short.error is None


def test_no_prompts(model, tokenizer):
    assert cg.generate(model, tokenizer, [], bool) == []


@pytest.mark.parametrize(
    ("prompts", "constraint", "keywords", "error", "words"),
    [
        (["a", 3], bool, {}, TypeError, "Prompt 1 is int"),
        ("", bool, {}, ValueError, "empty"),
        ([{"role": "user", "content": "a"}], bool, {}, ValueError, "no chat template"),
        ("a", ["yes", "no"], {}, ValueError, "choice"),
        ("a", bool, {"output_scores": True}, TypeError, "output_scores"),
        ("a", bool, {"temprature": 1}, ValueError, "temprature"),
        ("a", None, {"whitespace": "compact"}, TypeError, "whitespace"),
    ],
)
def test_bad_input(model, tokenizer, prompts, constraint, keywords, error, words):
    with pytest.raises(error, match=words):
        cg.generate(model, tokenizer, prompts, constraint, **keywords)


def test_a_constraint_from_another_tokenizer(model, tokenizer):
    with pytest.raises(cg.ConstraintError, match="another tokenizer"):
        cg.generate(model, tokenizer, "a", cg.regex("a", toys.unigram()))


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("budget", [0, -1])
def test_free_text_needs_a_budget_of_a_token(model, tokenizer, budget, fast):
    with pytest.raises(ValueError, match=f"max_new_tokens must be at least 1, got {budget}"):
        cg.generate(model, tokenizer, "a", None, max_new_tokens=budget, fast=fast)
