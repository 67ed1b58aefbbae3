"""LangChain and pydantic-ai on chat completions, against a server on loopback."""

import asyncio
from typing import Literal

import pydantic
import pytest

from tests.server.serving import on_loopback, say

pytestmark = pytest.mark.extended

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ANN = '{"name": "Ann", "age": 31, "moods": []}'
ANN_AS_CALL = f'<tool_call>\n{{"name": "%s", "arguments": {ANN}}}\n</tool_call>'


class Person(pydantic.BaseModel):
    """Someone who is named in the text."""

    name: str = pydantic.Field(description="As it is written")
    age: int | None = pydantic.Field(ge=0, le=120)
    moods: list[Literal["good", "bad"]]


@pytest.fixture(scope="module")
def url(chat_tokenizer):
    with on_loopback(chat_tokenizer) as served, pytest.MonkeyPatch.context() as patch:
        for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
            patch.setenv(name, "false")
        yield str(served.client.base_url)


@pytest.fixture(scope="module")
def langchain(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="tiny", base_url=url, api_key="none", max_tokens=90, seed=0)


def agent(url, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("tiny", provider=OpenAIProvider(base_url=url, api_key="none"))
    return Agent(model, retries=0, model_settings={"max_tokens": 90, "seed": 0}, **options)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(langchain, method, chat_tokenizer, monkeypatch):
    say(monkeypatch, chat_tokenizer, ANN if method == "json_schema" else ANN_AS_CALL % "Person")
    structured = langchain.with_structured_output(Person, method=method)
    person = structured.invoke("Ann is 31.")
    assert isinstance(person, Person) and list(structured.stream("Ann is 31."))[-1] == person


def test_langchains_tool_loop(langchain, chat_tokenizer, monkeypatch):
    from langchain_core.tools import tool

    @tool
    def weather(city: str) -> str:
        """Today's weather."""
        return f"Sunny in {city}"

    bound = langchain.bind_tools([weather])
    say(monkeypatch, chat_tokenizer, CALL)
    reply = bound.invoke("Oslo?")
    result = weather.invoke(reply.tool_calls[0])
    assert result.content == "Sunny in Oslo" and reply.usage_metadata["input_tokens"]
    say(monkeypatch, chat_tokenizer, "Sunny.")
    assert bound.invoke(["Oslo?", reply, result]).content == "Sunny."


@pytest.mark.parametrize("mode", ["ToolOutput", "NativeOutput"])
def test_pydantic_ais_output(url, mode, chat_tokenizer, monkeypatch):
    import pydantic_ai

    say(
        monkeypatch, chat_tokenizer, ANN if mode == "NativeOutput" else ANN_AS_CALL % "final_result"
    )

    async def both():
        one = agent(url, output_type=getattr(pydantic_ai, mode)(Person), instructions="Extract.")
        async with one.run_stream("Ann is 31.") as stream:
            streamed = await stream.get_output()
        return (await one.run("Ann is 31.")).output, streamed

    whole, streamed = asyncio.run(both())
    assert isinstance(whole, Person) and streamed == whole


def test_pydantic_ais_tool_loop(url, chat_tokenizer, monkeypatch):
    def weather(city: str) -> str:
        """Today's weather."""
        say(monkeypatch, chat_tokenizer, f"Sunny in {city}.")
        return "Sunny"

    say(monkeypatch, chat_tokenizer, CALL)
    assert asyncio.run(agent(url, tools=[weather]).run("Oslo?")).output == "Sunny in Oslo."


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai_runs_no_call_that_the_budget_closed(url, chat_tokenizer, monkeypatch, streams):
    from pydantic_ai.exceptions import AgentRunError

    cities = []

    def weather(city: str) -> None:
        """Today's weather."""
        cities.append(city)

    async def drain(context, events):
        async for _ in events:
            pass

    say(monkeypatch, chat_tokenizer, CALL.replace("Oslo", "Q" * 99), pause=0.003)
    run = agent(url, tools=[weather]).run("Oslo?", event_stream_handler=drain if streams else None)
    with pytest.raises(AgentRunError):
        asyncio.run(run)
    assert cities == []
