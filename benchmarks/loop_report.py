"""One table and a plot from the files that `benchmarks.loop --json` wrote.

python -m benchmarks.loop_report loop.json --plot speed.png
"""

import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks.harness.comparison import Measurement, time_ratio
from benchmarks.harness.libraries import BASELINE
from benchmarks.harness.report import table

TITLES = {"listed": "Tool calls", "invoices": "Invoices"}


def measurements(case):
    """By path, without the first call."""
    return {path: [Measurement(**c) for c in calls[1:]] for path, calls in case["calls"].items()}


def ratios(case):
    timed = measurements(case)
    return {path: time_ratio(timed, path) for path in timed if path != BASELINE}


def row(case):
    speed = median(call.tokens / call.seconds for call in measurements(case)[BASELINE])
    return {
        "Documents": f"{TITLES[case['documents']]}, {case['choice']}",
        "Batch": case["batch"],
        "No constraint, tokens/s": f"{speed:,.0f}",
        **{path: f"{ratio:.2f}" for path, ratio in ratios(case).items()},
    }


def plot(groups, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 2.5 * len(groups), 3.8), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, cases in zip(panels, groups, strict=True):
        batches, found = [case["batch"] for case in cases], list(map(ratios, cases))
        for path, marker in zip(found[0], "os^xv+D*", strict=False):
            axes.loglog(batches, [one[path] for one in found], marker=marker, label=path)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=row(cases[0])["Documents"], xlabel="Batch")
        axes.minorticks_off()
        axes.set_xticks(batches, batches)
        axes.set_yticks(ticks := [0.25, 0.5, 1, 2, 4], [f"{tick}×" for tick in ticks])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Time against no constraint")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, help="a file for the plot")
    arguments = parser.parse_args()
    groups = {}
    for file in arguments.files:
        for case in json.loads(file.read_text()):
            groups.setdefault((TITLES[case["documents"]], case["choice"]), []).append(case)
    groups = [sorted(cases, key=lambda case: case["batch"]) for cases in groups.values()]
    print(table([row(case) for cases in groups for case in cases]))
    if arguments.plot:
        plot(groups, arguments.plot)


if __name__ == "__main__":
    main()
