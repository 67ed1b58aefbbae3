"""Does memory stay flat in a long run? Linux only.

python -m benchmarks.memory processor
python -m benchmarks.memory server
python -m benchmarks.memory batch
"""

import csv
import gc
import json
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import jsonschema
import psutil
import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoTokenizer

import constrained_gen as cg
from benchmarks.harness.models import one_layer_model
from benchmarks.harness.options import DEVICE, SMOL_TOKENIZER, Script, count, option
from benchmarks.harness.report import logged, print_environment, print_table
from benchmarks.harness.serving import ask, check, serving

MIB = 2**20
READINGS = 5  # the first comes after the caches have filled, and is the baseline
TOLERANCE = option("--tolerance", "MiB of growth on the host", type=float, default=20)
script = Script(__doc__)


def schema(number):
    """No two share their keys, bounds, options or pattern."""
    properties = {
        f"id{number}": {"type": "integer", "minimum": number, "maximum": 3 * number + 9},
        "kind": {"enum": [f"a{number}", f"b{number}"]},
        "code": {"type": "string", "pattern": f"^{number}[a-f]{{1,{number % 5 + 1}}}$"},
        "note": {"type": "string", "maxLength": number % 40 + 1},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def parts(total):
    """The numbers below `total`, as a range for each reading."""
    ends = [total * part // READINGS for part in range(READINGS + 1)]
    return [range(first, end) for first, end in pairwise(ends)]


def row_of(name, values):
    shares = {f"{n / READINGS:.0%}": f"{value:.1f}" for n, value in enumerate(values, 1)}
    return {"MiB after": name, **shares}


@contextmanager
def saved_model(tokenizer):
    """A temporary folder from which a command can load a model of one layer."""
    with tempfile.TemporaryDirectory() as folder:
        one_layer_model(tokenizer, "cpu").save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield Path(folder)


def in_use(device):
    """Resident host memory, and what torch has allocated on the device, in MiB."""
    gc.collect()
    allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return psutil.Process().memory_info().rss / MIB, allocated / MIB


def readings(step, total, device):
    found = []
    for numbers in parts(total):
        for number in numbers:
            step(number)
        found.append(in_use(device))
    return found


def over_schemas(tokenizer, device, total, engine="llguidance"):
    """Each schema is compiled, and masks the first tokens of an output."""
    scores = torch.rand(1, len(tokenizer), device=device)

    def step(number):
        processor = cg.json_schema(schema(number), tokenizer, engine=engine).logits_processor()
        ids = torch.zeros(1, 1, dtype=torch.long, device=device)
        for _ in range(6):
            ids = torch.cat([ids, processor(ids, scores).argmax(dim=1, keepdim=True)], dim=1)

    return readings(step, total, device)


def over_calls(tokenizer, device, total, engine="llguidance"):
    """One processor serves every call, each with a new prompt and a tight budget."""
    model = one_layer_model(tokenizer, device)
    constraint = cg.json_schema(schema(7), tokenizer, model=model, engine=engine)
    options = constraint.generate_kwargs(constraint.min_tokens + 4)
    validator = jsonschema.Draft202012Validator(schema(7))

    def step(number):
        prompt = torch.randint(3, len(tokenizer), (1, 4), device=device)
        output = model.generate(prompt, do_sample=True, top_k=0, **options)
        validator.validate(json.loads(tokenizer.decode(output[0, 4:], skip_special_tokens=True)))

    return readings(step, total, device)


@script.command(
    SMOL_TOKENIZER,
    DEVICE,
    option("--engine", default="llguidance"),
    count("--schemas", 5000),
    count("--calls", 1000),
    TOLERANCE,
)
def processor(arguments):
    """Many different schemas, and then many calls of one logits processor.

    Exits with 1 if the host's memory grows by more than the tolerance, or the GPU's at all.
    """
    torch.set_num_threads(1)
    tokenizer, device = AutoTokenizer.from_pretrained(arguments.tokenizer), arguments.device
    print_environment(device, "transformers", "llguidance")
    rows, grew = [], False
    for name, run, total in (
        ("schemas", over_schemas, arguments.schemas),
        ("calls", over_calls, arguments.calls),
    ):
        host, on_device = zip(*run(tokenizer, device, total, arguments.engine), strict=True)
        grew |= host[-1] - host[0] > arguments.tolerance or on_device[-1] > on_device[0]
        rows.append(row_of(f"{total:,} {name}, host", host))
        if device.type != "cpu":
            rows.append(row_of(f"{total:,} {name}, {device.type}", on_device))
    print_table(rows)
    return "Memory grew." if grew else None


def resident(process):
    """The MiB of the server and its helper process together."""
    total = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total / MIB


@script.command(
    SMOL_TOKENIZER,
    DEVICE,
    count("--clients", 64),
    count("--schemas", 5000, "requests, each with another schema"),
    TOLERANCE,
)
def server(arguments):
    """`constrained-gen serve`, with another schema in each request.

    Exits with 1 if a reply is not valid, or memory grows by more than the tolerance.
    """
    tokenizer, closed = (
        AutoTokenizer.from_pretrained(arguments.tokenizer),
        {"additionalProperties": False},
    )
    print_environment(arguments.device, "transformers", "fastapi", "uvicorn", "openai")
    # Random weights would fill the budget with blanks.
    brief = dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(list('{}":,'))), 100)
    found = []
    with saved_model(tokenizer) as folder, serving(folder, arguments.device) as (process, url):
        for numbers in parts(arguments.schemas):
            jobs = [(f"Item {n}?", schema(n) | closed) for n in numbers]
            check(jobs, ask(url, arguments.clients, jobs, logit_bias=brief))
            found.append(resident(process))
            logged({"Requests": numbers.stop, "MiB": f"{found[-1]:.1f}"})
    print_table([row_of(f"{arguments.schemas:,} requests, host", found)])
    return "Memory grew." if found[-1] - found[0] > arguments.tolerance else None


