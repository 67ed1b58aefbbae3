"""Are we faster than llama.cpp on a CPU, with weights of the same width?

    llama-server -m SmolLM2-360M-Instruct-F16.gguf -np 16 -kvu -c 16384 --port 8080
    python -m benchmarks.llama_race http://127.0.0.1:8080 --dtype bfloat16

Start the server on this machine, with the same model and as many threads as torch has. Each row is
another invoice, after examples/invoice.json, which is also enforced. Exits with 1 if one of our
answers is not valid, or a target is missed.
"""

import json
import random
import time
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median

import constrained_gen as cg
from benchmarks.harness.documents import CITIES, NAMES, NOUNS
from benchmarks.harness.judge import fault
from benchmarks.harness.options import Script, count, option
from benchmarks.harness.report import logged, print_environment, print_table
from benchmarks.harness.serving import BUDGET, ask

SCHEMA = json.loads((Path(__file__).parents[1] / "examples/invoice.json").read_text())
TARGETS = {1: 1.3, 16: 2.0}  # by rows: our tokens per second, over llama.cpp's
script = Script(__doc__)


def invoice(rng):
    name, city = (rng.choice(pool.split()) for pool in (NAMES, CITIES))
    items = (
        f"{rng.randint(2, 9)} {noun}s at {rng.randint(2, 60) / 2:.2f} each"
        for noun in rng.sample(NOUNS.split(), 2)
    )
    return f"Invoice {rng.randint(1000, 9999)} from {name} Ltd in {city}: {' and '.join(items)}."


def prompts(rows, is_new, rng):
    """A new first line hides what either side has cached of the schema."""
    first = f"Job {rng.randrange(10**6)}.\n" * is_new
    head = f"{first}Extract the invoice as JSON, in this schema:\n{json.dumps(SCHEMA)}\n\n"
    return [head + invoice(rng) for _ in range(rows)]


def ours(llm, jobs):
    texts = [prompt for prompt, _ in jobs]
    results = llm.generate(texts, SCHEMA, max_new_tokens=BUDGET, do_sample=False)
    return [(one.text, one.usage.completion_tokens) for one in results]


def race(sides, rows, is_new, rounds):
    """By side, each round's tokens, seconds and invalid answers. A first round warms up."""
    rng, measured = random.Random(f"{rows} {is_new}"), {name: [] for name in sides}
    for number in range(rounds + 1):
        jobs = [(prompt, SCHEMA) for prompt in prompts(rows, is_new, rng)]
        for name in list(sides)[:: -1 if number % 2 else 1]:
            began = time.perf_counter()
            replies = sides[name](jobs)
            seconds = time.perf_counter() - began
            invalid = sum(bool(fault(SCHEMA, text)) for text, _ in replies)
            measured[name].append((sum(tokens for _, tokens in replies), seconds, invalid))
    return {name: runs[1:] for name, runs in measured.items()}


@script.main(
    option("address", "of a llama-server with at least as many slots as rows"),
    option("--model", "a folder or a Hub name", default="HuggingFaceTB/SmolLM2-360M-Instruct"),
    option("--dtype", "ours; int8 goes with Q8_0", default="auto"),
    count("--rows", list(TARGETS)),
    count("--rounds", 5),
)
def compare(arguments):
    print_environment("cpu", "transformers", "llguidance")
    llm = cg.LLM(arguments.model, device="cpu", dtype=arguments.dtype)
    url, lines, has_failed = arguments.address.rstrip("/").removesuffix("/v1"), [], False
    for rows in arguments.rows:
        sides = {"Ours": partial(ours, llm), "llama.cpp": partial(ask, f"{url}/v1", rows)}
        for is_new in (True, False):
            line, rates = {"Rows": rows, "Schema in the prompt": "new" if is_new else "cached"}, []
            for name, runs in race(sides, rows, is_new, arguments.rounds).items():
                tokens, seconds, invalid = zip(*runs, strict=True)
                rates.append(median(map(truediv, tokens, seconds)))
                line[f"{name}: tokens/s"] = f"{rates[-1]:.1f}"
                line[f"{name}: job"] = f"{median(tokens):.0f} tokens, {median(seconds):.2f} s"
                line[f"{name}: invalid"] = f"{sum(invalid)} of {rows * len(runs)}"
                has_failed |= name == "Ours" and any(invalid)
            ratio, target = rates[0] / rates[1], TARGETS.get(rows)
            lines.append(logged(line | {"Ratio": f"{ratio:.2f}", "Target": target or ""}))
            has_failed |= ratio < (target or 0)
    print_table(lines)
    return has_failed


if __name__ == "__main__":
    script.run()
