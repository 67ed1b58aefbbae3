"""Does memory stay flat over many different schemas, and over many calls of one processor?

python -m benchmarks.memory
"""

import argparse
import gc
import json
import os
from pathlib import Path

import jsonschema
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import constrained_gen as cg
from benchmarks.harness.report import environment, table

MIB = 2**20
READINGS = 5  # the first comes after the caches have filled, and is the baseline


def schema(number):
    """No two share their keys, bounds, options or pattern."""
    properties = {
        f"id{number}": {"type": "integer", "minimum": number, "maximum": 3 * number + 9},
        "kind": {"enum": [f"a{number}", f"b{number}"]},
        "code": {"type": "string", "pattern": f"^{number}[a-f]{{1,{number % 5 + 1}}}$"},
        "note": {"type": "string", "maxLength": number % 40 + 1},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def tiny_model(tokenizer, device):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config).eval().to(device)


def in_use(device):
    """Resident host memory, and what torch has allocated on the device, in MiB."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return pages * os.sysconf("SC_PAGE_SIZE") / MIB, allocated / MIB


def readings(step, count, device):
    found = []
    for part in range(READINGS):
        for number in range(count * part // READINGS, count * (part + 1) // READINGS):
            step(number)
        found.append(in_use(device))
    return found


def over_schemas(tokenizer, device, count, engine="llguidance"):
    """Each schema is compiled, and masks the first tokens of an output."""
    scores = torch.rand(1, len(tokenizer), device=device)

    def step(number):
        processor = cg.json_schema(schema(number), tokenizer, engine=engine).logits_processor()
        ids = torch.zeros(1, 1, dtype=torch.long, device=device)
        for _ in range(6):
            ids = torch.cat([ids, processor(ids, scores).argmax(dim=1, keepdim=True)], dim=1)

    return readings(step, count, device)


def over_calls(tokenizer, device, count, engine="llguidance"):
    """One processor serves every call, each with a new prompt and a tight budget."""
    model = tiny_model(tokenizer, device)
    constraint = cg.json_schema(schema(7), tokenizer, model=model, engine=engine)
    options = constraint.generate_kwargs(constraint.min_tokens + 4)
    validator = jsonschema.Draft202012Validator(schema(7))

    def step(number):
        prompt = torch.randint(3, len(tokenizer), (1, 4), device=device)
        output = model.generate(prompt, do_sample=True, top_k=0, **options)
        validator.validate(json.loads(tokenizer.decode(output[0, 4:], skip_special_tokens=True)))

    return readings(step, count, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", default="llguidance")
    parser.add_argument("--schemas", type=int, default=5000)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--tolerance", type=float, default=20, help="MiB of growth on the host")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer, device = AutoTokenizer.from_pretrained(args.tokenizer), torch.device(args.device)

    rows, flat = [], True
    for name, run, count in (
        ("schemas", over_schemas, args.schemas),
        ("calls", over_calls, args.calls),
    ):
        host, on_device = zip(*run(tokenizer, device, count, args.engine), strict=True)
        flat &= host[-1] - host[0] <= args.tolerance and on_device[-1] <= on_device[0]
        for where, values in {"host": host, device.type: on_device}.items():
            if where != "cpu":
                shares = {f"{20 * n}%": f"{value:.1f}" for n, value in enumerate(values, 1)}
                rows.append({"MiB after": f"{count:,} {name}, {where}", **shares})
    print(environment(device, ["transformers", "llguidance"]), table(rows), sep="\n\n")
    if not flat:
        raise SystemExit("Memory grew.")


if __name__ == "__main__":
    main()
