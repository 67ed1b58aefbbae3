"""What do 150 labels gain, and does the promised error rate hold?

    python -m benchmarks.fitting run results.jsonl extraction.jsonl.xz
    python -m benchmarks.fitting report results.jsonl

Labels come from the half of a task that settings were chosen on, and figures from the other half.
"""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.extraction import DATA, MODEL, SIX, load, restored, scored, stored
from benchmarks.harness import tasks
from benchmarks.harness.clocks import cpu_timed
from benchmarks.harness.judge import read_cases
from benchmarks.harness.options import Script, count, option, some_of
from benchmarks.harness.report import print_environment, print_table
from constrained_gen.tasks.learning import fit, risk
from constrained_gen.tasks.learning.comparison import Comparer
from constrained_gen.tasks.learning.labels import read_labels

script = Script(__doc__)


@script.command(
    option("results", "a file to add to", type=Path),
    DATA,
    *MODEL,
    some_of("--tasks", SIX),
    count("--labels", 150),
    count("--items", 150, "to report on"),
    option("--max-error", type=float, default=0.05),
)
def run(arguments):
    """Fits a profile for each task's commonest schema, and stores answers without and with it."""
    llm, timed = load(arguments, max_memory="4GB"), partial(cpu_timed, arguments.device)
    print_environment(arguments.device, "transformers", "scikit-learn")
    for task in arguments.tasks:
        halves = tasks.halves(arguments.data, task)
        ((written, _),) = Counter(json.dumps(one["schema"]) for one in halves[0]).most_common(1)
        schema = json.loads(written)
        labels, items = ([one for one in half if one["schema"] == schema] for half in halves)
        labelled = [(one["text"], one["answer"]) for one in labels[: arguments.labels]]
        items = [one for one in items if one["text"] not in dict(labelled)][: arguments.items]
        profile, seconds = timed(partial(llm.fit, labelled, schema, max_error=arguments.max_error))
        record = {"task": task, "schema": schema, "seconds": seconds}
        record["profile"] = profile.model_dump(exclude={"examples"})
        for name, used in (("before", None), ("after", profile)):
            llm.reset_cache()
            texts = [one["text"] for one in items]
            results, seconds = timed(partial(llm.extract, texts, schema, profile=used))
            record[name] = {"items": list(map(stored, items, results)), "seconds": seconds}
        with arguments.results.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)


@script.command(
    option("results", "the file that `run` wrote", type=Path),
    option("--rates", type=float, nargs="+", default=[0.05, 0.1, 0.2, 0.3]),
    count("--splits", 200),
)
def report(arguments):
    """F1 without and with the profile, and the error rate over repeated splits."""
    records = {one["task"]: one for one in read_cases(arguments.results)}
    lines, splits, figures = [], [], []
    for task, record in ((one, records[one]) for one in SIX if one in records):
        profile, schema = record["profile"], record["schema"]
        before, after = (scored(schema, record[one]["items"]) for one in ("before", "after"))
        figures.append((before.f1, after.f1))
        line = {"Task": task, "Labels": profile["labels"], "Items": len(after.results)}
        line |= {"Examples": profile["strategy"], "F1 before": f"{before.f1:.2f}"}
        line["F1 after"] = "{:.2f} ({:.2f}–{:.2f})".format(after.f1, *after.f1_interval)
        line["Accepted"] = f"{after.accepted:.0%}"
        line["Wrong"] = f"{after.error_rate:.1%}" if after.accepted else ""
        line["Minutes to fit"] = f"{record['seconds'] / 60:.0f}"
        cost = record["after"]["seconds"] / record["before"]["seconds"]
        lines.append(line | {"Cost": f"{cost:.1f}"})
        splits.append({"Task": task} | _repeated(record, arguments.rates, arguments.splits))
    means = np.mean(figures, axis=0)
    mean = {"Task": "Mean", "F1 before": f"{means[0]:.2f}", "F1 after": f"{means[1]:.2f}"}
    print_table([*lines, dict.fromkeys(lines[0], "") | mean], "Gain")
    print_table(splits, "Share of fields accepted; share of splits over the rate")


def _repeated(record, rates, splits):
    """The stored answers stand for all texts, so each rule's true error rate is known. Each split
    draws 150 labels from them, and calibrates and tests as `fit` does."""
    comparer, rng = Comparer(record["schema"], None, None), np.random.default_rng(0)
    fields, found = comparer.fields, {rate: [] for rate in rates}
    items = record["after"]["items"]
    labels = read_labels([(one["text"], one["label"]) for one in items], fields)
    compared = list(map(comparer.compared, labels, map(restored, items)))
    for _ in range(splits):
        drawn = rng.integers(len(compared), size=150)
        weights = fit.calibration_of([compared[at] for at in drawn[:50]], fields)
        whole = fit.sample_of(compared, fields, weights)
        learning, held_out = (
            risk.Sample(*(one[some] for one in whole)) for some in np.split(drawn, [50])
        )
        for rate, outcomes in found.items():
            if rule := risk.certified(learning, [held_out], rate):
                wrong, counted = map(np.sum, whole.counts(rule))
                outcomes.append((whole.share(rule), wrong > rate * counted))
            else:
                outcomes.append((0, False))
    return {f"{rate:.0%}": "{:.0%}; {:.1%}".format(*np.mean(one, 0)) for rate, one in found.items()}


if __name__ == "__main__":
    script.run()
