"""Time per token of `model.generate`: unconstrained, with our processor, and with the peers'.

    python -m benchmarks.generate --batch 1 64 --decoding eager compiled

Random weights are steered along documents by the same bias for every contender. No two rows share
a text, in one round or across rounds. Exits with 1 if an output is not its document or not valid.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness import documents as sources
from benchmarks.harness.contenders import BASELINE, CONTENDERS, OURS, PEERS
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.race import Entrant, race, screened
from benchmarks.harness.report import environment, table
from benchmarks.harness.script import Script

DECODINGS = {"eager": {}, "compiled": {"cache_implementation": "static"}}
CHOICES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True}}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, help="default: llama-1b on a GPU, else smol-135m")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    add("--batch", type=int, nargs="+", help="default: 64 on a GPU, else 32")
    add("--decoding", choices=DECODINGS, nargs="+", default=["eager"])
    add("--choice", choices=CHOICES, nargs="+", default=["greedy"])
    add("--contenders", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    add("--rounds", type=int, default=5, help="timed calls per contender, after one to warm up")
    add("--time-limit", type=float, help="seconds after which a call is cut short")
    add("--max-new-tokens", type=int, default=192, help="also sizes the static cache")
    add("--sentences", type=int, help="the free text in an invoice; default: 4")
    add("--data", type=Path, help="documents in MaskBench's layout, instead of invoices")
    add("--sets", nargs="+", help="only the entries of --data whose names start like this")
    add("--seed", type=int, default=0)
    add("--json", type=Path, help="a file for every call's figures")
    arguments = parser.parse_args()
    cuda = arguments.device.type == "cuda"
    arguments.shape = arguments.shape or ("llama-1b" if cuda else "smol-135m")
    arguments.batch = arguments.batch or [64 if cuda else 32]
    if min(arguments.rounds, *arguments.batch) < 1:
        parser.error("--rounds and --batch must be at least 1")
    if arguments.sets and not arguments.data:
        parser.error("--sets needs --data")
    if arguments.data and arguments.sentences is not None:
        parser.error("--sentences is for invoices, not for --data")
    if "compiled" in arguments.decoding and not cuda:
        parser.error("transformers compiles decoding only on a GPU")
    return arguments


def open_documents(arguments, entrants, tokenizer):
    if arguments.data is None:
        sentences = 4 if arguments.sentences is None else arguments.sentences
        return sources.invoices(arguments.seed, sentences)
    documents = sources.from_file(arguments.data, arguments.sets, arguments.seed)
    return screened(documents, entrants, tokenizer, arguments.device, arguments.max_new_tokens)


def per_token(laps):
    return [1000 * lap.seconds / lap.steps for lap in laps]


def summary(name, first, laps):
    times, own = per_token(laps[name]), laps[name]
    rows = sum(lap.rows for lap in own)
    checked = f"{sum(lap.valid for lap in own)} of {rows} valid"
    if any(lap.cut for lap in own):
        steps = min(lap.steps for lap in own)
        checked = f"cut at step {steps}; {sum(lap.followed for lap in own)} of {rows} right so far"
    return {
        "Contender": name,
        "ms per token": f"{median(times):.2f}",
        "Range": f"{min(times):.2f}–{max(times):.2f}",
        "Against none": f"{median(times) / median(per_token(laps[BASELINE])):.2f}×",
        "In the processor, ms": f"{median(1000 * lap.own_seconds / lap.steps for lap in own):.2f}",
        "First call, ms per token": f"{per_token([first[name]])[0]:.2f}",
        "Outputs": checked,
    }


def verdict(laps):
    """How ours stands against each peer, on the same documents round by round."""
    for peer in filter(laps.__contains__, PEERS):
        pairs = list(zip(per_token(laps[OURS]), per_token(laps[peer]), strict=False))
        ahead = median(per_token(laps[OURS])) < median(per_token(laps[peer]))
        wins = sum(ours < theirs for ours, theirs in pairs)
        yield f"{'ahead of' if ahead else 'BEHIND'} {peer} (won {wins} of {len(pairs)} rounds)"


def is_right(lap):
    return lap.followed == lap.rows and (lap.cut or lap.valid == lap.rows)


def main():
    arguments = parse_arguments()
    device = arguments.device
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        # cuDNN attention plans anew for each unseen length, which drowns what is measured.
        torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = load_tokenizer(arguments.tokenizer)
    model = random_model(arguments.shape, tokenizer, device)
    names = dict.fromkeys([BASELINE, *arguments.contenders])
    entrants = [Entrant(name, model, tokenizer) for name in names]
    documents, seen = open_documents(arguments, entrants, tokenizer), set()
    print(environment(device, ["transformers", "llguidance", *filter(names.__contains__, PEERS)]))

    records, wrong = [], set()
    for batch, decoding, choice in itertools.product(
        arguments.batch, arguments.decoding, arguments.choice
    ):
        warm_up, *scripts = (
            Script(sources.take(documents, batch, seen), tokenizer, device)
            for _ in range(1 + arguments.rounds)
        )
        longest = max(script.steps for script in (warm_up, *scripts))
        if longest > arguments.max_new_tokens:
            raise SystemExit(f"The documents need --max-new-tokens {longest} or more.")
        options = {"max_new_tokens": arguments.max_new_tokens, "max_time": arguments.time_limit}
        options |= DECODINGS[decoding] | CHOICES[choice]
        first, laps = race(entrants, warm_up, scripts, **options)

        case = f"{arguments.shape}, batch {batch}, {decoding}, {choice}"
        print(f"\n{case}; up to {longest} steps\n")
        print(table([summary(name, first, laps) for name in names]), flush=True)
        if OURS in names and PEERS.keys() & names:
            print(f"{OURS} is {', '.join(verdict(laps))}", flush=True)
        for name in names:
            for turn, lap in enumerate([first[name], *laps[name]]):
                records.append({"case": case, "contender": name, "round": turn, **lap._asdict()})
                if not is_right(lap):
                    wrong.add(name)
        if arguments.json:
            arguments.json.write_text(json.dumps(records, indent=1))

    set_up = [
        {
            "Contender": entrant.name,
            "Per tokenizer, s": f"{entrant.setup_seconds:.2f}",
            "Per schema, ms": f"{1000 * median(entrant.compile_seconds):.1f}",
        }
        for entrant in entrants
    ]
    print(f"\nSet-up, imports included; not counted above\n\n{table(set_up)}")
    if wrong:
        sys.exit(f"Wrong outputs from: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
