"""Formats are learnt from templates, which are also the judges of calls."""

import datetime
import json
import pickle
import random

import jinja2
import jsonschema
import numpy as np
import pytest
import torch

import constrained_gen as cg
from constrained_gen.masks.bits import unpack
from tests import toys
from tests.chat.templates import CALLING, CHANNELS, LISTING, chatml, from_trl, templated
from tests.structural.cases import Script, decode, walk

SCHEMAS = {
    "get": {"type": "object", "properties": {}},
    "get_more": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "minLength": 2},
            "code": {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
            "count": {"type": "integer", "minimum": 5, "maximum": 400},
            "note": {"type": ["string", "null"], "maxLength": 4},
            "flag": {"type": "boolean"},
            "days": {"type": "array", "items": {"enum": [1, 2, "x"]}, "uniqueItems": True},
            "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
            "map": {"type": "object"},
        },
        "required": ["text", "code", "count"],
    },
    "open": {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 2},
}
TOOLS = [{"name": name, "description": "A tool.", "parameters": s} for name, s in SCHEMAS.items()]
ARGUMENTS = {
    "text": 'if a < b:\n    print("é\\n" + x)',
    "code": "ab-1",
    "count": 31,
    "note": None,
    "flag": True,
    "days": [2, "x"],
    "tags": ["12", "a b"],
    "map": {"a": [1.5, {"b": False}], "c": "d"},
}
CALLS = [cg.ToolCall("get_more", ARGUMENTS), cg.ToolCall("get", {})]
styles = pytest.mark.parametrize("style", CALLING)
STYLED = ["xml", "typed xml", "key and value", "python", "quoting"]


def written(tokenizer, calls):
    """The reply as the template writes it."""

    def turn(spell):
        functions = [{"name": one.name, "arguments": spell(one.arguments)} for one in calls]
        listed = [
            {"id": f"functions.{one['name']}:{at}", "type": "function", "function": one}
            for at, one in enumerate(functions)
        ]
        chat = [{"role": "user", "content": "a"}]
        chat += [{"role": "assistant", "content": "", "tool_calls": listed}]
        return tokenizer.apply_chat_template(chat, tokenize=False)

    try:
        return turn(dict)
    except TypeError:
        return turn(json.dumps)


def reply(tokenizer, calls):
    return written(tokenizer, calls).partition("<s>assistant\n")[2].removesuffix("</s>\n")


def run(tokenizer, constraint, script, function=cg.generate, **options):
    options = {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 600, **options}
    return function(toys.tiny_model(tokenizer), tokenizer, "a", constraint, **options)


@pytest.mark.parametrize("kind", ["special", pytest.param("plain", marks=pytest.mark.extended)])
@styles
def test_the_templates_calls_pass_the_masks_and_come_back(style, kind):
    tokenizer = templated(CALLING[style], kind)
    constraint = cg.tool_call(TOOLS, tokenizer, parallel=True)
    text = reply(tokenizer, CALLS)
    ids = Script(tokenizer, f"One moment.{text}").rows[0]
    processor = constraint.logits_processor(len(ids) + 40)
    for count, token in enumerate(ids):
        scores = processor(torch.tensor([[0, *ids[:count]]]), torch.zeros(1, len(tokenizer)))
        assert scores[0, token] == 0, decode(tokenizer, ids[: count + 1])
    assert constraint.parse(ids) == CALLS
    assert pickle.loads(pickle.dumps(constraint)).parse(text) == CALLS


