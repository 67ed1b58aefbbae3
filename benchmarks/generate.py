"""Time per token of `model.generate`: unconstrained, with our processor, and with the peers'.

    python -m benchmarks.generate --batch 1 64 --decoding eager compiled

Random weights are steered along documents. No two rows share a text, in one round or across rounds,
and each call compiles its schemas. Exits with 1 if an output is not its document or not valid.
"""

import itertools
import json
import sys
from statistics import median

from benchmarks.harness import documents as sources
from benchmarks.harness import options
from benchmarks.harness.libraries import BASELINE, LIBRARIES, OURS, PEERS
from benchmarks.harness.paths import Path, with_processors
from benchmarks.harness.report import table

DECODINGS = {"eager": {}, "compiled": {"cache_implementation": "static"}}


def parse_arguments():
    parser = options.new_parser(__doc__, max_new_tokens=192)
    add = parser.add_argument
    add("--decoding", choices=DECODINGS, nargs="+", default=["eager"])
    add("--libraries", "--contenders", choices=LIBRARIES, nargs="+", default=list(LIBRARIES))
    add("--rounds", type=options.positive, default=5, help="timed calls, after one to warm up")
    add("--time-limit", type=float, help="seconds after which a call is cut short")
    add("--sentences", type=int, help="the free text in an invoice; default: 4")
    add("--seed", type=int, default=0)
    arguments = options.parse(parser)
    if arguments.data and arguments.sentences is not None:
        parser.error("--sentences is for invoices, not for --data")
    if "compiled" in arguments.decoding and arguments.device.type != "cuda":
        parser.error("transformers compiles decoding only on a GPU")
    return arguments


def open_documents(arguments, comparison):
    if arguments.data is None:
        sentences = 4 if arguments.sentences is None else arguments.sentences
        return sources.invoices(arguments.seed, sentences)
    documents = sources.from_file(arguments.data, arguments.sets, arguments.seed)
    return comparison.supported(documents, arguments.max_new_tokens)


def per_token(calls):
    return [1000 * call.seconds / call.steps for call in calls]


def summary(name, first, measurements):
    calls = measurements[name]
    times, rows = per_token(calls), sum(call.rows for call in calls)
    checked = f"{sum(call.valid_rows for call in calls)} of {rows} valid"
    if any(call.timed_out for call in calls):
        steps, matching = min(c.steps for c in calls), sum(c.matching_rows for c in calls)
        checked = f"cut at step {steps}; {matching} of {rows} right so far"
    masking = median(1000 * call.processor_seconds / call.steps for call in calls)
    return {
        "Library": name,
        "ms per token": f"{median(times):.2f}",
        "Range": f"{min(times):.2f}–{max(times):.2f}",
        "Against none": f"{median(times) / median(per_token(measurements[BASELINE])):.2f}×",
        "In the processor, ms": f"{masking:.2f}",
        "Compiling, ms per call": f"{1000 * median(call.compile_seconds for call in calls):.1f}",
        "First call, ms per token": f"{per_token([first[name]])[0]:.2f}",
        "Outputs": checked,
    }


def verdicts(measurements):
    """How ours stands against each peer, on the same documents round by round."""
    ours = per_token(measurements[OURS])
    for peer in filter(measurements.__contains__, PEERS):
        theirs = per_token(measurements[peer])
        wins = [a < b for a, b in zip(ours, theirs, strict=False)]
        place = "ahead of" if median(ours) < median(theirs) else "BEHIND"
        yield f"{place} {peer} (won {sum(wins)} of {len(wins)} rounds)"


def main():
    arguments = parse_arguments()
    paths = {name: Path(name, with_processors) for name in (BASELINE, *arguments.libraries)}
    limits = {"max_new_tokens": arguments.max_new_tokens, "max_time": arguments.time_limit}
    records, wrong = [], set()
    with options.open_comparison(arguments, paths) as comparison:
        documents, seen = open_documents(arguments, comparison), set()
        for batch, decoding, choice in itertools.product(
            arguments.batch, arguments.decoding, arguments.choice
        ):
            batches = [sources.take(documents, batch, seen) for _ in range(1 + arguments.rounds)]
            settings = limits | DECODINGS[decoding] | options.CHOICES[choice]
            first, measurements = comparison.run(batches, **settings)
            case = f"{arguments.shape}, batch {batch}, {decoding}, {choice}"
            print(f"\n{case}\n\n{table([summary(name, first, measurements) for name in paths])}")
            if OURS in paths and PEERS.keys() & paths:
                print(f"{OURS} is {', '.join(verdicts(measurements))}", flush=True)
            for name in paths:
                for turn, call in enumerate([first[name], *measurements[name]]):
                    records.append({"case": case, "library": name, "round": turn, **call._asdict()})
                    if not call.is_correct:
                        wrong.add(name)
            if arguments.json:
                arguments.json.write_text(json.dumps(records, indent=1))
    if wrong:
        sys.exit(f"Wrong outputs from: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
