"""`cg.generate` beside every way of calling stock `generate`.

    python -m benchmarks.loop --data maskbench.jsonl.xz --sets BFCL Glaive --batch 1 8 64 256

Random weights are steered along documents from inside the model. Prompts are random words, so
nothing can be drafted from them. No two rows of a case share a text, in one round or across rounds.
On a GPU, stock `generate` uses the static cache and is compiled. Exits with 1 on a wrong output.
Each case begins with a call that is timed apart.
"""

import argparse
import gc
import itertools
import json
import random
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness import documents as sources
from benchmarks.harness.contenders import OURS
from benchmarks.harness.judge import fault
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.race import screened
from benchmarks.harness.report import environment, table
from benchmarks.harness.steering import steered
from benchmarks.harness.track import TOP_K, Track, time_ratio

CHOICES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "top_k": TOP_K}}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, help="default: llama-1b on a GPU, else smol-135m")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    add("--batch", type=int, nargs="+", default=[1, 8])
    add("--choice", choices=CHOICES, nargs="+", default=["greedy"])
    add("--peers", nargs="*", default=["xgrammar"])
    add("--rounds", type=int, nargs="+", default=[5], help="timed calls; one number, or per batch")
    add("--max-new-tokens", type=int, default=256)
    add("--data", type=Path, help="documents in MaskBench's layout, to run beside the invoices")
    add("--sets", nargs="+", help="only the entries of --data whose names start like this")
    add("--json", type=Path, help="a file for every call's figures, for benchmarks.loop_report")
    arguments = parser.parse_args()
    if arguments.sets and not arguments.data:
        parser.error("--sets needs --data")
    if len(arguments.rounds) == 1:
        arguments.rounds *= len(arguments.batch)
    if len(arguments.rounds) != len(arguments.batch):
        parser.error("--rounds takes one number, or one for each of --batch")
    if min(*arguments.rounds, *arguments.batch) < 1:
        parser.error("--rounds and --batch must be at least 1")
    arguments.sizes = list(zip(arguments.batch, arguments.rounds, strict=True))
    return arguments


def listed_documents(arguments, track):
    """As many as the largest case needs, of those that every path can write."""
    listed, ours = sources.from_file(arguments.data, arguments.sets, 0), track.entrants[OURS]
    entrants, longest = list(track.entrants.values()), arguments.max_new_tokens // 2
    # Not on the GPU, where a peer's kernel would set Triton up for our first call.
    listed = screened(listed, entrants, track.tokenizer, torch.device("cpu"), longest)
    listed = (one for one in listed if ours.compile(one.schema).accepts(one.text))
    valid = (one for one in listed if not fault(json.loads(one.schema), one.text))
    return sources.take(valid, max(batch * (1 + n) for batch, n in arguments.sizes), set())


def summary(laps):
    first, *timed = laps
    return [
        {
            "Path": name,
            "Tokens/s": f"{median(lap['tokens'] / lap['seconds'][name] for lap in timed):.0f}",
            "Time against none": f"{time_ratio(timed, name):.2f}×",
            "First call, s": f"{seconds:.2f}",
        }
        for name, seconds in first["seconds"].items()
    ]


def main():
    arguments = parse_arguments()
    device, budget = arguments.device, arguments.max_new_tokens
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each unseen length
    shape = arguments.shape or ("llama-1b" if device.type == "cuda" else "smol-135m")
    tokenizer = load_tokenizer(arguments.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    model = steered(random_model(shape, tokenizer, device), max(arguments.batch), 2 * budget + 64)
    track = Track(model, tokenizer, arguments.peers, budget)
    kinds = {"invoices": lambda seed: sources.invoices(seed, 4)}
    if arguments.data:
        listed = listed_documents(arguments, track)
        kinds["listed"] = lambda seed: iter(random.Random(seed).sample(listed, len(listed)))
    print(environment(device, ["transformers", "llguidance", *arguments.peers]))

    records, wrong = [], set()
    for batch, rounds in arguments.sizes:
        torch.compiler.reset()  # or a second size would be compiled for all sizes, and run slower
        for kind, choice in itertools.product(kinds, arguments.choice):
            case, laps = f"{shape}, {kind}, batch {batch}, {choice}", []
            documents, seen = kinds[kind](case), set()
            for turn in range(1 + rounds):
                taken = sources.take(documents, batch, seen)
                seconds, rows, failed = track.round(taken, turn, case, **CHOICES[choice])
                laps.append({"tokens": sum(map(len, rows)), "seconds": seconds})
                wrong |= failed
                gc.freeze()  # a compiled model makes each collection take most of a second
            print(f"\n{case}\n\n{table(summary(laps))}", flush=True)
            records.append({"documents": kind, "batch": batch, "choice": choice, "laps": laps})
            if arguments.json:
                arguments.json.write_text(json.dumps(records))
    gc.unfreeze()
    for name, entrant in track.entrants.items():
        schema = 1000 * median(entrant.compile_seconds)
        print(f"{name}: {entrant.setup_seconds:.2f} s per tokenizer, {schema:.1f} ms per schema")
    if wrong:
        sys.exit(f"Wrong outputs from: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
