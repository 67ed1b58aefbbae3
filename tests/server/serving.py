"""Apps over tiny models, with the official client, and a model that says what a test tells it."""

import contextlib
import json
import socket
import threading
import time
from urllib.parse import urlsplit

import openai
import psutil
import uvicorn
from starlette.testclient import TestClient

import constrained_gen as cg
from constrained_gen.runtime import sampler, verifier
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.server import create_app
from tests import toys
from tests.test_docs import ROOT, blocks

HELLO = [{"role": "user", "content": "Hello"}]
PATH = "/v1/chat/completions"
SLOW = {
    "type": "object",
    "properties": {
        f"k{n}": {"type": "number", "minimum": n + 0.123, "maximum": n * 999_983 + 0.456}
        for n in range(1, 20_000)
    },
}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Served:
    def __init__(self, llm, http=None, key="none", url="http://testserver/v1", app=None):
        self.llm, self.http, self.app = llm, http, app
        self.client = openai.OpenAI(base_url=url, api_key=key, http_client=http, max_retries=0)

    def create(self, messages=HELLO, **options):
        options = {"model": "tiny", "max_tokens": 40, "seed": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def choice(self, messages=HELLO, **options):
        (choice,) = self.create(messages, **options).choices
        return choice

    def chunks(self, messages=HELLO, **options):
        return list(self.create(messages, stream=True, **options))

    def post(self, **body):
        return self.http.post(PATH, json={"messages": HELLO, "max_tokens": 20} | body)

    def refusal(self, **body):
        response = self.post(**body)
        assert response.status_code == 400, response.text
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error


@contextlib.contextmanager
def serving(tokenizer, model=None, **options):
    """With no socket."""
    with (
        cg.LLM(model or toys.tiny_model(tokenizer), tokenizer, max_memory="20MB") as llm,
        TestClient(create_app(llm, **options)) as http,
    ):
        yield Served(llm, http, options.get("api_key", "none"))


@contextlib.contextmanager
def on_loopback(tokenizer, model=None, **options):
    """Under uvicorn, on a thread."""
    with (
        cg.LLM(model or toys.tiny_model(tokenizer), tokenizer, max_memory="20MB") as llm,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = create_app(llm, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Served(llm, url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", app=app)
        finally:
            server.should_exit = True
            thread.join()


def connected(client, body, sent=None):
    """A connection that has sent a request, or that many bytes of its body."""
    address, data = urlsplit(str(client.base_url)), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data[:sent])
    return connection


def example(word):
    """The one block of docs/server.md that has the word, and that needs a server or a cluster."""
    (code,) = (one for one in blocks(ROOT / "docs/server.md", "python no-run") if word in one)
    return code


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def say(monkeypatch, tokenizer, text, pause=0.0):
    """Every row wants the tokens of `text`, and then EOS. With a pause, a stream sees each step."""
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    class Steered(sampler.Sampler):
        def __init__(self, logits, rows, *more):
            logits = logits.clone()
            for row in rows:
                first = row.position + 1 - row.sequence.prompt_length
                for at in range(row.count):
                    logits[row.offset + at, ids[min(first + at, len(ids) - 1)]] += 1000
            time.sleep(pause)
            super().__init__(logits, rows, *more)

    monkeypatch.setattr(verifier, "Sampler", Steered)
    return ids


def fail_after_three_passes(monkeypatch):
    forward, count = ModelRunner.forward, iter(range(999))

    def failing(*arguments):
        if next(count) >= 3:
            time.sleep(0.2)  # for the stream to begin
            raise RuntimeError("secret")
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", failing)


def joined(chunks, field="content", index=0):
    choices = (one for chunk in chunks for one in chunk.choices if one.index == index)
    return "".join(getattr(one.delta, field, None) or "" for one in choices)
