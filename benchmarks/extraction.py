"""`cg.generate` against unconstrained `generate` of the same length, on real weights.

    python -m benchmarks.extraction

Each prompt holds another order. Exits with 1 if an output is not valid, differs in float32 from
that of stock `generate` with our processor, or the speed-up is under the target.
"""

import argparse
import json
import random
import sys
from functools import partial

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import constrained_gen as cg
from benchmarks.harness.clocks import timed
from benchmarks.harness.documents import CITIES, NAMES, NOUNS, TEXT, record
from benchmarks.harness.report import environment, table

TARGET = 1.2
SCHEMA = record(
    customer_name=TEXT,
    city=TEXT,
    product=TEXT,
    quantity={"type": "integer"},
    unit_price={"type": "number"},
    is_paid={"type": "boolean"},
)


def orders(seed):
    chance = random.Random(seed)
    while True:
        first, last, city, noun = (
            chance.choice(pool.split()) for pool in (NAMES, NAMES, CITIES, NOUNS)
        )
        yield (
            f"Extract the order as JSON.\n\n{first} {last} from {city} ordered "
            f"{chance.randint(2, 90)} units of our {noun} at {chance.randint(100, 9999) / 100} "
            f"each, and {chance.choice(['has paid', 'has not paid yet'])}."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", type=int, default=12, help="timed, after one to warm up")
    arguments = parser.parse_args()
    device, tokenizer = arguments.device, AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device)
    ours = partial(cg.generate, model, tokenizer, constraint=SCHEMA, max_new_tokens=200)

    def unconstrained(prompt, count):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        return model.generate(**inputs.to(device), min_new_tokens=count, max_new_tokens=count)

    calls, same = [], 0
    for _, prompt in zip(range(1 + arguments.prompts), orders(0), strict=False):
        result, fast = timed(device, partial(ours, prompt))
        other, stock = timed(device, partial(ours, prompt, fast=False))
        _, free = timed(device, partial(unconstrained, prompt, len(result.token_ids)))
        jsonschema.validate(json.loads(result.text), SCHEMA)
        same += result.token_ids == other.token_ids
        calls.append((len(result.token_ids), free, stock, fast))

    tokens, *seconds = map(sum, zip(*calls[1:], strict=True))
    names = ["`generate`, no constraint", "`cg.generate(fast=False)`", "`cg.generate`"]
    rows = [
        {
            "Path": name,
            "Tokens/s": f"{tokens / own:.1f}",
            "Against none": f"{seconds[0] / own:.2f}×",
        }
        for name, own in zip(names, seconds, strict=True)
    ]
    print(f"{environment(device, ['transformers'])}; {arguments.dtype}\n\n{table(rows)}")
    print(f"{same} of {len(calls)} outputs are those of stock generate. Path: {result.path}.")
    exact = same == len(calls) or arguments.dtype != "float32"
    sys.exit(not exact or seconds[0] / seconds[2] < TARGET)


if __name__ == "__main__":
    main()
