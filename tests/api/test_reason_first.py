"""`reason_first`, and `source` in `generate`."""

import asyncio
import re

import jsonschema
import pytest

import constrained_gen as cg
from tests import toys
from tests.api.scripted import scripted
from tests.cases import SCHEMA
from tests.chat import templates

DRAFT = "6 times 7 is 42."
QUOTE = {"type": "string", "x-quote": True, "minLength": 3}


@pytest.fixture(scope="module")
def llm():
    tokenizer = toys.byte_level()
    tokenizer.chat_template = templates.chatml()
    with cg.LLM(toys.tiny_model(tokenizer), tokenizer) as found:
        yield found


@pytest.mark.parametrize(
    ("schema", "answer", "value"),
    [
        (int, "42", 42),
        ({"$ref": "#/$defs/n", "$defs": {"n": {"type": "number"}}}, "42.5", 42.5),
        ("choice", '"even"', "even"),
    ],
)
def test_the_answer_is_written_with_the_draft_in_view(schema, answer, value):
    llm = scripted(lambda prompt: f'{{"answer": {answer}}}' if DRAFT in prompt else DRAFT)
    schema = cg.choice(["odd", "even"], llm.tokenizer) if schema == "choice" else schema
    result = llm.generate("6 * 7?", schema, reason_first=50, logprobs=True, max_new_tokens=8)
    assert (result.value, result.reasoning, result.text) == (value, DRAFT, str(value))
    assert list(result.fields) == [""] and len(result.logprobs) == len(result.token_ids) <= 8
    assert result.usage.completion_tokens > len(DRAFT) + len(answer)


def test_the_draft_ends_at_its_limit_and_the_answers_settings_spare_it():
    llm = scripted(lambda prompt: "[42]" if "final" in prompt else DRAFT)
    result = llm.generate("6 * 7?", list[int], reason_first=10, stop_strings="times")
    assert (result.reasoning, result.value) == (DRAFT[:10], [42])


def test_a_long_draft_leaves_the_answer_its_room():
    llm = scripted(lambda prompt: "[42]" if "final" in prompt else "x" * 400, context=300)
    result = llm.generate("6 * 7?", list[int], reason_first=400, max_new_tokens=10)
    assert result.value == [42] and 0 < len(result.reasoning) < 300


@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"num_beams": 2}])
def test_outputs_are_valid_on_both_paths(llm, model, tokenizer, settings):
    options = {"reason_first": 6, "max_new_tokens": 60, **settings}
    plain = cg.generate(model, tokenizer, ["one", "two"], SCHEMA, **options)
    for result in [*llm.generate(["one", "two"], SCHEMA, **options), *plain]:
        jsonschema.validate(result.value, SCHEMA)
        assert result.reasoning is not None


def test_each_sample_has_its_own_draft(llm):
    options = {"do_sample": True, "num_return_sequences": 2, "seed": [1, 2], "reason_first": 8}
    results = llm.generate(["one", "two"], cg.regex("[ab]{3}", llm.tokenizer), **options)
    assert all(re.fullmatch("[ab]{3}", one.value) for some in results for one in some)
    assert len({one.reasoning for some in results for one in some}) == 4


def test_a_stream_shows_the_draft_and_ends_in_the_answer(llm):
    options = {"reason_first": 8, "max_new_tokens": 5}
    *partial, last = llm.stream("one", int, **options)
    assert last == llm.generate("one", int, **options) and isinstance(last.value, int)
    assert last == asyncio.run(llm.agenerate("one", int, **options))
    assert partial and all(
        one.finish == "partial" and last.reasoning.startswith(one.reasoning) for one in partial
    )


def test_tools_are_in_view_of_the_draft(llm):
    def add(a: int):
        """Adds."""

    constraint = cg.tool_call([add], llm.tokenizer, tool_choice="required")
    result = llm.generate("one", constraint, reason_first=5, max_new_tokens=60)
    assert [call.name for call in result.calls] == ["add"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"reason_first": True}, "number of tokens"),
        ({"reason_first": -1}, "0 or more"),
        ({"reason_first": 5, "thinking": cg.Thinking()}, "only one"),
        ({"reason_first": 5, "chat_template_kwargs": {"continue_final_message": True}}, "new turn"),
        ({"source": "text"}, "has neither"),
        ({"source": ["a", "b"], "logprobs": True}, "2 sources for 1"),
        ({"source": 3, "logprobs": True}, "takes the text"),
    ],
)
def test_bad_arguments_are_named(llm, given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        llm.generate("one", int, **given)


@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"reason_first": 4}])
def test_quotes_come_from_the_last_user_message_or_from_source(llm, settings):
    turns = [("user", "AAAA"), ("assistant", "BBBB"), ("user", 'say "é"\nnow')]
    chat = [{"role": role, "content": text} for role, text in turns]
    options = {"logprobs": True, "max_new_tokens": 30, **settings}
    own = cg.json_schema(QUOTE, llm.tokenizer, source="its own")
    given = llm.generate([chat, chat], QUOTE, source=["0123456", "zyxwv"], **options)
    results = [*llm.generate([chat, chat], [QUOTE, own], **options), *given]
    for source, result in zip([turns[-1][1], "its own", "0123456", "zyxwv"], results, strict=True):
        assert len(result.value) >= 3 and source[slice(*result.fields[""].span)] == result.value


def test_a_source_that_lacks_a_required_quote_fails_alone(llm):
    good, bad = llm.generate(["long enough", "no"], QUOTE, max_new_tokens=20)
    assert good.value in "long enough" and bad.value is None and bad.error


def test_prompts_without_images_are_text_whatever_the_keywords():
    with scripted("yes") as llm:
        expected = llm.generate("Is it?", reason_first=5)
        assert llm.generate("Is it?", reason_first=5, images=[None]) == expected
