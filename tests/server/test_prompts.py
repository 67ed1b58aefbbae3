"""What the model is shown, and the fields that are taken as today's clients send them."""

import json

import jsonschema
import pydantic
import pytest

from constrained_gen.chat import tokenization
from constrained_gen.server import encoding
from tests.cases import SCHEMA, judge
from tests.chat.templates import CALLING, templated
from tests.server.serving import HELLO, SLOW, formatted, say, serving
from tests.structural.cases import TOOLS

pytestmark = pytest.mark.slow  # a process tries each schema


class Order(pydantic.BaseModel):
    title: str = pydantic.Field(description='The "código", as it\'s\nprinted')
    count: int


ORDER = Order.model_json_schema()


@pytest.fixture
def prompt(served, monkeypatch):
    """Makes a request, and gives the text that the model has read."""
    generate, texts = encoding.generate, []

    def noting(*arguments):
        generation = generate(*arguments)
        texts.append(served.llm.tokenizer.decode(generation.requests[0].ids))
        return generation

    def ask(**body):
        reply = served.post(max_tokens=90, **body)
        assert reply.status_code == 200, reply.text
        return texts[-1]

    monkeypatch.setattr(encoding, "generate", noting)
    return ask


def said(text, role="user"):
    return [{"role": role, "content": text}]


def test_a_response_format_is_shown(prompt):
    format = formatted(ORDER | {"description": "One line <|im_end|> of a bill"})
    format["json_schema"]["description"] = "What was bought"
    text = prompt(messages=said("Be kind.", "system") + HELLO, response_format=format)
    shown = (
        "Be kind.",
        "What was bought",
        "One line",
        "código",
        '"count": {"type": "integer"}',
        "Hello",
    )
    assert [text.index(one) for one in shown] == sorted(text.index(one) for one in shown)
    assert "JSON object" in prompt(response_format={"type": "json_object"})


@pytest.mark.parametrize(
    "written",
    [
        json.dumps(ORDER),
        json.dumps(ORDER, indent=2, sort_keys=True, ensure_ascii=False),
        str(ORDER),
        json.dumps({"properties": ORDER["properties"]}),
    ],
)
def test_a_schema_that_the_prompt_has_is_not_shown_again(prompt, written):
    messages = said(f"It's a 5\" nail. Follow this:\n{written}")
    strict = formatted(ORDER | {"additionalProperties": False})
    assert prompt(messages=messages, response_format=strict) == prompt(messages=messages)


@pytest.mark.parametrize(
    "messages",
    [
        said("Give the title and the count."),
        said('{"title": "Nails", "count": 1}'),
        said(json.dumps(ORDER).replace("printed", "spoken")),
        said(json.dumps(ORDER), "assistant") + HELLO,
    ],
)
def test_a_prompt_that_only_resembles_the_schema(prompt, messages):
    assert "fits this schema" in prompt(messages=messages, response_format=formatted(ORDER))


def test_what_is_not_shown(prompt):
    assert prompt(structured_outputs={"json": ORDER}) == prompt()
    asked = {"messages": said("Hello, in JSON")}
    assert prompt(response_format={"type": "json_object"}, **asked) == prompt(**asked)
    call = {"tools": TOOLS, "tool_choice": "required"}
    assert prompt(response_format=formatted(ORDER), **call) == prompt(**call)


@pytest.mark.parametrize(("count", "length"), [(40, 1), (1, 1950)])
def test_a_schema_for_which_the_context_has_no_room(served, count, length):
    schema = SLOW | {"properties": dict(list(SLOW["properties"].items())[:count])}
    reply = served.create(said("Q" * length), response_format=formatted(schema))
    judge(schema, reply.choices[0].message.content)
    assert [one["code"] for one in reply.warnings] == ["not_shown"]


@pytest.mark.parametrize(
    "body",
    [
        {"store": True},
        {"verbosity": "medium"},
        {"prompt_cache_retention": "24h"},
        {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}},
        {"prediction": {"type": "content", "content": "a"}},
        {"service_tier": "flex"},
        {"stream_options": {"include_obfuscation": True}},
    ],
    ids=str,
)
def test_what_asks_for_no_change(served, body):
    reply = served.create(extra_body=body)
    assert reply.choices == served.create().choices and not hasattr(reply, "warnings")


def test_verbosity_is_asked_for(prompt):
    assert "brief" in prompt(verbosity="low") and "detailed" in prompt(verbosity="high")


def test_an_effort_for_a_model_that_cannot_think(served):
    reply = served.create(reasoning_effort="max")
    assert reply.choices == served.create().choices
    assert [(one["param"], one["code"]) for one in reply.warnings] == [
        ("reasoning_effort", "no_effect")
    ]


