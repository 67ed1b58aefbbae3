"""Many clients on loopback: they share passes, and none holds up another."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import openai
import psutil
import pytest

from constrained_gen.concurrency import checkpoint
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.server import limits, throttle
from constrained_gen.server.sandbox import CompileReport, Passed, Sandbox, Target
from tests import toys
from tests.cases import SCHEMA, judge
from tests.server.serving import HELLO, SLOW, connected, formatted, on_loopback, serving, wait_until

pytestmark = pytest.mark.extended


def test_clients_share_passes_and_get_their_own_answers(chat_tokenizer, monkeypatch, passes):
    def ask(seed):
        schema = SCHEMA | {"title": str(seed % 3)}
        return served.choice(seed=seed, response_format=formatted(schema)).message.content

    with on_loopback(chat_tokenizer) as served, ThreadPoolExecutor(12) as pool:
        alone = list(map(ask, range(12)))
        forward = ModelRunner.forward
        monkeypatch.setattr(ModelRunner, "forward", lambda *a: time.sleep(0.05) or forward(*a))
        assert list(pool.map(ask, range(12))) == alone
    assert max(map(len, passes)) >= 6
    for text in alone:
        judge(SCHEMA, text)


def test_a_full_queue_gets_429(chat_tokenizer, monkeypatch):
    forward, has_begun, may_go = ModelRunner.forward, threading.Event(), threading.Event()

    def held(*arguments):
        has_begun.set()
        may_go.wait()
        return forward(*arguments)

    with on_loopback(chat_tokenizer, max_requests=1) as served, ThreadPoolExecutor() as pool:
        served.create()
        monkeypatch.setattr(ModelRunner, "forward", held)
        try:
            first = pool.submit(served.create)
            assert has_begun.wait(120)
            with pytest.raises(openai.RateLimitError, match="Try again") as caught:
                served.create()
            assert caught.value.response.headers["retry-after"] == "1"
            assert served.client.models.list().data
        finally:
            may_go.set()
        assert first.result().choices and served.create().choices


@pytest.mark.parametrize("path", ["fast", "stock"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows(chat_tokenizer, monkeypatch, stream, path):
    model, steps = toys.tiny_model(chat_tokenizer), []
    if path == "stock":
        model.generation_config.min_new_tokens = 1
    head = model.lm_head.forward

    def counting(*arguments):
        steps.append(time.sleep(0.02))
        return head(*arguments)

    model.lm_head.forward = counting
    bias = {chat_tokenizer.eos_token_id: -100}
    body = {"messages": HELLO, "stream": stream, "n": 2, "max_tokens": 2000, "logit_bias": bias}
    with on_loopback(chat_tokenizer, model, max_requests=1) as served:
        served.create(max_tokens=1)
        before = len(steps)
        with connected(served.client, body):
            wait_until(lambda: len(steps) > before + 5)

        def is_still():
            count = len(steps)
            time.sleep(2)
            return len(steps) == count

        wait_until(is_still)
        assert len(steps) < 500 and served.create(max_tokens=1).choices


@pytest.mark.parametrize("param", ["response_format", "tools"])
def test_a_slow_schema_is_refused_and_delays_no_other(chat_tokenizer, monkeypatch, param):
    run, in_sandbox = Sandbox.run, threading.Event()
    monkeypatch.setattr(Sandbox, "run", lambda *given: in_sandbox.set() or run(*given))
    tools = [{"type": "function", "function": {"name": "f", "parameters": SLOW}}]
    body = {param: tools if param == "tools" else formatted(SLOW)}
    with on_loopback(chat_tokenizer, max_compile_seconds=2) as served, ThreadPoolExecutor() as pool:
        served.create(response_format={"type": "json_object"})
        in_sandbox.clear()
        slow = pool.submit(served.create, **body)
        assert in_sandbox.wait(120)
        judge(SCHEMA, served.choice(response_format=formatted(SCHEMA)).message.content)
        assert not slow.done()
        with pytest.raises(openai.BadRequestError, match="limit of 2 s") as caught:
            slow.result()
        assert caught.value.code == "compile_timeout" and caught.value.param.startswith(param)
        in_sandbox.clear()
        with pytest.raises(openai.BadRequestError, match="limit of 2 s"):
            served.create(**body)
        assert not in_sandbox.is_set()  # the verdict is remembered


def test_a_schema_under_the_limit_is_served_however_slow(served):
    schema = SLOW | {"properties": dict(list(SLOW["properties"].items())[:150])}
    judge(schema, served.choice(response_format=formatted(schema)).message.content)


def test_slow_schemas_leave_room_and_end_when_their_clients_leave(chat_tokenizer):
    schema = SLOW | {"properties": dict(list(SLOW["properties"].items())[:5000])}
    others = set(psutil.Process().children())
    with on_loopback(chat_tokenizer, max_compile_seconds=1000) as served:
        served.create(response_format={"type": "json_object"})
        (fork_server,) = set(psutil.Process().children()) - others
        bodies = (formatted(schema | {"title": str(n)}) for n in range(17))
        slow = [
            connected(served.client, {"messages": HELLO, "response_format": one}) for one in bodies
        ]
        wait_until(lambda: len(fork_server.children()) >= 17)
        judge(SCHEMA, served.choice(response_format=formatted(SCHEMA)).message.content)
        assert len(fork_server.children()) >= 17
        for connection in slow:
            connection.close()
        wait_until(lambda: not fork_server.children())


def test_a_schema_is_compiled_for_the_client_that_stays(chat_tokenizer, monkeypatch):
    run, in_sandbox, may_go = Sandbox.run, threading.Event(), threading.Event()
    monkeypatch.setattr(Sandbox, "run", lambda *a: (in_sandbox.set(), may_go.wait(), run(*a))[2])
    body = {"messages": HELLO, "response_format": formatted(SCHEMA)}
    with on_loopback(chat_tokenizer) as served, ThreadPoolExecutor() as pool:
        state = served.app.state
        with connected(
            served.client, body
        ):  # its work is given up, which is no verdict on the schema
            assert in_sandbox.wait(120)
        wait_until(lambda: state.under_way == 0)
        with connected(served.client, body):
            staying = pool.submit(served.choice, **body)
            wait_until(lambda: state.under_way == 2)
        wait_until(lambda: state.under_way == 1)
        may_go.set()
        judge(SCHEMA, staying.result().message.content)


def test_a_slow_build_waits_for_no_much_slower_one(served, monkeypatch):
    prepare, has_begun, may_end = Target.prepare, threading.Event(), threading.Event()

    def run(_, sources, is_wanted):
        return CompileReport([Passed(4 if sources[0].pattern == "slower" else 0.2)])

    def held(target, spec):
        if spec.pattern == "slower":
            has_begun.set()
            assert may_end.wait(120)
        prepare(target, spec)

    def ask(pattern):
        return served.choice(extra_body={"structured_outputs": {"regex": pattern}}).message.content

    monkeypatch.setattr(Sandbox, "run", run)
    monkeypatch.setattr(Target, "prepare", held)
    with ThreadPoolExecutor() as pool:
        slower = pool.submit(ask, "slower")
        assert has_begun.wait(120) and ask("slow") == "slow"
        may_end.set()
        assert slower.result() == "slower"


def test_a_client_that_stalls_is_dropped(chat_tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "SENDING_PAUSE", 0.2)
    monkeypatch.setattr(limits, "READING_PAUSE", 0.2)
    with on_loopback(chat_tokenizer, max_requests=1) as served:
        with connected(served.client, {"messages": HELLO}, sent=5) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        bias = {chat_tokenizer.eos_token_id: -100}
        body = {"messages": HELLO, "stream": True, "n": 16, "max_tokens": 2000, "logit_bias": bias}
        with connected(served.client, body | {"logprobs": True, "top_logprobs": 20}):
            wait_until(lambda: served.app.state.under_way == 1)
            wait_until(lambda: served.app.state.under_way == 0)
            assert served.create(max_tokens=1).choices


@pytest.mark.parametrize("is_busy", [False, True])
def test_large_requests_share_a_quarter_of_a_busy_models_time(monkeypatch, is_busy):
    clock = SimpleNamespace(now=0.0, used=0.0)
    clock.monotonic, clock.thread_time = (
        partial(getattr, clock, "now"),
        partial(getattr, clock, "used"),
    )
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(throttle, "time", clock)

    def step():
        clock.now, clock.used = clock.now + 0.001, clock.used + 0.001
        checkpoint()

    one = throttle.Throttle(1)
    with one.urgent() if is_busy else contextlib.nullcontext():
        one.in_slices(lambda: [step() for _ in range(2000)])
    assert clock.used / clock.now == pytest.approx(0.25 if is_busy else 1, abs=0.02)
    before = clock.now - clock.used
    for _ in range(100):
        step()
    assert clock.now - clock.used == pytest.approx(before)


def test_the_sandbox_is_replaced_and_ends_with_the_app(chat_tokenizer):
    others = set(psutil.Process().children())
    with serving(chat_tokenizer) as served:
        (first,) = set(psutil.Process().children()) - others
        first.kill()
        wait_until(lambda: first.status() == psutil.STATUS_ZOMBIE)
        judge(SCHEMA, served.choice(response_format=formatted(SCHEMA)).message.content)
    assert set(psutil.Process().children()) <= others
