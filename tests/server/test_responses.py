"""The Responses API, as the official client reads it."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from constrained_gen.server import prompts
from constrained_gen.server.responses.request import as_chat_request
from tests.cases import SCHEMA, judge
from tests.chat.templates import CALLING, chatml, templated
from tests.server.serving import HELLO, fail_after_three_passes, formatted, say, serving
from tests.server.test_refusals import IMPOSSIBLE, data_url
from tests.server.test_tools import TWO
from tests.structural.cases import PARAMETERS, TOOLS

pytestmark = pytest.mark.slow  # a process tries each schema

PATH = "/v1/responses"
FLAT = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def text_format(schema):
    return {"format": {"type": "json_schema", "name": "answer", "schema": schema}}


def post(served, **body):
    return served.http.post(
        PATH, json={"input": "Hello", "max_output_tokens": 40, "seed": 0} | body
    )


def whole(served, **body):
    reply = post(served, **body)
    assert reply.status_code == 200, reply.text
    return Response.model_validate(reply.json())


def events_of(served, **body):
    text = post(served, stream=True, **body).text
    pairs = re.findall(r"event: (.+)\ndata: (.+)\n\n", text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in pairs) == text
    events = [EVENT.validate_json(data) for _, data in pairs]
    assert [(one.sequence_number, one.type) for one in events] == [
        (at, name) for at, (name, _) in enumerate(pairs)
    ]
    return events


def streamed(served, **body):
    """The last response of a stream, once its events are seen to add up to it."""
    created, begun, *events, last = events_of(served, **body)
    assert (created.type, begun.type) == ("response.created", "response.in_progress")
    assert created.response.output == [] and last.type == f"response.{last.response.status}"
    assert [one.output_index for one in events] == sorted(one.output_index for one in events)
    for index, item in enumerate(last.response.output):
        added, *inner, done = (one for one in events if one.output_index == index)
        assert (added.item.id, added.item.status, done.item) == (item.id, "in_progress", item)
        assert all(one.item_id == item.id for one in inner)
        assert "".join(one.delta for one in inner if one.type.endswith(".delta")) == text_of(item)
    return last.response


def text_of(item):
    if item.type == "function_call":
        return item.arguments
    (part,) = item.content
    return part.refusal if part.type == "refusal" else part.text


def outline(response):
    return [(item.type, item.status, text_of(item)) for item in response.output]


both = pytest.mark.parametrize("ask", [whole, streamed])


@both
def test_text_is_that_of_a_chat(served, ask):
    chat = served.create([{"role": "system", "content": "Be kind."}, *HELLO])
    response = ask(served, instructions="Be kind.", store=True, metadata={"a": "b"})
    assert response.output_text == chat.choices[0].message.content
    usage, counts = response.usage, (chat.usage.prompt_tokens, chat.usage.completion_tokens)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (*counts, sum(counts))
    assert (response.store, response.metadata, response.closed) == (False, {"a": "b"}, False)


@both
@pytest.mark.parametrize("text", ["día \u2028 語🙃", ""])
def test_a_reply_that_ends_by_itself(served, monkeypatch, ask, text):
    say(monkeypatch, served.llm.tokenizer, text, pause=0.003)
    response = ask(served)
    assert (response.status, response.incomplete_details) == ("completed", None)
    assert outline(response) == [("message", "completed", text)]


@both
def test_an_output_that_the_budget_closed_is_incomplete_and_valid(served, monkeypatch, ask):
    say(monkeypatch, served.llm.tokenizer, '{"name": "' + "Q" * 99)
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    response = ask(served, text=text_format(schema))
    judge(schema, response.output_text)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens" and response.closed


def test_the_clients_helpers(served, monkeypatch):
    class Person(pydantic.BaseModel):
        name: str

    say(monkeypatch, served.llm.tokenizer, '{"name": "Ann"}', pause=0.003)
    options = {"model": "tiny", "input": "Hello", "text_format": Person}
    assert served.client.responses.parse(**options).output_parsed == Person(name="Ann")
    with served.client.responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == Person(name="Ann")


@both
def test_calls_and_the_next_turn(served, monkeypatch, ask):
    say(monkeypatch, served.llm.tokenizer, f"Let me see.\n{TWO}", pause=0.003)
    options = {"tools": FLAT, "max_output_tokens": 300}
    response = ask(served, **options)
    words, *calls = response.output
    assert (response.status, text_of(words)) == ("completed", "Let me see.")
    assert [call.name for call in calls] == ["get_weather", "get"]
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name])

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls
    ]
    items = [*HELLO, *(item.model_dump() for item in response.output), *results]
    functions = [{"id": c.call_id, "function": c.model_dump()} for c in calls]
    chat = [*HELLO, {"role": "assistant", "content": "Let me see.", "tool_calls": functions}]
    chat += [{"role": "tool", "tool_call_id": c.call_id, "content": "Sun"} for c in calls]
    say(monkeypatch, served.llm.tokenizer, "Sunny.")
    served.create(chat, tools=TOOLS)
    response = ask(served, input=items, **options)
    usage = response.usage  # the prompt is that of the chat
    assert response.output_text == "Sunny."
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens <= 16


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "run"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "run"}],
        },
    ],
)
def test_tool_choice(served, monkeypatch, choice):
    call = TWO.replace('"get_weather"', '"run"')
    say(monkeypatch, served.llm.tokenizer, call)
    events = events_of(served, tools=FLAT, tool_choice=choice, max_output_tokens=300)
    assert events[2].item.name == "run"
    assert whole(served, tools=FLAT, tool_choice="none").output[0].type == "message"


@both
def test_a_call_that_the_budget_closed_cannot_be_run(served, monkeypatch, ask):
    say(monkeypatch, served.llm.tokenizer, TWO.replace("slo", "slo" + "Q" * 99), pause=0.003)
    response = ask(served, tools=FLAT, max_output_tokens=110)
    *calls, message = response.output
    assert response.status == "incomplete" and "cut short" in message.content[0].refusal
    assert [call.status for call in calls] == ["incomplete"] * (ask is streamed)
    for call in calls:
        with pytest.raises(ValueError):
            json.loads(call.arguments)


@pytest.fixture(scope="module")
def thinker():
    with serving(templated(chatml(prompt="<think>"))) as one:
        yield one


@both
def test_reasoning_and_the_logprobs_of_the_text(thinker, monkeypatch, ask):
    tokenizer = thinker.llm.tokenizer
    say(monkeypatch, tokenizer, "Hm. Yes.</think>\n\nYes. 語", pause=0.003)
    response = ask(thinker, reasoning={"effort": "max", "summary": "auto"}, top_logprobs=2)
    assert outline(response) == [
        ("reasoning", "completed", "Hm. Yes."),
        ("message", "completed", "Yes. 語"),
    ]
    count = len(tokenizer.encode("Hm. Yes.", add_special_tokens=False))
    assert response.usage.output_tokens_details.reasoning_tokens == count
    tokens = response.output[1].content[0].logprobs
    assert b"".join(bytes(one.bytes) for one in tokens).decode() == "Yes. 語"
    assert all(len(one.top_logprobs) == 2 for one in tokens)


def test_the_items_of_a_turn_become_one_message():
    def said(text):
        return {"type": "message", "role": "assistant", "content": [output_text(text)]}

    def output_text(text):
        return {"type": "output_text", "text": text, "annotations": []}

    image = {"type": "input_image", "image_url": data_url(), "detail": "auto"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, image]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        said("One"),
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x": 1}'},
        said("Two"),
        {"type": "function_call_output", "call_id": "a", "output": [output_text("Sun")]},
    ]
    user, turn, result = prompts.messages_of(as_chat_request({"input": items}))
    assert user["content"][1]["image"].size == (3, 2)
    assert "".join(part["text"] for part in turn["content"]) == "One\n\nTwo"
    assert turn["reasoning_content"] == "Hm"
    assert turn["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert (result["tool_call_id"], result["content"][0]["text"]) == ("a", "Sun")


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not_stored"),
        ({"conversation": {"id": "a"}}, "conversation", "not_stored"),
        ({"prompt": {"id": "a"}}, "prompt", "not_stored"),
        ({"background": True}, "background", "not_stored"),
        ({"input": [*HELLO, {"type": "item_reference", "id": "a"}]}, "input[1]", "not_stored"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "not_stored"),
        ({"input": None}, "input", "invalid_value"),
        ({"input": [{"content": "a"}]}, "input[0]", "invalid_value"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "invalid_value"),
        ({"input": "Q" * 3000, "stream": True}, "input", "context_length_exceeded"),
        ({"messages": HELLO}, "messages", "unsupported_parameter"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "invalid_value"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "invalid_value"),
        ({"text": text_format(IMPOSSIBLE)}, "text.format", "unsupported_schema"),
        (
            {"text": {"format": formatted(SCHEMA)}},
            "text.format.json_schema",
            "unsupported_parameter",
        ),
        ({"text": text_format(SCHEMA), "max_output_tokens": 2}, "max_output_tokens", None),
        ({"max_output_tokens": 0}, "max_output_tokens", "invalid_value"),
        (
            {
                "tools": [
                    {"type": "function", "name": "f", "parameters": IMPOSSIBLE, "strict": True}
                ]
            },
            "tools[0].parameters",
            "unsupported_schema",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_names_the_field_of_this_route(served, body, param, code):
    reply = post(served, **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["code"]) == (400, param, code)
    assert "max_completion" not in error["message"]


def test_nothing_is_stored(served):
    id = whole(served, store=True).id
    client = served.client
    for ask in (client.responses.retrieve, client.responses.delete, client.responses.cancel):
        with pytest.raises(openai.NotFoundError, match="stores nothing"):
            ask(id)
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        client.conversations.create()


def test_a_failure_ends_the_stream(served, monkeypatch):
    fail_after_three_passes(monkeypatch)
    *_, error, last = events_of(served)
    assert (error.type, last.type, last.response.status) == ("error", "response.failed", "failed")
    assert "RuntimeError" in error.message and "secret" not in error.message


def test_the_key_guards_the_route():
    with serving(templated(CALLING["hermes"]), api_key="sesame") as served:
        assert post(served).status_code == served.http.get(f"{PATH}/resp_1").status_code == 401
        assert served.client.responses.create(model="a", input="Hi", max_output_tokens=1).usage
