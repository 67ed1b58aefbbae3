"""Is the server as fast as one call of `llm.generate`, and can one client hold up the others?

    python -m benchmarks.server
    python -m benchmarks.server --beside
    python -m benchmarks.server --beside ambiguous full-context

The server is a process of its own on loopback. Exits with 1 if a reply is not valid, or the
throughput of the official clients is more than 15% below the call's. With --beside, it does so if a
small request takes over a second longer beside a heavy client than alone.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count as numbers
from itertools import islice
from statistics import median
from types import SimpleNamespace

import psutil
from transformers import AutoConfig, AutoTokenizer

import constrained_gen as cg
from benchmarks.harness import orders
from benchmarks.harness.heavy_clients import CLIENTS, chat
from benchmarks.harness.options import DEVICE, MODEL, Script, count, option
from benchmarks.harness.report import logged, print_environment, print_table
from benchmarks.harness.serving import BUDGET, ask, check, post, seconds_for, serving

TARGET = 0.85
MOST_WAIT = 1.0  # seconds
SMALL_TOKENS, PAUSE = 8, 0.1  # of a small request, and the seconds between two
CALL = "One `llm.generate` call"
script = Script(__doc__)


@script.main(
    MODEL,
    DEVICE,
    count("--clients", 64),
    count("--prompts", 128, "in each round"),
    count("--rounds", 2),
    option("--beside", "time small requests beside these, or all", choices=CLIENTS, nargs="*"),
)
def main(arguments):
    print_environment(arguments.device, "transformers", "fastapi", "uvicorn", "openai")
    return throughput(arguments) if arguments.beside is None else fairness(arguments)


def throughput(arguments):
    """The sides take turns, in an order that is reversed each round."""
    llm, clients = cg.LLM(arguments.model, device=arguments.device), arguments.clients

    def call(jobs):
        prompts = [prompt for prompt, _ in jobs]
        results = llm.generate(prompts, orders.SIX_FIELDS, max_new_tokens=BUDGET, do_sample=False)
        return [(result.text, result.usage.completion_tokens) for result in results]

    with serving(arguments.model, arguments.device) as (server, url):
        whole, streamed = partial(ask, url, clients), partial(ask, url, clients, stream=True)
        # Streams get other orders of the same form, or they would find them in the prefix cache.
        sides = {
            CALL: (psutil.Process(), call, orders.prompts(0)),
            f"{clients} clients": (server, whole, orders.prompts(0)),
            f"{clients} clients, streamed": (server, streamed, orders.prompts(1)),
        }
        measured = {name: [] for name in sides}
        for number, size in enumerate([2] + [arguments.prompts] * arguments.rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                process, run, prompts = sides[name]
                jobs = [(prompt, orders.SIX_FIELDS) for prompt in islice(prompts, size)]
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
    print_table(rows)
    return any(rate < TARGET * rates[CALL][0] for rate, _ in rates.values())


def fairness(arguments):
    """Small requests follow each other for as long as a heavy client lasts, plain ones and ones
    with a new regex in turn. The extra wait is the slowest one's time, less the median alone."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = SimpleNamespace(
        context=AutoConfig.from_pretrained(arguments.model).max_position_embeddings,
        texts=tokenizer.batch_decode([[token] for token in range(len(tokenizer))]),
        going_on={tokenizer.eos_token_id: -100},
    )
    small = chat("Say hello.", max_tokens=SMALL_TOKENS, temperature=0, logit_bias=model.going_on)
    patterns = (f"[A-Za-z ,.!]{{1,{100 + number}}}" for number in numbers())
    kinds = {"Plain": lambda: None, "New regex": lambda: next(patterns)}

    with serving(arguments.model, arguments.device) as (server, url):

        def timed_while(goes_on):
            seconds = {kind: [] for kind in kinds}
            while goes_on(len(seconds["Plain"])):
                for kind, pattern in kinds.items():
                    seconds[kind].append(seconds_for(url, small, pattern()))
                    time.sleep(PAUSE)
            return seconds

        alone = {kind: median(found) for kind, found in timed_while(lambda done: done < 7).items()}
        rows, worst = [], 0
        for name in arguments.beside or CLIENTS:
            outcomes, lasted, seconds = _beside(url, CLIENTS[name](model), timed_while)
            waits = {kind: max(seconds[kind]) - alone[kind] for kind in kinds}
            worst = max(worst, *waits.values())
            row = {"Beside": name, "Which got": outcomes, "After": f"{lasted:.1f} s"}
            row["Small requests"] = sum(map(len, seconds.values()))
            rows.append(logged(row | {kind: f"{wait:+.2f} s" for kind, wait in waits.items()}))
            while server.cpu_percent(0.5) > 20:  # what is left of one must not count for the next
                pass
    times = " and ".join(f"{seconds:.2f} s" for seconds in alone.values())
    print_table(rows, f"The worst extra wait for {SMALL_TOKENS} tokens, which take {times} alone:")
    print(f"At most {worst:.2f} s; the target is {MOST_WAIT:.0f} s.")
    return worst > MOST_WAIT


def _beside(url, client, timed_while):
    """What the client's requests got, how long they lasted, and the small requests' times."""
    bodies = [json.dumps(body).encode() for body in client.bodies]

    def send(body):
        status, _ = post(url, body, client.patience)
        return status or "left", time.monotonic()

    def goes_on(rounds):
        ends = [one.result()[1] if one.done() else time.monotonic() for one in sent]
        return not rounds or time.monotonic() < max(ends) + client.aftermath

    began = time.monotonic()
    with ThreadPoolExecutor(len(bodies)) as pool:
        sent = [pool.submit(send, body) for body in bodies]
        seconds = timed_while(goes_on)
    statuses, ends = zip(*(one.result() for one in sent), strict=True)
    return ", ".join(map(str, dict.fromkeys(statuses))), max(ends) - began, seconds


if __name__ == "__main__":
    script.run()
