import json
import pickle
import random

import numpy as np
import pytest
from pydantic import BaseModel

import constrained_gen as cg
from constrained_gen.masks.bits import unpack
from constrained_gen.structural.formats import call_starts, write_calls
from tests import toys
from tests.structural.cases import CHATML, TOOLS, Script, calls_in, decode, tagged, walk

FORMATS = ["hermes", "llama3", "mistral", "mistral-v11", "json"]
formats = pytest.mark.parametrize("format", FORMATS)
CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
OSLO, NOTHING = cg.ToolCall("get_weather", {"city": "Oslo"}), cg.ToolCall("get", {})
# As the makers' chat templates and reference code write one call, and two.
WRITTEN = {
    "hermes": [
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"<tool_call>\n{CALL}\n</tool_call>\n"
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    ],
    "llama3": [
        '<|python_tag|>{\n    "type": "function",\n    "name": "get_weather",\n'
        '    "parameters": {\n        "city": "Oslo"\n    }\n}',
        CALL.replace("arguments", "parameters") + '; {"name": "get", "parameters": {}}',
    ],
    "mistral": [
        f"[TOOL_CALLS][{CALL}]",
        f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1B2c3D4e"}}, {{"name": "get", "arguments": {{}}}}]',
    ],
    "mistral-v11": [
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}',
        '[TOOL_CALLS]get_weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}[TOOL_CALLS]get[ARGS]{}',
    ],
    "json": [CALL, f'[{CALL}, {{"name": "get", "arguments": {{}}}}]'],
}


class Person(BaseModel):
    name: str


def build(format, kind="special", family="byte_level", **options):
    tokenizer = tagged(kind, family, format == "mistral-v11")
    return tokenizer, cg.tool_call(TOOLS, tokenizer, format=format.removesuffix("-v11"), **options)


def run(tokenizer, constraint, script, prompt="a", **options):
    model = toys.tiny_model(tokenizer)
    options = {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 200, **options}
    return cg.generate(model, tokenizer, prompt, constraint, **options)


def pairs(calls):
    return [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("special", "byte_level"),
        pytest.param("added", "byte_fallback", marks=pytest.mark.extended),
        pytest.param("plain", "byte_level", marks=pytest.mark.extended),
    ],
)
@formats
@pytest.mark.slow
def test_a_hostile_model_makes_valid_calls_at_any_budget(format, kind, family):
    format = "mistral" if (format, kind) == ("mistral-v11", "plain") else format
    for parallel in (False, True):
        tokenizer, constraint = build(
            format, kind, family, tool_choice="required", parallel=parallel
        )
        for seed in range(10):
            ids = walk(constraint, tokenizer, "a", constraint.min_tokens + seed**2, seed)
            calls = calls_in(decode(tokenizer, ids[:-1]), format)
            assert pairs(constraint.parse(ids)) == calls and (parallel or len(calls) == 1)


@pytest.mark.parametrize("answer", [None, Person], ids=["free", "answer"])
@pytest.mark.parametrize("format", ["hermes", "mistral", "mistral-v11"])
@pytest.mark.slow
def test_under_auto_a_call_that_is_opened_is_finished(format, answer):
    thinking = cg.Thinking(max_tokens=5)
    tokenizer, constraint = build(format, parallel=True, answer=answer, thinking=thinking)
    called = set()
    for seed in range(24):
        ids = walk(constraint, tokenizer, "<think>", constraint.min_tokens + 4 * seed, seed)
        text = decode(tokenizer, ids[:-1]).split("</think>", 1)[1]
        opener = "<tool_call>" if format == "hermes" else "[TOOL_CALLS]"
        has_call = text.lstrip().startswith(opener) if answer else opener in text
        called.add(has_call)
        if has_call:
            assert pairs(constraint.parse(ids)) == calls_in(text, format)
        elif answer:
            assert constraint.parse(ids) == Person.model_validate_json(text)
    assert called == {True, False}