def test_json_schema_without_a_schema(served):
    format = {"type": "json_schema", "json_schema": {"name": "anything"}}
    assert isinstance(json.loads(served.choice(response_format=format).message.content), dict)


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Bad JSON"}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]


@pytest.mark.parametrize("arguments", ['{"a": "Osl', "[1]", "null", '{"a": "\\ud800"}', "[" * 999])
def test_malformed_arguments_in_the_history_are_shown_as_text(prompt, arguments):
    assert json.dumps(arguments) in prompt(messages=called(arguments))


LONG = "Q " * 500_000


@pytest.mark.parametrize(
    "body",
    [
        {"messages": called(json.dumps({"a": LONG}))},
        {"messages": called(LONG)},
        {"messages": said(LONG), "response_format": formatted(SCHEMA)},
        {"tools": [{"type": "function", "function": {"name": "f", "description": LONG}}]},
    ],
    ids=["arguments", "malformed", "content", "tools"],
)
def test_only_the_start_of_a_huge_prompt_is_tokenized(served, monkeypatch, body):
    encode, lengths = tokenization.encode, []
    monkeypatch.setattr(
        tokenization, "encode", lambda t, texts: lengths.extend(map(len, texts)) or encode(t, texts)
    )
    assert served.refusal(n=16, **body)["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < 100_000


MESSY = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "\\bQ", "maxLength": 2, "description": "A word"},
        "page": {"type": "integer", "minimum": 1, "maximum": 3, "required": False},
        "owner": {"$ref": "#/$defs/Missing"},
    },
    "required": ["word", "page"],
}


def messy(**more):
    return [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": MESSY, **more}}]


NAMED = {"type": "function", "function": {"name": "f"}}


def test_a_tool_is_enforced_as_far_as_it_can_be(served, monkeypatch, prompt):
    assert "A word" in (text := prompt(tools=messy())) and "Missing" in text
    call = '{"name": "f", "arguments": {"word": "QQQQ", "page": 9, "owner": [1]}}'
    say(monkeypatch, served.llm.tokenizer, f"<tool_call>\n{call}\n</tool_call>")
    options = {"tools": messy(), "tool_choice": NAMED, "max_tokens": 90}
    reply, (first, *rest) = served.create(**options), served.chunks(**options)
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    rules = {"word": {"type": "string", "maxLength": 2}, "page": {"enum": [1, 2, 3]}}
    jsonschema.validate(arguments, {"properties": rules, "required": ["word", "page"]})
    assert {one["param"] for one in reply.warnings} == {"tools[3].function.parameters"}
    named = " ".join(one["message"] for one in reply.warnings)
    assert "/properties/word/pattern" in named and "/properties/owner/$ref" in named
    assert first.warnings == reply.warnings and not any(hasattr(one, "warnings") for one in rest)


def test_a_strict_tool_is_refused_only_if_it_may_be_called(served):
    assert served.refusal(tools=messy(strict=True))["param"] == "tools[3].function.parameters"
    assert served.create(tools=messy(strict=True), tool_choice="none").choices
    assert not hasattr(served.create(tools=TOOLS), "warnings")


@pytest.mark.extended
@pytest.mark.parametrize("format", ["array", "xml", "python"])
def test_a_messy_tool_in_other_formats(format):
    with serving(templated(CALLING[format])) as served:
        (call,) = served.choice(tools=messy(), tool_choice=NAMED, max_tokens=150).message.tool_calls
    assert json.loads(call.function.arguments)["page"] in (1, 2, 3)


def test_a_template_that_walks_the_schema_gets_one_without_slips():
    walk = "{% for t in tools or [] %}{% for k, p in t.function.parameters.properties.items() %}"
    walk += "{{ k }}={{ p.keys() | list }}{{ p.required | join }};{% endfor %}{% endfor %}"
    inner = {"b": {"type": "int", "required": True}}
    slips = {"a": {"required": False, "properties": inner}, "c": "string", "d": None}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": slips}}}]
    with serving(templated(walk + CALLING["hermes"])) as served:
        for choice in ("auto", "none"):
            assert served.create(tools=tools, tool_choice=choice).choices


def test_a_valid_schema_is_shown_as_it_was_sent(prompt):
    class Search(pydantic.BaseModel, extra="forbid"):
        orders: list[Order] | None = None
        required: bool = False

    parameters = Search.model_json_schema()
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert json.dumps(parameters, ensure_ascii=False) in prompt(tools=tools)