@styles
def test_arguments_that_break_the_schema_are_refused(style):
    tokenizer = templated(CALLING[style])
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="required")
    changes = [{"count": 4}, {"code": "zz-1"}, {"days": [1, 1]}, {"tags": ["a", "a"]}]
    changes += [{"note": "too long"}, {"other": 1}, {"text": "a"}, {"flag": "maybe"}]
    for change in changes:
        assert not constraint.accepts(
            reply(tokenizer, [cg.ToolCall("get_more", ARGUMENTS | change)])
        )
    assert not constraint.accepts(reply(tokenizer, [cg.ToolCall("get_more", {})]))
    assert not constraint.accepts(reply(tokenizer, CALLS))


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("special", "byte_level"),
        pytest.param("added", "byte_fallback", marks=pytest.mark.extended),
        pytest.param("plain", "byte_level", marks=pytest.mark.extended),
    ],
)
@pytest.mark.parametrize("style", [*STYLED, "numbered"])
@pytest.mark.slow
def test_a_hostile_model_makes_valid_calls_at_any_budget(style, kind, family):
    tokenizer = templated(CALLING[style], kind, family)
    for choice in ("required", "get_more", "open"):
        constraint = cg.tool_call(TOOLS, tokenizer, tool_choice=choice, parallel=True)
        for seed in range(3):
            ids = walk(constraint, tokenizer, "a", constraint.min_tokens + 15 * seed**2, seed)
            for call in constraint.parse(ids):
                jsonschema.validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("style", STYLED)
@pytest.mark.slow
def test_masks_hold_just_the_tokens_that_are_taken(style):
    tokenizer = templated(CALLING[style], "added")
    compiled = cg.tool_call(TOOLS, tokenizer, tool_choice="required")._compiled
    matcher, vocabulary = compiled._planner().grammar.backend.matcher(), compiled.vocabulary
    texts = [token for token, data in enumerate(vocabulary.tokens) if data]
    row, chance = np.zeros(vocabulary.words, np.int32), random.Random(0)
    for token in Script(tokenizer, reply(tokenizer, CALLS[:1])).rows[0][:-1]:
        matcher.fill_bitmask(row)
        allowed = set(unpack(row).tolist())
        for other in chance.sample(texts, 20) + texts[-14:] + tokenizer.encode("12x"):
            assert matcher.fork().accept_token(other) == (other in allowed)
        assert matcher.accept_token(token)


def plan(day: datetime.date, code: str, size: float, hint: str | None = None):
    """Plan a day."""


@pytest.mark.parametrize("style", STYLED)
def test_arguments_come_back_typed_and_stream(style):
    tokenizer = templated(CALLING[style])
    given = {"code": "007 or so", "day": "2024-02-29", "size": 2.5, "hint": "Nonesuch"}
    script = reply(tokenizer, [cg.ToolCall("plan", given)])
    constraint = cg.tool_call([plan], tokenizer, key_order="any")
    *partial, result = run(tokenizer, constraint, f"Well.\n{script}", cg.stream)
    assert result.calls == [cg.ToolCall("plan", given | {"day": datetime.date(2024, 2, 29)})]
    calls = [one.calls[0] for one in partial if one.calls]
    codes = [call.arguments.get("code", "") for call in calls]
    assert all(map(str.startswith, codes[1:], codes)) and len({*codes}) > 3
    assert {call.id for call in calls} == {result.calls[0].id}
    function = {"name": "plan", "arguments": given}
    calls = [{"id": result.calls[0].id, "type": "function", "function": function}]
    assert result.message() == {"role": "assistant", "content": "Well.", "tool_calls": calls}


@pytest.mark.parametrize(
    ("style", "tag"),
    [("xml", "</parameter>"), ("key and value", "</arg_value>"), ("quoting", '<|"|>')],
)
@pytest.mark.slow
def test_a_closing_tag_in_a_string_cannot_break_the_call(style, tag):
    tokenizer = templated(CALLING[style], "plain")
    call = cg.ToolCall("get_more", {"text": f"aa{tag}bb", "code": "ab-1", "count": 9})
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="required")
    result = run(tokenizer, constraint, reply(tokenizer, [call]), max_new_tokens=220)
    (made,) = result.calls or result.closed_calls
    jsonschema.validate(made.arguments, SCHEMAS["get_more"])
    assert tag not in made.arguments["text"]


@pytest.mark.parametrize("kind", ["special", "added", "plain"])
def test_with_tool_choice_none_no_call_can_be_opened(kind):
    tokenizer = templated(CALLING["xml"], kind)
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="none")
    result = run(tokenizer, constraint, "Hi " + reply(tokenizer, CALLS[1:]))
    assert (
        result.calls == [] and result.value.startswith("Hi ") and "<tool_call>" not in result.text
    )
    assert len(constraint.tools) == 3


