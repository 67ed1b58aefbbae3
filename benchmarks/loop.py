"""`cg.generate` beside every way of calling stock `generate`.

    python -m benchmarks.loop --data maskbench.jsonl.xz --sets BFCL Glaive --batch 1 8 64 256

Random weights are steered along documents: invoices, and those of --data. No two rows of a case
share a text, and each call compiles its schemas. On a GPU, stock `generate` uses the static cache
and is compiled. Each case begins with a call that is timed apart. Exits with 1 on a wrong output.
"""

import itertools
import json
import random
import sys
from statistics import median

import torch

from benchmarks.harness import documents as sources
from benchmarks.harness import options, paths
from benchmarks.harness.comparison import time_ratio
from benchmarks.harness.libraries import BASELINE, OURS, PEERS
from benchmarks.harness.report import table


def parse_arguments():
    parser = options.new_parser(__doc__, max_new_tokens=256)
    add = parser.add_argument
    add("--peers", choices=PEERS, nargs="*", default=["xgrammar"])
    add("--rounds", type=options.positive, nargs="+", default=[5], help="one number, or per batch")
    arguments = options.parse(parser)
    if len(arguments.rounds) == 1:
        arguments.rounds *= len(arguments.batch)
    if len(arguments.rounds) != len(arguments.batch):
        parser.error("--rounds takes one number, or one for each of --batch")
    arguments.sizes = list(zip(arguments.batch, arguments.rounds, strict=True))
    return arguments


def compared_paths(peers):
    strongest = {"xgrammar on our runtime": paths.Path("xgrammar", paths.xgrammar_on_our_runtime)}
    # Ours is first, so that its first call finds nothing warmed up by another's.
    return {
        "cg.generate": paths.Path(OURS, paths.with_runtime),
        "cg.generate, no constraint": paths.Path(BASELINE, paths.with_runtime),
        BASELINE: paths.Path(BASELINE, paths.with_processors),
        "generate_kwargs()": paths.Path(OURS, paths.with_generate_kwargs),
        "logits_processor()": paths.Path(OURS, paths.with_processors),
        **{name: paths.Path(name, paths.with_processors) for name in peers},
        **(strongest if "xgrammar" in peers else {}),
    }


def document_sources(arguments, comparison):
    """By kind, a function from a seed to documents."""
    kinds = {"invoices": lambda seed: sources.invoices(seed, 4)}
    if arguments.data:
        found = sources.from_file(arguments.data, arguments.sets, 0)
        supported = comparison.supported(found, arguments.max_new_tokens // 2)
        most = max(batch * (1 + rounds) for batch, rounds in arguments.sizes)
        listed = sources.take(supported, most, set())
        kinds["listed"] = lambda seed: iter(random.Random(seed).sample(listed, len(listed)))
    return kinds


def summary(first, measurements):
    return [
        {
            "Path": name,
            "Tokens/s": f"{median(call.tokens / call.seconds for call in calls):.0f}",
            "Time against none": f"{time_ratio(measurements, name):.2f}×",
            "Compiling, ms per call": f"{1000 * median(c.compile_seconds for c in calls):.1f}",
            "First call, s": f"{first[name].seconds:.2f}",
        }
        for name, calls in measurements.items()
    ]


def main():
    arguments = parse_arguments()
    cuda = arguments.device.type == "cuda"
    settings = {"max_new_tokens": arguments.max_new_tokens}
    settings |= {"cache_implementation": "static"} if cuda else {}
    records, wrong = [], set()
    with options.open_comparison(arguments, compared_paths(arguments.peers)) as comparison:
        kinds = document_sources(arguments, comparison)
        for batch, rounds in arguments.sizes:
            torch.compiler.reset()  # or a second size is compiled for all sizes, and runs slower
            for kind, choice in itertools.product(kinds, arguments.choice):
                case = f"{arguments.shape}, {kind}, batch {batch}, {choice}"
                documents, seen = kinds[kind](case), set()
                batches = [sources.take(documents, batch, seen) for _ in range(1 + rounds)]
                first, measurements = comparison.run(batches, **settings, **options.CHOICES[choice])
                print(f"\n{case}\n\n{table(summary(first, measurements))}", flush=True)
                calls = {name: [first[name], *timed] for name, timed in measurements.items()}
                wrong |= {name for name in calls if not all(c.is_correct for c in calls[name])}
                figures = {name: [call._asdict() for call in calls[name]] for name in calls}
                records.append(
                    {"documents": kind, "batch": batch, "choice": choice, "calls": figures}
                )
                if arguments.json:
                    arguments.json.write_text(json.dumps(records))
    if wrong:
        sys.exit(f"Wrong outputs from: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
