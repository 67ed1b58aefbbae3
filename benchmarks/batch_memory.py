"""Does `constrained-gen batch` need more memory for ten times the rows? Linux only.

python -m benchmarks.batch_memory
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import jsonschema
import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoTokenizer

from benchmarks.harness.report import environment, table
from benchmarks.memory import MIB, tiny_model

SCHEMA = {"enum": ["yes", "no"]}

# The command reports its own peak: a child's ru_maxrss starts from its parent's.
MEASURED = """
import re, sys
from constrained_gen.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def write_input(path, count):
    """Each row carries 4 KB that does not compress, so that rows kept in memory would show."""
    rng = random.Random(0)
    rows = [
        {"prompt": f"Is {number} even?", "note": rng.randbytes(2048).hex()}
        for number in range(count)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def peak(folder, suffix, count):
    """Parquet is written as Parquet, which reads the input's columns a second time."""
    source, is_table = folder / f"rows.{suffix}", suffix == "parquet"
    output = folder / f"{suffix}{count}.{'parquet' if is_table else 'jsonl'}"
    write_input(source, count)
    options = ["--schema", folder / "schema.json", "--model", folder, "--device", "cpu"]
    command = [sys.executable, "-c", MEASURED, "batch", source, "--output", output, *options]
    kib = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if is_table:
        values = pyarrow.parquet.read_table(output, columns=["value"])["value"].to_pylist()
    else:
        values = [json.loads(line)["value"] for line in output.read_text().splitlines()]
    jsonschema.validate(values, {"items": SCHEMA, "minItems": count, "maxItems": count})
    output.unlink()
    return {"Input, MiB": round(source.stat().st_size / MIB), "Peak, MiB": round(kib / 1024)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    cpu = torch.device("cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
        tokenizer.save_pretrained(folder)
        tiny_model(tokenizer, cpu).save_pretrained(folder)
        (folder / "schema.json").write_text(json.dumps(SCHEMA))
        results = [
            {"Format": suffix, "Rows": count, **peak(folder, suffix, count)}
            for suffix in ("jsonl", "csv", "parquet")
            for count in (args.rows, 10 * args.rows)
        ]
    print(environment(cpu, ["transformers", "pyarrow"]), table(results), sep="\n\n")


if __name__ == "__main__":
    main()
