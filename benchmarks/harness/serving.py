"""`constrained-gen serve` as a process of its own on loopback, and OpenAI's clients for it."""

import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil

from benchmarks.harness.judge import fault

BUDGET = 200


@contextmanager
def serving(model, device):
    """The server's process, and its address."""
    command = [sys.executable, "-m", "constrained_gen", "serve", "--port", "0"]
    command += ["--model", model, "--device", str(device)]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **streams) as process:
        try:
            for line in process.stderr:
                if url := re.search(r"^Serving .* at (\S+)", line):
                    yield psutil.Process(process.pid), url[1]
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            process.terminate()


def ask(url, clients, jobs, stream=False, logit_bias=None):
    """The text and the tokens for each prompt and schema. A client asks when it has its answer."""
    import openai

    found, waiting = {}, enumerate(jobs)

    async def one_by_one(client):
        for number, (prompt, schema) in waiting:
            reply = await client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": prompt}],
                # A response_format would add the schema to the prompt, which a call lacks.
                extra_body={"structured_outputs": {"json": schema}},
                max_tokens=BUDGET,
                temperature=0,
                logit_bias=logit_bias,
                **{"stream": True, "stream_options": {"include_usage": True}} if stream else {},
            )
            if stream:
                *chunks, reply = [chunk async for chunk in reply]
                text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            else:
                text = reply.choices[0].message.content
            found[number] = text, reply.usage.completion_tokens

    async def together():
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            await asyncio.gather(*(one_by_one(client) for _ in range(clients)))

    asyncio.run(together())
    return [found[number] for number in sorted(found)]


def post(url, body, patience):
    """The status and the reply, or None and b"" for a client that leaves after `patience` seconds.

    `body` is JSON as bytes. A stream is not parsed, which would take the CPU from the server.
    """
    address, deadline, reply = urlsplit(url), time.monotonic() + patience, []
    with closing(HTTPConnection(address.netloc, timeout=patience)) as connection:
        try:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", f"{address.path}/chat/completions", body, headers)
            with connection.getresponse() as response:
                while time.monotonic() < deadline:
                    if not (piece := response.read1()):
                        return response.status, b"".join(reply)
                    reply.append(piece)
        except TimeoutError:
            pass
    return None, b""


def seconds_for(url, body, pattern=None):
    """How long a request takes whose reply must be right. With a `pattern`, that is enforced."""
    body = body | {"structured_outputs": {"regex": pattern}} if pattern else body
    began = time.perf_counter()
    status, reply = post(url, json.dumps(body).encode(), 600)
    seconds = time.perf_counter() - began
    text = json.loads(reply)["choices"][0]["message"]["content"] if status == 200 else None
    if text is None or (pattern and not re.fullmatch(pattern, text)):
        raise SystemExit(f"A small request got {status}: {reply[:300]!r}")
    return seconds


def check(jobs, replies):
    for (_, schema), (text, _) in zip(jobs, replies, strict=True):
        if problem := fault(schema, text):
            raise SystemExit(f"Invalid reply {text!r}: {problem}")
