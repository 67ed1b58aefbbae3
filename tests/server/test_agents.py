"""The OpenAI Agents SDK, pydantic-ai and DSPy on /v1/responses, each with its own defaults."""

import asyncio
import contextlib
import json

import pydantic
import pytest

from constrained_gen.server import app
from tests import toys
from tests.server.serving import on_loopback, say

pytestmark = pytest.mark.extended

ANSWER = {"city": "Oslo", "degrees": 7}


class Report(pydantic.BaseModel):
    city: str
    degrees: int = pydantic.Field(description="In Celsius")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def served(chat_tokenizer):
    model = toys.tiny_model(chat_tokenizer)
    model.config.max_position_embeddings = 8192
    with on_loopback(chat_tokenizer, model) as one:
        yield one


@pytest.fixture(scope="module")
def wait():
    """One loop for all tests, since the Agents SDK keeps its connections."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield loop.run_until_complete


@pytest.fixture
def script(served, monkeypatch, tmp_path):
    """Takes the model's replies in order, and gives the bodies of the requests for them."""
    monkeypatch.setenv("OPENAI_BASE_URL", str(served.client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # traces go to OpenAI
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # DSPy would fetch a price list

    def play(*replies):
        bodies = []

        class Scripted(app.ResponseExchange):
            def __init__(self, body):
                reply = replies[min(len(bodies), len(replies) - 1)]
                say(monkeypatch, served.llm.tokenizer, reply, pause=0.001)
                bodies.append(json.loads(body))
                super().__init__(body)

        monkeypatch.setattr(app, "ResponseExchange", Scripted)
        return bodies

    return play


@pytest.fixture
def tools():
    def capital(country: str) -> str:
        """The capital of a country."""
        used.append(country)
        return "Oslo"

    def temperature(city: str) -> int:
        """Today's degrees."""
        used.append(city)
        return 7

    used = []
    return [capital, temperature], used


CALLS = call("capital", country="Norway"), call("temperature", city="Oslo")
QUESTION = "How warm is the capital of Norway?"


async def with_agents_sdk(functions, streams, max_tokens=None):
    from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    tools = list(map(function_tool, functions))
    more = {"model_settings": ModelSettings(max_tokens=max_tokens)} if max_tokens else {}
    agent = Agent(
        name="Weather", instructions="Look it up.", tools=tools, output_type=Report, **more
    )
    if not streams:
        return (await Runner.run(agent, QUESTION)).final_output
    run = Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def with_pydantic_ai(functions, streams, max_tokens=None):
    from pydantic_ai import Agent

    settings = max_tokens and {"max_tokens": max_tokens}
    agent = Agent("openai:x", tools=functions, output_type=Report, model_settings=settings)
    if not streams:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as stream:
        return await stream.get_output()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("run", "answer"),
    [(with_agents_sdk, json.dumps(ANSWER)), (with_pydantic_ai, call("final_result", **ANSWER))],
    ids=["agents", "pydantic-ai"],
)
def test_two_calls_and_a_typed_answer(script, tools, wait, run, answer, streams):
    bodies, (functions, used) = script(*CALLS, answer), tools
    assert wait(run(functions, streams)) == Report(**ANSWER)
    assert used == ["Norway", "Oslo"] and len(bodies) == 3
    results = [one for one in bodies[2]["input"] if one.get("type") == "function_call_output"]
    assert [one["output"] for one in results] == ["Oslo", "7"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("run", [with_agents_sdk, with_pydantic_ai])
def test_no_call_that_the_budget_closed_is_run(script, tools, wait, run, streams):
    from agents.exceptions import AgentsException
    from pydantic_ai.exceptions import AgentRunError

    bodies, (functions, used) = script(call("capital", country="Q" * 200)), tools
    with pytest.raises((AgentsException, AgentRunError)):
        wait(run(functions, streams, max_tokens=90))
    assert bodies and used == []


def as_xml(name, **arguments):
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>Hm.</next_thought>\n<tool_calls>{calls}</tool_calls>"


@pytest.mark.parametrize("is_native", [False, True])
def test_dspy_makes_two_calls_and_gives_a_typed_answer(served, script, tools, is_native):
    import dspy

    class Weather(dspy.Signature):
        question: str = dspy.InputField()
        report: Report = dspy.OutputField()

    write, (functions, used) = call if is_native else as_xml, tools
    calls = write("capital", country="Norway"), write("temperature", city="Oslo")
    bodies = script(*calls, write("submit", report=ANSWER))
    # DSPy sends tools as such only to a model whose name it knows, and with this adapter.
    name, more = ("gpt-4o", {"adapter": dspy.JSONAdapter()}) if is_native else ("x", {})
    lm = dspy.LM(f"openai/{name}", api_base=str(served.client.base_url), cache=False)
    with dspy.context(lm=lm, **more):
        assert dspy.ReAct(Weather, functions)(question=QUESTION).report == Report(**ANSWER)
    assert used == ["Norway", "Oslo"] and len(bodies) == 3
    assert bool(bodies[0].get("tools")) == is_native