def test_an_id_may_follow_the_arguments():
    tokenizer = templated(chatml("<c>{{ f.name }} {{ f.arguments | tojson }} #{{ c.id }}</c>"))
    assert cg.tool_call(TOOLS, tokenizer).parse("<c>get {} #call_1</c>") == CALLS[1:]


def test_channels():
    tokenizer = templated(CHANNELS)
    constraint = cg.tool_call(TOOLS, tokenizer, thinking=True)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for call in (
        " to=functions.get<|channel|>commentary json<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}",
    ):
        result = run(tokenizer, constraint, thought + call)
        assert (result.reasoning, result.calls) == ("Hm.", CALLS[1:])
    result = run(tokenizer, constraint, f"{thought}<|channel|>final<|message|>Yes.")
    assert result.message() == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


@pytest.mark.parametrize(
    "template",
    [
        LISTING + chatml(),
        chatml("<c>{{ f.name }}:{{ f.arguments | tojson | urlencode }}</c>"),
        chatml("<c>{{ f.name }} {{ f.arguments.values() | join(' ') }}</c>"),
    ],
    ids=["no calls", "encoded", "no keys"],
)
def test_a_format_that_cannot_be_read_back_is_refused(template):
    with pytest.raises(cg.ConstraintError, match="cannot be read from it"):
        cg.tool_call(TOOLS, templated(template))
    assert cg.tool_call(TOOLS, templated(template), format="json").tools


# The templates of trl 1.20 that write no call, by the reason.
WITHOUT_CALLS = {
    "takes no tools": """cohere cohere2 gemma gemma3 llama3 llama3_1_v2 mistral mistral_v3 phi3
        phi3_5 phi4 qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm_v2""",
    "refuses the turn": "idefics2 idefics3 llava_next mistral_v2 smolvlm",
    "has a documented format": """deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3 lfm2
        lfm2_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi4_mini phi4_mini_reasoning""",
}
REASONS = {name: reason for reason, names in WITHOUT_CALLS.items() for name in names.split()}
REAL = from_trl()
WITH_CALLS = [name for name in REAL if name not in REASONS]
needs_trl = pytest.mark.skipif(not REAL, reason="needs trl")


def with_real_template(name):
    tokenizer = toys.byte_level()
    tokenizer.chat_template = REAL[name]
    return tokenizer


@needs_trl
def test_real_templates_are_as_many_as_the_docs_say():
    assert (len(REAL), len(WITH_CALLS), len(REASONS)) == (108, 77, 31)


@pytest.mark.extended
@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_real_templates_call_is_read_back(name):
    tokenizer = with_real_template(name)
    text = written(tokenizer, CALLS[:1])
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="required")
    # The call is somewhere between the turn's header and its end.
    middle = text.index("get_more")
    starts = range(max(0, middle - 70), middle + 1)
    ends = [at for at in range(len(text) - 60, len(text) + 1) if text[at : at + 1] in "<\n"]
    cuts = (text[a:b] for a in starts if text[a] in "<[{ g" for b in ends)
    found = next(filter(constraint.accepts, cuts), None)
    assert found, text
    assert constraint.parse(found) == CALLS[:1]


@needs_trl
@pytest.mark.extended
@pytest.mark.parametrize("name", REASONS)
def test_a_real_template_that_writes_no_call_gets_a_format(name):
    tokenizer = with_real_template(name)
    if REASONS[name] == "refuses the turn":
        with pytest.raises(jinja2.TemplateError):
            written(tokenizer, CALLS[:1])
    else:
        assert ARGUMENTS["code"] not in written(tokenizer, CALLS[:1])
    constraint = cg.tool_call(TOOLS, tokenizer, tool_choice="required")
    takes_json = constraint.accepts('{"name": "get", "arguments": {}}')
    assert takes_json == (REASONS[name] != "has a documented format")