YES_OR_NO = {"enum": ["yes", "no"]}

# The command reports its own peak: a child's ru_maxrss starts from its parent's.
MEASURED = """
import re, sys
from constrained_gen.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def write_input(path, total):
    """Each row carries 4 KB that does not compress, so that rows kept in memory would show."""
    rng = random.Random(0)
    rows = [
        {"prompt": f"Is {number} even?", "note": rng.randbytes(2048).hex()}
        for number in range(total)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def peak(folder, suffix, total):
    """Parquet is written as Parquet, which reads the input's columns a second time."""
    source, is_table = folder / f"rows.{suffix}", suffix == "parquet"
    output = folder / f"{suffix}{total}.{'parquet' if is_table else 'jsonl'}"
    write_input(source, total)
    options = ["--schema", folder / "schema.json", "--model", folder, "--device", "cpu"]
    command = [sys.executable, "-c", MEASURED, "batch", source, "--output", output, *options]
    kib = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if is_table:
        values = pyarrow.parquet.read_table(output, columns=["value"])["value"].to_pylist()
    else:
        values = [json.loads(line)["value"] for line in output.read_text().splitlines()]
    jsonschema.validate(values, {"items": YES_OR_NO, "minItems": total, "maxItems": total})
    output.unlink()
    return {"Input, MiB": round(source.stat().st_size / MIB), "Peak, MiB": round(kib / 1024)}


@script.command(SMOL_TOKENIZER, count("--rows", 2000, "of the smaller file"))
def batch(arguments):
    """The peak of `constrained-gen batch` on a file, and on one with ten times the rows."""
    print_environment("cpu", "transformers", "pyarrow")
    with saved_model(AutoTokenizer.from_pretrained(arguments.tokenizer)) as folder:
        (folder / "schema.json").write_text(json.dumps(YES_OR_NO))
        rows = [
            {"Format": suffix, "Rows": total, **peak(folder, suffix, total)}
            for suffix in ("jsonl", "csv", "parquet")
            for total in (arguments.rows, 10 * arguments.rows)
        ]
    print_table(rows)


if __name__ == "__main__":
    script.run()
