"""What does finishing within the token budget gain, and what does it cost?

    python -m benchmarks.budget quality --plot docs/budget.png
    python -m benchmarks.budget spare maskbench.jsonl.xz
    python -m benchmarks.budget overhead

`benchmarks.slow_cases inputs --only budget` has the time of steps near the end of the budget.
"""

import collections
import itertools
import json
import time
import warnings
from statistics import median

import torch

import constrained_gen as cg
from benchmarks.harness import documents, orders
from benchmarks.harness.judge import fault, read_cases
from benchmarks.harness.libraries import OURS, PEERS
from benchmarks.harness.models import SMOL, encode, load_model, load_tokenizer, output_ids
from benchmarks.harness.options import CASES, PLOT, Script, count
from benchmarks.harness.report import print_table

BUDGETS = (40, 48, 64, 80, 96, 128)
script = Script(__doc__)


@script.command(count("--prompts", 16), PLOT)
def quality(arguments):
    """Valid outputs and right fields of a real model under tight budgets, beside the peers."""
    model, tokenizer = load_model(SMOL, torch.float32, "cpu")
    tokenizer.padding_side = "left"
    prompts, truths = zip(*orders.with_answers(arguments.prompts), strict=True)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )

    def generate(**options):
        return model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]

    def score(rows):
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        pairs = zip(texts, truths, strict=True)
        valid = [
            (json.loads(text), truth)
            for text, truth in pairs
            if not fault(orders.WITH_SUMMARY, text)
        ]
        right = sum(value[a][b] == want for value, truth in valid for (a, b), want in truth.items())
        return len(valid) / len(texts), right / sum(map(len, truths))

    constraint = cg.json_schema(orders.WITH_SUMMARY, tokenizer, model=model)
    scores = {OURS: [score(generate(**constraint.generate_kwargs(n))) for n in BUDGETS]}
    for name, kind in PEERS.items():
        peer = kind(model, tokenizer)
        processors = peer.processors([peer.compile(json.dumps(orders.WITH_SUMMARY))] * len(prompts))
        # Greedy decoding that knows no budget gives the same start under every budget.
        rows = generate(logits_processor=processors, max_new_tokens=max(BUDGETS))
        scores[name] = [score(rows[:, :budget]) for budget in BUDGETS]
    cells = {name: [f"{a:.0%} / {b:.0%}" for a, b in line] for name, line in scores.items()}
    rows = [{"Budget": n, **{k: v[i] for k, v in cells.items()}} for i, n in enumerate(BUDGETS)]
    print_table(rows, "Valid outputs / fields right")
    if arguments.plot:
        plot(scores, arguments.plot)


def plot(scores, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = ("Valid outputs, %", "Fields right, %")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        for (name, line), marker in zip(scores.items(), "os^x", strict=True):
            axes.plot(BUDGETS, [100 * pair[column] for pair in line], marker=marker, label=name)
        axes.set(title=title, xlabel="max_new_tokens", xticks=BUDGETS, ylim=(-4, 104))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


@script.command(CASES, count("--stride", 20, "take every nth schema"))
def spare(arguments):
    """The fewest spare tokens with which no token of a real document is banned."""
    tokenizer, counts = load_tokenizer(), collections.Counter()
    scores = torch.zeros(1, len(tokenizer))

    def untouched(constraint, ids, budget):
        processor = constraint.logits_processor(max_new_tokens=budget)
        steps = (processor(torch.tensor([[0, *ids[:n]]]), scores)[0, t] for n, t in enumerate(ids))
        return all(score.isfinite() for score in steps)

    for case in read_cases(arguments.cases)[:: arguments.stride]:
        valid = [test["data"] for test in case["tests"] if test["valid"]]
        text = json.dumps(valid[0], ensure_ascii=False) if valid else ""
        ids = output_ids(tokenizer, text)
        try:
            constraint = cg.json_schema(case["schema"], tokenizer)
        except cg.ConstraintError:
            continue
        if len(ids) <= 400 and constraint.accepts(text):
            extras = itertools.count(max(0, constraint.min_tokens - len(ids)))
            counts[next(n for n in extras if untouched(constraint, ids, len(ids) + n))] += 1
    print_table([{"Spare tokens": n, "Documents": counts[n]} for n in sorted(counts)])


@script.command(count("--rounds", 20))
def overhead(arguments):
    """The logits processor's time per step with a budget that is far away, and with none."""
    tokenizer, stream = load_tokenizer(), documents.invoices(0, 4)
    rows = []
    for batch in (1, 64):
        scores, seconds = torch.randn(batch, len(tokenizer)), {None: [], 4096: []}
        for turn in range(arguments.rounds + 1):
            drawn = list(itertools.islice(stream, batch))
            constraint = cg.json_schema(drawn[0].schema, tokenizer)
            encoded = [[0, *encode(tokenizer, d.text)] for d in drawn]
            ids = torch.tensor([row[: min(map(len, encoded))] for row in encoded])
            for budget in sorted(seconds, key=lambda budget: bool(budget) == turn % 2):
                start = time.process_time()
                processor = constraint.logits_processor(max_new_tokens=budget)
                for length in range(1, ids.shape[1]):
                    processor(ids[:, :length], scores)
                seconds[budget].append((time.process_time() - start) / ids.shape[1])
        without, far = (1e6 * median(times[1:]) for times in seconds.values())
        cells = {"No budget, µs": f"{without:.0f}", "Budget of 4,096, µs": f"{far:.0f}"}
        rows.append({"Batch": batch, **cells, "Adds": f"{far / without - 1:.1%}"})
    print_table(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    script.run()
