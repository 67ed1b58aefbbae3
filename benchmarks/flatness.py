"""Whether `cg.generate`'s time per token grows with the output or with the constraint.

    python -m benchmarks.flatness

The model is tiny, so that our own work shows. Its time in forward passes is left out, since
attention costs more on a longer text under any loop. Exits with 1 if the rest grows by over half.
"""

import json
import random
import sys
import time
from statistics import median

import torch

import constrained_gen as cg
from benchmarks.harness.documents import NOUNS, record
from benchmarks.harness.models import load_tokenizer, random_model
from benchmarks.harness.report import environment, table
from benchmarks.harness.steering import steered
from constrained_gen.decoding.passes import EagerPasses

ROUNDS, MOST = 5, 1.5
chance = random.Random(0)


def words(count):
    return " ".join(chance.choices(NOUNS.split(), k=count))


def cases(tokenizer):
    """Pairs of a small case and a large one: a name, a constraint, and a source of texts."""
    items = cg.json_schema({"type": "array", "items": record(id={"type": "integer"})}, tokenizer)

    def array(count):
        return lambda: json.dumps([{"id": chance.randrange(1000)} for _ in range(count // 6)])

    def string(most):
        schema = {"type": "string", "maxLength": most}
        return f"`maxLength` {most:,}", cg.json_schema(schema, tokenizer), lambda: f'"{words(100)}"'

    def choice(count):
        options = [words(8) for _ in range(count)]
        return f"{count:,} options", cg.choice(options, tokenizer), lambda: chance.choice(options)

    yield ("400 tokens", items, array(400)), ("4,000 tokens", items, array(4000))
    yield string(2000), string(100_000)
    yield choice(100), choice(100_000)


def main():
    device, tokenizer = torch.device("cpu"), load_tokenizer()
    model = steered(random_model("tiny", tokenizer, device), 1, 8192)
    in_passes, run = [], EagerPasses.run

    def timed_run(*given):
        start = time.perf_counter()
        found = run(*given)
        in_passes.append(time.perf_counter() - start)
        return found

    def per_token(constraint, text):
        ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        model.aim([tokenizer.encode("Go")], [ids])
        in_passes.clear()
        start = time.perf_counter()
        result = cg.generate(model, tokenizer, "Go", constraint, max_new_tokens=len(ids) + 500)
        seconds = time.perf_counter() - start
        assert result.text == text and result.path == "fast"
        return 1000 * seconds / len(ids), 1000 * (seconds - sum(in_passes)) / len(ids)

    EagerPasses.run = timed_run
    rows, flat = [], True
    for pair in cases(tokenizer):
        own = []
        for name, constraint, text in pair:
            laps = [per_token(constraint, text()) for _ in range(1 + ROUNDS)][1:]
            whole, ours = map(median, zip(*laps, strict=True))
            rows.append(
                {"Case": name, "ms per token": f"{whole:.2f}", "Outside passes": f"{ours:.2f}"}
            )
            own.append(ours)
        flat &= own[1] <= MOST * own[0]
    print(f"{environment(device, ['transformers', 'llguidance'])}\n\n{table(rows)}")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