@pytest.mark.parametrize("answer", [None, Person], ids=["free", "answer"])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@formats
def test_masks_hold_just_the_tokens_that_are_taken(format, family, answer):
    options = {"parallel": True, "answer": answer, "thinking": cg.Thinking(max_tokens=4)}
    tokenizer, constraint = build(format, "added", family, **options)
    matcher, vocabulary = (
        constraint._compiled._planner().grammar.backend.matcher(),
        constraint._compiled.vocabulary,
    )
    texts = [token for token, data in enumerate(vocabulary.tokens) if data]
    row, chance = np.zeros(vocabulary.words, np.int32), random.Random(0)
    script = Script(tokenizer, f"<think>a</think>\n{WRITTEN[format][1]}").rows[0][:-1]
    # SentencePiece puts a space after an added token.
    for token in (t for t in script if family == "byte_level" or vocabulary.tokens[t] != b" "):
        matcher.fill_bitmask(row)
        allowed = set(unpack(row).tolist())
        for other in chance.sample(texts, 60) + texts[-20:]:
            assert matcher.accept_token(other) == (other in allowed), vocabulary.tokens[other]
            matcher.rollback(other in allowed)
        matcher = matcher.fork()
        if not matcher.accept_token(token):
            assert family != "byte_level"
            break


@pytest.mark.parametrize("choice", ["auto", "required"])
@formats
def test_calls_as_their_makers_write_them(format, choice):
    tokenizer, constraint = build(format, tool_choice=choice, parallel=True)
    for script, calls in zip(WRITTEN[format], ([OSLO], [OSLO, NOTHING]), strict=True):
        result = run(tokenizer, constraint, script)
        assert result.token_ids == Script(tokenizer, script).rows[0]
        assert (result.text, result.finish) == (script, "complete")
        assert result.value == result.calls == constraint.parse(script) == calls
    assert not build(format, tool_choice="required")[1].accepts(WRITTEN[format][1])


@formats
def test_the_calls_that_we_write_into_prompts_are_accepted(format):
    constraint = build(format, tool_choice="required", parallel=True)[1]
    for calls in ([OSLO], [OSLO, NOTHING]):
        assert constraint.parse(write_calls(format, pairs(calls))) == calls


@formats
def test_text_is_free_until_a_call_opens(format):
    tokenizer, constraint = build(format)
    text = 'See {"name": "Ann"} and <tool> [1].'
    assert (run(tokenizer, constraint, text).value, run(tokenizer, constraint, text).calls) == (
        text,
        [],
    )
    assert run(tokenizer, constraint, f"{text}\n{WRITTEN[format][0]}").calls == [OSLO]
    assert not constraint.accepts(WRITTEN[format][0].replace('"Oslo"', "1"))
    assert not constraint.accepts(WRITTEN[format][0].replace("get_weather", "other"))


@formats
def test_an_answer_schema_constrains_the_reply_that_calls_no_tool(format):
    tokenizer, constraint = build(format, answer=Person)
    assert run(tokenizer, constraint, '{"name": "get"}').value == Person(name="get")
    assert run(tokenizer, constraint, WRITTEN[format][0]).calls == [OSLO]
    result = run(tokenizer, constraint, "Just text", max_new_tokens=30)
    assert result.calls or result.value == Person.model_validate_json(result.text)
    words = build(format, answer=cg.choice(["no"], tokenizer))[1]
    assert words.parse("no") == "no" and not words.accepts("yes")


def test_tags_to_which_a_normaliser_adds_a_space():
    tokenizer, constraint = build("mistral-v11", "normalized", "byte_fallback", tool_choice="get")
    result = run(tokenizer, constraint, "", max_new_tokens=constraint.min_tokens)
    assert (result.text, result.calls) == ("[TOOL_CALLS]get[ARGS]{}", [NOTHING])


@pytest.mark.parametrize("format", ["hermes", "json"])
def test_a_line_break_after_a_call_promises_no_other(format):
    tokenizer, constraint = build(format, parallel=True)
    assert run(tokenizer, constraint, WRITTEN[format][0] + "\n").calls == [OSLO]


