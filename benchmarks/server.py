"""Is the server as fast as one call of `llm.generate`?

    python -m benchmarks.server

The server is a process of its own on loopback, and the clients are the official ones. Exits with 1
if a reply is not valid, or the throughput is more than 15% below the call's.
"""

import sys
import time
from functools import partial
from itertools import islice

import psutil

import constrained_gen as cg
from benchmarks.harness import orders
from benchmarks.harness.options import DEVICE, MODEL, Script, count
from benchmarks.harness.report import print_environment, print_table
from benchmarks.harness.serving import BUDGET, ask, check, serving

TARGET = 0.85
CALL = "One `llm.generate` call"
script = Script(__doc__)


@script.main(
    MODEL,
    DEVICE,
    count("--clients", 64),
    count("--prompts", 128, "in each round"),
    count("--rounds", 2),
)
def throughput(arguments):
    """The sides take turns, in an order that is reversed each round."""
    print_environment(arguments.device, "transformers", "fastapi", "uvicorn", "openai")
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


if __name__ == "__main__":
    script.run()
