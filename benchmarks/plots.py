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
    lines = PAGE.read_text(encoding="utf-8").split(f"### {heading}\n")[1].splitlines()
    rows = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *body = ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def column(rows, name):
    return [float(row[name].replace(",", "")) for row in rows]


def document_job(axes):
    rows = [row for row in table_under("The document job") if "Ten times" not in row["Case"]]
    cases = [row["Case"].replace("`", "") for row in rows]
    colours = [
        PEER_COLOUR if "xgrammar" in c else OTHER_COLOUR if "no constraint" in c else OUR_COLOUR
        for c in cases
    ]
    axes.bar_label(axes.barh(cases, column(rows, "Seconds"), color=colours), padding=3)
    axes.set(
        title="512 steered documents to invoices\nH100, 1B shape, random weights", xlabel="Seconds"
    )
    axes.margins(x=0.18)
    axes.invert_yaxis()


def architectures(axes):
    rows = table_under("By architecture")
    positions = range(len(rows))
    for shift, name, colour in ((-0.2, "Ours", OUR_COLOUR), (0.2, "Stock", OTHER_COLOUR)):
        times = column(rows, f"{name}, batch 1")
        bars = axes.barh([at + shift for at in positions], times, 0.4, color=colour, label=name)
        axes.bar_label(bars, padding=3, fontsize=8)
    axes.set_yticks(positions, [row["Shape"] for row in rows])
    axes.set(title="Our runtime and uncompiled generate\nH100, batch 1", xlabel="ms per token")
    axes.margins(x=0.18)
    axes.invert_yaxis()
    axes.legend(loc="lower right")


def processor_on_gpu(axes):
    table = table_under("In compiled `generate` on a GPU")
    for workload, style in (("Invoices", "o-"), ("Tool calls", "s--")):
        rows = [row for row in table if row["Documents"] == f"{workload}, sampling"]
        batches = [row["Batch"] for row in rows]
        for name, key, colour in (
            ("Ours", "`generate_kwargs`", OUR_COLOUR),
            ("xgrammar", "xgrammar", PEER_COLOUR),
        ):
            label = f"{name}, {workload.lower()}"
            axes.plot(batches, column(rows, key), style, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="Processors in compiled generate\nH100, 1B shape, steered, sampling, 0.2.0")
    axes.set(xlabel="Batch", ylabel="Time relative to no constraint", ylim=(0.9, 2.8))
    axes.legend(ncols=2, fontsize=8, loc="upper center")


def processor_on_cpu(axes):
    rows = table_under("Per step on a CPU")
    batches = [row["Batch"] for row in rows]
    for name, style, colour in (
        ("Ours", "o-", OUR_COLOUR),
        ("xgrammar", "s-", PEER_COLOUR),
        ("outlines", "^-", OTHER_COLOUR),
    ):
        axes.semilogy(batches, column(rows, name), style, color=colour, label=name)
    axes.set(title="Processors on one CPU core\nLlama 3 vocabulary, invoices, 0.2.0")
    axes.set(xlabel="Batch", ylabel="ms per step")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()


@script.main(option("--plot", "the file", type=Path, default=PAGE.with_suffix(".png")))
def main(arguments):
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    panels = (document_job, architectures, processor_on_gpu, processor_on_cpu)
    for draw, part in zip(panels, figure.subfigures(2, 2).flat, strict=True):
        draw(part.subplots())
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    script.run()
