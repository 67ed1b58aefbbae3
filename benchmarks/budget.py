"""What the token budget gains and costs.

python -m benchmarks.budget quality --plot docs/budget.png   # a real model, beside the peers
python -m benchmarks.budget spare maskbench.jsonl.xz         # how early it steers
python -m benchmarks.budget overhead                         # its time far from the limit
"""

import argparse
import collections
import itertools
import json
import time
import warnings
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import constrained_gen as cg
from benchmarks.harness import documents, orders
from benchmarks.harness.judge import fault, read_cases
from benchmarks.harness.libraries import OURS, PEERS
from benchmarks.harness.models import load_tokenizer
from benchmarks.harness.report import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGETS = (40, 48, 64, 80, 96, 128)


def quality(args):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts, truths = zip(*orders.orders(args.prompts), strict=True)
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
            (json.loads(text), truth) for text, truth in pairs if not fault(orders.SCHEMA, text)
        ]
        right = sum(value[a][b] == want for value, truth in valid for (a, b), want in truth.items())
        return len(valid) / len(texts), right / sum(map(len, truths))

    constraint = cg.json_schema(orders.SCHEMA, tokenizer, model=model)
    scores = {OURS: [score(generate(**constraint.generate_kwargs(n))) for n in BUDGETS]}
    for name, kind in PEERS.items():
        peer = kind(model, tokenizer)
        processors = peer.processors([peer.compile(json.dumps(orders.SCHEMA))] * len(prompts))
        # Greedy decoding that knows no budget gives the same start under every budget.
        rows = generate(logits_processor=processors, max_new_tokens=max(BUDGETS))
        scores[name] = [score(rows[:, :budget]) for budget in BUDGETS]
    print("Valid outputs / fields right")
    cells = {name: [f"{a:.0%} / {b:.0%}" for a, b in line] for name, line in scores.items()}
    print(
        table([{"Budget": n, **{k: v[i] for k, v in cells.items()}} for i, n in enumerate(BUDGETS)])
    )
    if args.plot:
        plot(scores, args.plot)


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


def spare(args):
    """The fewest spare tokens with which no token of a real document is banned."""
    tokenizer, counts = load_tokenizer(), collections.Counter()
    scores = torch.zeros(1, len(tokenizer))

    def untouched(constraint, ids, budget):
        processor = constraint.logits_processor(max_new_tokens=budget)
        steps = (processor(torch.tensor([[0, *ids[:n]]]), scores)[0, t] for n, t in enumerate(ids))
        return all(score.isfinite() for score in steps)

    for case in read_cases(args.cases)[:: args.stride]:
        valid = [test["data"] for test in case["tests"] if test["valid"]]
        text = json.dumps(valid[0], ensure_ascii=False) if valid else ""
        ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        try:
            constraint = cg.json_schema(case["schema"], tokenizer)
        except cg.ConstraintError:
            continue
        if len(ids) <= 400 and constraint.accepts(text):
            extras = itertools.count(max(0, constraint.min_tokens - len(ids)))
            counts[next(n for n in extras if untouched(constraint, ids, len(ids) + n))] += 1
    print(table([{"Spare tokens": n, "Documents": counts[n]} for n in sorted(counts)]))


def overhead(args):
    tokenizer, stream = load_tokenizer(), documents.invoices(0, 4)
    rows = []
    for batch in (1, 64):
        scores, seconds = torch.randn(batch, len(tokenizer)), {None: [], 4096: []}
        for turn in range(args.rounds + 1):
            drawn = list(itertools.islice(stream, batch))
            constraint = cg.json_schema(drawn[0].schema, tokenizer)
            encoded = [[0, *tokenizer.encode(d.text, add_special_tokens=False)] for d in drawn]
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
    print(table(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (quality, spare, overhead)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
    parsers[quality].add_argument("--prompts", type=int, default=16)
    parsers[quality].add_argument("--plot", help="a file for the plot")
    parsers[spare].add_argument("cases", help="JSON Lines with `schema` and `tests`")
    parsers[spare].add_argument("--stride", type=int, default=20, help="take every nth schema")
    parsers[overhead].add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.run(args)


if __name__ == "__main__":
    main()
