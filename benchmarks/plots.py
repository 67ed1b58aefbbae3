"""Draws docs/performance.png from the tables of docs/performance.md, so that the two agree.

python -m benchmarks.plots
"""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.options import Script, option
from benchmarks.harness.report import OTHER_COLOUR, OUR_COLOUR, PEER_COLOUR

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
script = Script(__doc__)


def table_under(heading):
    """The first table after a heading, as a dict for each row."""
    lines = PAGE.read_text(encoding="utf-8").split(f"## {heading}\n")[1].splitlines()
    rows = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *body = ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def column(rows, name):
    """The first number in each cell, or NaN, which is not drawn."""
    return [float(row[name].partition(" ")[0] or "nan") for row in rows]


def race(axes):
    rows = table_under("Beside vLLM")
    positions = range(len(rows))
    engines = {"Ours": OUR_COLOUR, "vLLM, xgrammar": PEER_COLOUR, "vLLM, llguidance": OTHER_COLOUR}
    for index, (name, colour) in enumerate(engines.items()):
        shifted = [at + 0.27 * (index - 1) for at in positions]
        bars = axes.barh(shifted, column(rows, name), 0.27, color=colour, label=name)
        axes.bar_label(bars, padding=3, fontsize=8)
    axes.set_yticks(positions, [row["Job"].replace(", ", ",\n") for row in rows])
    axes.set(title="Whole jobs beside vLLM\nH200, sampling", xlabel="Seconds")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend(loc="upper right")


def processor(axes):
    table = table_under("In compiled `generate` on a GPU")
    for workload, style in (("Invoices", "o-"), ("Tool calls", "s--")):
        rows = [row for row in table if row["Documents"] == workload]
        batches = [row["Batch"] for row in rows]
        for name, colour in (("Ours", OUR_COLOUR), ("xgrammar", PEER_COLOUR)):
            label = f"{name}, {workload.lower()}"
            axes.plot(batches, column(rows, name), style, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="Processors in compiled generate\nH100, 1B shape, steered, with compiling")
    axes.set(xlabel="Batch", ylabel="Time relative to no constraint", ylim=(0.95, 1.75))
    axes.legend(ncols=2, fontsize=8, loc="upper center")


@script.main(option("--plot", "the file", type=Path, default=PAGE.with_suffix(".png")))
def main(arguments):
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for draw, part in zip((race, processor), figure.subfigures(1, 2), strict=True):
        draw(part.subplots())
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    script.run()