@pytest.mark.parametrize("separator", [", ", ",\n", "\n", "\n\n"])
@pytest.mark.parametrize("before", ["", "Let me see. "])
def test_bare_calls_follow_each_other_without_an_array(before, separator):
    script = before + separator.join([CALL, '{"name": "get", "arguments": {}}', CALL])
    tokenizer, constraint = build("json", parallel=True)
    result = run(tokenizer, constraint, script, max_new_tokens=300)
    assert result.text == script
    assert result.calls == constraint.parse(script) == [OSLO, NOTHING, OSLO]


@pytest.mark.parametrize(
    "options",
    [{}, {"parallel": True, "tool_choice": "required"}, {"parallel": True, "answer": Person}],
)
def test_bare_calls_are_one_json_document_otherwise(options):
    result = run(*build("json", **options), f"{CALL}\n{CALL}")
    assert json.loads(result.text) == json.loads(CALL)


def test_a_named_tool():
    for choice in ("get", {"type": "function", "function": {"name": "get"}}):
        tokenizer, constraint = build("json", tool_choice=choice)
        assert run(tokenizer, constraint, CALL).calls == [NOTHING]
        assert len(constraint.tools) == 3


def test_no_call_is_opened_that_would_not_fit():
    tokenizer, constraint = build("hermes")
    result = run(tokenizer, constraint, WRITTEN["hermes"][0], max_new_tokens=6)
    assert result.finish == "closed" and "<tool_call>" not in result.value


@pytest.mark.parametrize("engine", ["outlines", "lm-format-enforcer"])
def test_other_engines(engine):
    tokenizer = tagged("special")
    constraint = cg.tool_call([Person], tokenizer, tool_choice="required", engine=engine)
    ids = walk(constraint, tokenizer, "a", constraint.min_tokens + 9, 0)
    assert isinstance(constraint.parse(ids)[0].arguments, Person)


def templated(template, **options):
    tokenizer = pickle.loads(pickle.dumps(tagged("special", **options)))
    tokenizer.chat_template = template
    return tokenizer


LISTING = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


@pytest.mark.parametrize(
    ("marks", "format"),
    [
        ("<tool_call>", "hermes"),
        ('<|start_header_id|> "parameters": ', "llama3"),
        ("[TOOL_CALLS]", "mistral"),
        ("[TOOL_CALLS] [ARGS]", "mistral-v11"),
    ],
)
def test_the_format_is_read_from_the_template(marks, format):
    tokenizer = templated(f"{LISTING}{{# {marks} #}}{CHATML}")
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="required")
    assert [name for name in FORMATS if constraint.accepts(WRITTEN[name][0])] == [format]


@pytest.mark.parametrize("marks", ["<tool_call><function=", "<start_function_call>"])
def test_an_unknown_format_is_refused(marks):
    with pytest.raises(cg.ConstraintError, match="cannot be read from it"):
        cg.tool_call(TOOLS, templated(f"{LISTING}{{# {marks} #}}{CHATML}"))


@pytest.mark.parametrize("template", [LISTING + "{# <tool_call> #}" + CHATML, CHATML, None])
def test_the_model_is_told_of_the_tools(template):
    tokenizer, seen = templated(template), []

    def watch(input_ids, scores):
        seen.append(decode(tokenizer, input_ids[0]))
        return scores

    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="get")
    result = run(tokenizer, constraint, "", "Rain?", logits_processor=[watch])
    assert result.calls == [NOTHING]
    assert "Rain?" in seen[0] and seen[0].count('"get_weather"') == 1 and '"minLength"' in seen[0]
    assert ("You have these tools" in seen[0]) == (template in (CHATML, None))


@formats
@pytest.mark.parametrize("number", [0, 1])
def test_the_preface_ends_where_the_first_call_starts(format, number):
    tokenizer, constraint = build(format)
    written = WRITTEN[format][number]
    ids = tokenizer.encode("See {this} [first].\n" + written, add_special_tokens=False)
    output = constraint._compiled.outputs.incremental_parser([0], True)(ids)
    assert output.calling and output.preface == "See {this} [first]."
    assert "".join(written.split()).startswith(tuple(call_starts(format)))
