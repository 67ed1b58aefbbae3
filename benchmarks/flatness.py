"""Whether `cg.generate`'s time per token grows with the output or with the constraint.

    python -m benchmarks.flatness

The model has Llama-3.2-1B's shape on a GPU, and is tiny on the CPU. Attention costs more on a
longer text under any loop, so this exits with 1 if the time outside passes grows by over half.
"""

import argparse
import json
import random
import sys
from functools import partial
from statistics import median

import torch

import constrained_gen as cg
from benchmarks.harness.clocks import timed
from benchmarks.harness.documents import NOUNS, record
from benchmarks.harness.models import load_tokenizer, random_model
from benchmarks.harness.report import environment, table
from benchmarks.harness.steering import steered, timed_passes

MOST = 1.5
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


def per_token(model, tokenizer, constraint, text):
    """Milliseconds in all, milliseconds outside passes, and passes."""
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    model.set_targets([tokenizer.encode("Go")], [ids])
    call = partial(cg.generate, model, tokenizer, "Go", constraint, max_new_tokens=len(ids) + 500)
    with timed_passes(model.device) as in_passes:
        result, seconds = timed(model.device, call)
    assert result.text == text and result.path == "fast"
    spent = 1000 * seconds, 1000 * (seconds - sum(in_passes)), len(in_passes)
    return [part / len(ids) for part in spent]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokenizer", help="a folder or a Hub name; default: Llama 3's")
    parser.add_argument("--rounds", type=int, default=5, help="timed, after one to warm up")
    arguments, on_gpu = parser.parse_args(), torch.cuda.is_available()
    tokenizer = load_tokenizer(arguments.tokenizer)
    device = torch.device("cuda" if on_gpu else "cpu")
    model = random_model("llama-1b" if on_gpu else "tiny", tokenizer, device)
    rows, flat = [], True
    with steered(model, 1, 8192):
        for pair in cases(tokenizer):
            own = []
            for name, constraint, text in pair:
                texts = [text() for _ in range(1 + arguments.rounds)]
                calls = [per_token(model, tokenizer, constraint, one) for one in texts][1:]
                whole, ours, share = map(median, zip(*calls, strict=True))
                cells = {"ms per token": whole, "Outside passes": ours, "Passes per token": share}
                rows.append({"Case": name, **{key: f"{value:.2f}" for key, value in cells.items()}})
                own.append(ours)
            flat &= own[1] <= MOST * own[0]
    print(f"{environment(device, ['transformers', 'llguidance'])}\n\n{table(rows)}")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
