"""Tool calls, whole and streamed, in each kind of format."""

import json

import jsonschema
import pytest

import constrained_gen as cg
from tests.cases import SCHEMA, judge
from tests.chat.templates import CALLING, CHANNELS, chatml, templated
from tests.server.serving import HELLO, formatted, joined, say, serving
from tests.structural.cases import PARAMETERS, TOOLS

pytestmark = pytest.mark.slow  # a process tries each schema

OSLO = '{"name": "get_weather", "arguments": {"city": "O\\"slo 1", "days": [1, -20]}}'
BARE = '{"name": "get", "arguments": {}}'
TWO = f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{BARE}\n</tool_call>"
NAMED = {"type": "function", "function": {"name": "get_weather"}}


def calls_of(choice, reason="tool_calls"):
    assert (choice.finish_reason, choice.message.content) == (reason, None)
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), PARAMETERS[name])
    assert len({call.id for call in choice.message.tool_calls}) == len(calls)
    return calls


def streamed_calls(chunks, reason="tool_calls"):
    """Checks that a call's id and name come once, at its start, and its index always."""
    calls = []
    for delta in (one for chunk in chunks for one in chunk.choices[0].delta.tool_calls or ()):
        if delta.index == len(calls):
            assert delta.id and delta.type == "function"
            calls.append([delta.function.name, ""])
        else:
            assert delta.index == len(calls) - 1 and not (delta.id or delta.function.name)
        calls[-1][1] += delta.function.arguments
    assert chunks[-1].choices[0].finish_reason == reason
    return list(map(tuple, calls))


def test_parallel_calls_and_the_next_turn(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, TWO, pause=0.003)
    options = {"tools": TOOLS, "max_tokens": 300}
    choice, chunks = served.choice(**options), served.chunks(**options)
    expected = [("get_weather", '{"city": "O\\"slo 1", "days": [1, -20]}'), ("get", "{}")]
    assert calls_of(choice) == streamed_calls(chunks) == expected and not choice.closed
    assert all(chunk.choices[0].delta.content is None for chunk in chunks)
    assert calls_of(served.choice(parallel_tool_calls=False, **options)) == expected[:1]
    assert calls_of(served.choice(tool_choice=NAMED, **options)) == expected[:1]

    ids = [call.id for call in choice.message.tool_calls]
    results = [{"role": "tool", "tool_call_id": id, "content": "Sunny"} for id in ids]
    chat = [*HELLO, choice.message.model_dump(), *results]
    say(monkeypatch, served.llm.tokenizer, "It is <to> sunny <tool")
    assert served.choice(chat, **options).message.content == "It is <to> sunny <tool"
    assert joined(served.chunks(chat, **options)) == "It is <to> sunny <tool"


@pytest.mark.extended
@pytest.mark.parametrize("format", ["hermes", "array", "xml", "python", "channels"])
def test_calls_that_the_budget_closes(format):
    with serving(templated(CALLING.get(format, CHANNELS))) as served:
        for seed in range(4):
            options = {
                "tools": TOOLS[1:],
                "tool_choice": "required",
                "max_tokens": 90,
                "seed": seed,
            }
            choice, chunks = served.choice(**options), served.chunks(**options)
            reason = "length" if choice.closed else "tool_calls"
            assert calls_of(choice, reason) == streamed_calls(chunks, reason)
            assert joined(chunks) == ""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("template", "kind", "call"),
    [(CALLING["hermes"], "plain", f"<tool_call>\n{OSLO}\n</tool_call>"), (chatml(), "plain", OSLO)],
    ids=["a tag in pieces", "bare JSON"],
)
def test_no_part_of_a_call_is_streamed_as_content(monkeypatch, template, kind, call):
    with serving(tokenizer := templated(template, kind)) as served:
        say(monkeypatch, tokenizer, f"I see {{a}} <b>.\n{call}", pause=0.003)
        chunks = served.chunks(tools=TOOLS, max_tokens=300)
        assert joined(chunks) == "I see {a} <b>."
        assert calls_of(served.choice(tools=TOOLS, max_tokens=300)) == streamed_calls(chunks)


def test_tool_choice(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, TWO)
    options = {"tools": TOOLS, "max_tokens": 100}
    assert served.choice(tool_choice="none", **options).message.tool_calls is None
    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "run"}}]}
    choice = served.choice(tool_choice={"type": "allowed_tools", "allowed_tools": only}, **options)
    assert {name for name, _ in calls_of(choice)} == {"run"}


def test_a_reply_without_a_call(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, "Q" * 99)
    judge(SCHEMA, served.choice(tools=TOOLS, response_format=formatted(SCHEMA)).message.content)
    cut = served.choice(tools=TOOLS)
    assert (cut.finish_reason, cut.closed) == ("length", False)
    closed = served.choice(tools=TOOLS, tool_choice=NAMED, max_tokens=70)
    assert calls_of(closed, "length")


def test_a_stop_string_leaves_arguments_alone(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, TWO)
    assert len(calls_of(served.choice(tools=TOOLS, stop=["\n", "slo"], max_tokens=300))) == 2


def test_a_call_that_the_budget_cuts_short_says_so(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, TWO.replace("slo", "slo" + "Q" * 99), pause=0.003)
    options = {"tools": TOOLS, "max_tokens": 110}
    choice, chunks = served.choice(**options), served.chunks(**options)
    assert calls_of(choice, "length") == streamed_calls(chunks, "length") and choice.closed
    assert "cut short" in choice.message.refusal == joined(chunks, "refusal")

    tools = cg.tool_call(TOOLS, served.llm.tokenizer)
    *_, streamed = served.llm.stream(HELLO, tools, max_new_tokens=110)
    for result in (served.llm.generate(HELLO, tools, max_new_tokens=110), streamed):
        assert (result.finish, result.value, result.calls) == ("closed", None, [])
        assert "cut short" in result.error and "tool_calls" not in result.message()
        assert [call.name for call in result.closed_calls] == ["get_weather"]
