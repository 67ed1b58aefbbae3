"""How soon is a source ready to be quoted from, and what does a step inside a quote cost?

    python -m benchmarks.quotes

"Ready" is the CPU time from `cg.json_schema(..., source=)` to the first mask inside a quote, for a
source that is new and a schema that is not. A step is one call of the logits processor, while the
output quotes the source in five places. The same schema with plain strings is the baseline. No
model runs, and no peer takes part: xgrammar, outlines and lm-format-enforcer have no such type.
"""

import argparse
import json
import random
import time
from itertools import pairwise
from pydoc_data.topics import topics
from statistics import mean, median

import torch

import constrained_gen as cg
from benchmarks.harness.models import load_tokenizer
from benchmarks.harness.report import environment, table

QUOTE = {"type": "string", "x-quote": True}
OPENING = '{"quotes": ["'


def prose(size, chance):
    """Paragraphs of Python's language reference in random order, with code and quotation marks."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(chance.choices(paragraphs, k=size // 50 + 50))[:size]


def chinese(size, chance):
    characters = [chr(0x4E00 + n) for n in range(3000)]
    return "".join(chance.choices(characters, [1 / (n + 1) for n in range(3000)], k=size))


def repeated(size, chance):
    """The worst case, as no word narrows down where the quote is."""
    return (f"item {chance.randrange(10**4)} ok\n" * size)[:size]


WORKLOADS = {
    "English": (prose, QUOTE),
    "English, 20 to 200 characters": (prose, QUOTE | {"minLength": 20, "maxLength": 200}),
    "English, with a pattern": (prose, QUOTE | {"pattern": "^[^@]+$", "maxLength": 60}),
    "Chinese": (chinese, QUOTE),
    "One line, repeated": (repeated, QUOTE),
    "Baseline: plain strings": (prose, {"type": "string"}),
}


def measure(tokenizer, item, source, chance, budget):
    """The seconds until it is ready, and those of each later step."""
    items = {"type": "array", "items": item}
    schema = {"properties": {"quotes": items}, "required": ["quotes"], "type": "object"}
    text = max(source.split("@"), key=len)
    quotes = [text[at : at + 50] for at in chance.sample(range(len(text) - 50), 5)]
    rest = json.dumps({"quotes": quotes}, ensure_ascii=False).removeprefix(OPENING)
    opening, rest = (tokenizer.encode(one, add_special_tokens=False) for one in (OPENING, rest))
    ids, scores = torch.tensor([[0, *opening, *rest]]), torch.zeros(1, len(tokenizer))
    options = {"source": source} if "x-quote" in item else {}
    times = [time.process_time()]
    processor = cg.json_schema(schema, tokenizer, **options).logits_processor(budget)
    for length in range(1, ids.shape[1]):
        masked = processor(ids[:, :length], scores)
        times.append(time.process_time())
        assert masked[0, ids[0, length]] == 0, "a true quote was refused"
    later = times[len(opening) + 1 :]
    return later[0] - times[0], [b - a for a, b in pairwise(later)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=1024)
    parser.add_argument("--tokenizer", help="a folder or a Hub name; default: Llama 3's")
    args = parser.parse_args()
    tokenizer, chance = load_tokenizer(args.tokenizer), random.Random(0)
    print(environment(torch.device("cpu"), ["numpy", "llguidance"]))

    def run(write, item, size):
        return measure(tokenizer, item, write(size, chance), chance, args.budget)

    run(*WORKLOADS["Baseline: plain strings"], 1000)
    print(f"The tokenizer's first quote is ready in {run(prose, QUOTE, 1000)[0]:.2f} s.\n")
    rows = []
    for name, (write, item) in WORKLOADS.items():
        run(write, item, 1000)
        row = {"Source and quote": name}
        for size in args.sizes:
            ready, steps = zip(*(run(write, item, size) for _ in range(args.rounds)), strict=True)
            step = median(map(mean, steps))
            row[f"{size:,} characters"] = f"{1000 * median(ready):,.0f}; {1000 * step:.1f}"
        rows.append(row)
    print("Milliseconds until ready; milliseconds a step.\n")
    print(table(rows))


if __name__ == "__main__":
    main()
