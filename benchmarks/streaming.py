"""Does the work of parsing a stream grow faster than the output?

    python -m benchmarks.streaming

One row is shown to the parser a token at a time, as `cg.stream` does, and each partial value is
taken. No model runs. The peer parses the whole text at each step with pydantic's partial parser.
"""

import argparse
import json
import time

from pydantic_core import from_json

import constrained_gen as cg
from benchmarks.harness.models import load_tokenizer
from benchmarks.harness.report import table
from constrained_gen.api.constraint import compiled_of


def ours(constraint, ids):
    parse, row = compiled_of(constraint).outputs.incremental_parser((), matched=True), []
    start = time.process_time()
    for token in ids:
        row.append(token)
        parse(row).partial_value()
    return time.process_time() - start


def from_the_start(tokenizer, ids):
    pieces, text = tokenizer.batch_decode([[token] for token in ids]), ""
    start = time.process_time()
    for piece in pieces:
        text += piece
        from_json(text, allow_partial="trailing-strings")
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[2000, 4000, 40000])
    parser.add_argument("--tokenizer", help="a folder or a Hub name; default: Llama 3's")
    args = parser.parse_args()
    tokenizer = load_tokenizer(args.tokenizer)
    items = [{"name": f"item {n}", "price": n / 4, "sold": n % 2 == 0} for n in range(9999)]
    ids = tokenizer.encode(json.dumps({"items": items}), add_special_tokens=False)
    constraint = cg.json_schema({"type": "object"}, tokenizer)
    rows = [
        {
            "Tokens": f"{count:,}",
            "Ours, ms": f"{1000 * ours(constraint, ids[:count]):,.0f}",
            "Parsing from the start, ms": f"{1000 * from_the_start(tokenizer, ids[:count]):,.0f}",
        }
        for count in args.tokens
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
