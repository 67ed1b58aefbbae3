"""`constrained-gen serve` against one call of `llm.generate`, and its memory over many schemas.

    python -m benchmarks.server

The server is a process of its own on loopback, and the clients are the official ones. Exits with 1
if a reply is not valid, the throughput is more than 15% below the call's, or memory grows.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, pairwise

import openai
import psutil
import torch
from transformers import AutoTokenizer

import constrained_gen as cg
from benchmarks import extraction, memory
from benchmarks.harness.judge import fault
from benchmarks.harness.options import positive
from benchmarks.harness.report import environment, table

TARGET = 0.85
BUDGET = 200
CALL = "One `llm.generate` call"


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
    found, waiting = {}, enumerate(jobs)

    async def one_by_one(client):
        for number, (prompt, schema) in waiting:
            reply = await client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": prompt}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "answer", "schema": schema},
                },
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


def check(jobs, replies):
    for (_, schema), (text, _) in zip(jobs, replies, strict=True):
        if problem := fault(schema, text):
            raise SystemExit(f"Invalid reply {text!r}: {problem}")


def throughput(arguments):
    """The sides take turns, in an order that is reversed each round."""
    llm, clients = cg.LLM(arguments.model, device=arguments.device), arguments.clients

    def call(jobs):
        prompts = [prompt for prompt, _ in jobs]
        results = llm.generate(prompts, extraction.SCHEMA, max_new_tokens=BUDGET, do_sample=False)
        return [(result.text, result.usage.completion_tokens) for result in results]

    with serving(arguments.model, arguments.device) as (server, url):
        whole, streamed = partial(ask, url, clients), partial(ask, url, clients, stream=True)
        # Streams get other orders of the same form, or they would find them in the prefix cache.
        sides = {
            CALL: (psutil.Process(), call, extraction.orders(0)),
            f"{clients} clients": (server, whole, extraction.orders(0)),
            f"{clients} clients, streamed": (server, streamed, extraction.orders(1)),
        }
        measured = {name: [] for name in sides}
        for number, count in enumerate([2] + [arguments.prompts] * arguments.rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                process, run, orders = sides[name]
                jobs = [(prompt, extraction.SCHEMA) for prompt in islice(orders, count)]
                began, used = time.perf_counter(), sum(process.cpu_times()[:2])
                replies = run(jobs)
                seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used
                check(jobs, replies)
                print(f"{name}: {seconds:.1f} s, {cpu:.1f} s of CPU", file=sys.stderr)
                if number:  # the first warms up
                    measured[name].append((sum(tokens for _, tokens in replies), seconds, cpu))

    totals = {name: list(map(sum, zip(*runs, strict=True))) for name, runs in measured.items()}
    rates = {name: (tokens / wall, tokens / cpu) for name, (tokens, wall, cpu) in totals.items()}
    rows = [
        {
            "Side": name,
            "Tokens": f"{totals[name][0]:,}",
            "Tokens/s": f"{rate:.1f}",
            "Of the call": f"{rate / rates[CALL][0]:.0%}",
            "By round": ", ".join(f"{tokens / wall:.1f}" for tokens, wall, _ in measured[name]),
            "Tokens per CPU second": f"{cpu_rate:.1f} ({cpu_rate / rates[CALL][1]:.0%})",
        }
        for name, (rate, cpu_rate) in rates.items()
    ]
    print(table(rows))
    return all(rate >= TARGET * rates[CALL][0] for rate, _ in rates.values())


def resident(process):
    """MiB, with the process that tries schemas."""
    total = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total / memory.MIB


def flatness(arguments):
    """A tiny model with the real tokenizer, so that weights and their KV cache hide nothing."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    count, readings, closed = arguments.schemas, {}, {"additionalProperties": False}
    # Random weights would fill the budget with blanks.
    brief = dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(list('{}":,'))), 100)
    with tempfile.TemporaryDirectory() as folder:
        memory.tiny_model(tokenizer, "cpu").save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with serving(folder, arguments.device) as (process, url):
            ends = [count * part // memory.READINGS for part in range(memory.READINGS + 1)]
            for first, end in pairwise(ends):
                jobs = [(f"Item {n}?", memory.schema(n) | closed) for n in range(first, end)]
                check(jobs, ask(url, arguments.clients, jobs, logit_bias=brief))
                readings[end] = resident(process)
                print(f"{end:,} requests: {readings[end]:.1f} MiB", file=sys.stderr)
    print(table([{"Requests": "MiB"} | {f"{n:,}": f"{mib:.1f}" for n, mib in readings.items()}]))
    return readings[count] - next(iter(readings.values())) <= arguments.tolerance


def main():
    parts = {"throughput": throughput, "memory": flatness}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", choices=parts)
    add("--clients", type=positive, default=64)
    add("--prompts", type=positive, default=128, help="in each round")
    add("--rounds", type=positive, default=2)
    add("--schemas", type=positive, default=5000, help="requests, each with another schema")
    add("--tolerance", type=float, default=20, help="MiB of growth")
    arguments = parser.parse_args()
    print(environment(arguments.device, ["transformers", "fastapi", "uvicorn", "openai"]), "\n")
    passed = [run(arguments) for name, run in parts.items() if arguments.only in (None, name)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
