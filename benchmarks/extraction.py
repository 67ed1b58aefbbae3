"""`cg.generate` against `generate`, unconstrained and with xgrammar, on real weights.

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
from benchmarks.harness.libraries import XGrammar
from benchmarks.harness.report import environment, table

TARGET = 1.2
PATHS = [
    "`generate`, no constraint",
    "`generate` with xgrammar",
    "`cg.generate(fast=False)`",
    "`cg.generate`",
]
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

    def stock(prompt, **settings):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        return model.generate(**inputs.to(device), **settings)[0, inputs["input_ids"].shape[1] :]

    def with_xgrammar(prompt):
        processors = peer.processors([peer.compile(json.dumps(SCHEMA))])
        return stock(prompt, logits_processor=processors, max_new_tokens=200)

    peer, calls, same = XGrammar(model, tokenizer), [], 0
    for _, prompt in zip(range(1 + arguments.prompts), orders(0), strict=False):
        result, fast = timed(device, partial(ours, prompt))
        other, slow = timed(device, partial(ours, prompt, fast=False))
        count = len(result.token_ids)
        _, free = timed(device, partial(stock, prompt, min_new_tokens=count, max_new_tokens=count))
        ids, masked = timed(device, partial(with_xgrammar, prompt))
        jsonschema.validate(json.loads(result.text), SCHEMA)
        same += result.token_ids == other.token_ids
        calls.append(
            [(count, free), (len(ids), masked), (len(other.token_ids), slow), (count, fast)]
        )

    rates = [tokens / seconds for tokens, seconds in torch.tensor(calls[1:]).sum(0).tolist()]
    rows = [
        {"Path": name, "Tokens/s": f"{rate:.1f}", "Relative speed": f"{rate / rates[0]:.2f}×"}
        for name, rate in zip(PATHS, rates, strict=True)
    ]
    libraries = environment(device, ["transformers", "xgrammar"])
    print(f"{libraries}; {arguments.dtype}\n\n{table(rows)}")
    print(f"{same} of {len(calls)} outputs are those of stock generate. Path: {result.path}.")
    exact = same == len(calls) or arguments.dtype != "float32"
    sys.exit(not exact or rates[-1] / rates[0] < TARGET)


if __name__ == "__main__":
    main()
