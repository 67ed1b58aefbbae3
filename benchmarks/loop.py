"""`cg.generate` beside every way of calling stock `generate`.

    python -m benchmarks.loop --data maskbench.jsonl.xz --sets BFCL Glaive --batch 1 8 64 256

Random weights are steered along documents from inside the model. Prompts are random words, so
nothing can be drafted from them. No two rows share a text, in one round or across rounds. On a
GPU, stock `generate` uses the static cache and is compiled. Exits with 1 on a wrong output.
"""

import argparse
import gc
import itertools
import json
import random
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch

import constrained_gen as cg
from benchmarks.harness import documents as sources
from benchmarks.harness.clocks import timed
from benchmarks.harness.contenders import BASELINE, OURS
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.race import Entrant, screened
from benchmarks.harness.report import environment, table
from benchmarks.harness.steering import steered
from constrained_gen.decoding import loop

PROMPT_WORDS = 24


class Track:
    """Each path takes prompts and documents, and returns the new tokens of each row."""

    def __init__(self, model, tokenizer, peers, budget):
        self.model, self.tokenizer, self.budget = model, tokenizer, budget
        self.entrants = {name: Entrant(name, model, tokenizer) for name in (OURS, *peers)}
        self.paths = {
            BASELINE: self.stock,
            "`logits_processor()`": partial(self.with_processors, OURS),
            "`generate_kwargs()`": self.with_kwargs,
            **{name: partial(self.with_processors, name) for name in peers},
            "`cg.generate`": self.own,
        }

    def compiled(self, path, documents):
        """Each path has schemas of its own, or it would find caches warmed on these documents."""
        entrant = self.entrants.get(path, self.entrants[OURS])
        marked = ({**json.loads(one.schema), "$comment": path} for one in documents)
        return [entrant.compile(json.dumps(schema)) for schema in marked]

    def stock(self, prompts, compiled, **options):
        inputs = self.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        static = {"cache_implementation": "static"} if self.model.device.type == "cuda" else {}
        options = {"max_new_tokens": self.budget, **static, **options}
        output = self.model.generate(**inputs.to(self.model.device), **options)
        return output[:, inputs["input_ids"].shape[1] :].tolist()

    def with_processors(self, name, prompts, compiled, **options):
        processors = self.entrants[name].processors(compiled)
        return self.stock(prompts, compiled, logits_processor=processors, **options)

    def with_kwargs(self, prompts, compiled, **options):
        # What `generate_kwargs` returns, for a constraint per row.
        processor = cg.logits_processor(compiled, self.budget)
        options |= {"logits_processor": [processor], "stopping_criteria": processor._criteria()}
        return self.stock(prompts, compiled, **options)

    def own(self, prompts, constraints, **options):
        results = cg.generate(
            self.model, self.tokenizer, prompts, constraints, max_new_tokens=self.budget, **options
        )
        assert results[0].path == "fast", results[0].path_reason
        return [result.token_ids for result in results]

    def round(self, documents, turn, **options):
        """The seconds by path, the rows' tokens, and the paths with a wrong output."""
        chance, encode = (
            random.Random(turn),
            partial(self.tokenizer.encode, add_special_tokens=False),
        )
        prompts = [
            " ".join(chance.choices(sources.NOUNS.split(), k=PROMPT_WORDS)) for _ in documents
        ]
        # Equal lengths, so that the compiled model meets one shape.
        prompts = [self.tokenizer.decode(encode(prompt)[:PROMPT_WORDS]) for prompt in prompts]
        rows = [[*encode(document.text), self.tokenizer.eos_token_id] for document in documents]
        self.model.aim([self.tokenizer.encode(prompt) for prompt in prompts], rows)
        names, seconds, wrong = list(self.paths), {}, set()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            compiled = None if name == BASELINE else self.compiled(name, documents)
            gc.collect()
            call = partial(self.paths[name], prompts, compiled, **options)
            found, seconds[name] = timed(self.model.device, call)
            if any(new[: len(row)] != row for new, row in zip(found, rows, strict=True)):
                wrong.add(name)
        return seconds, rows, wrong


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, help="default: llama-1b on a GPU, else smol-135m")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    add("--batch", type=int, nargs="+", default=[1, 8])
    add("--choice", choices=["greedy", "sampling"], nargs="+", default=["greedy"])
    add("--peers", nargs="*", default=["xgrammar"])
    add("--rounds", type=int, default=5, help="timed calls per path, after one to warm up")
    add("--max-new-tokens", type=int, default=256)
    add("--data", type=Path, help="documents in MaskBench's layout, instead of invoices")
    add("--sets", nargs="+", help="only the entries of --data whose names start like this")
    return parser.parse_args()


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
    documents, seen = sources.invoices(0, 4), set()
    if arguments.data:
        listed = sources.from_file(arguments.data, arguments.sets, 0)
        documents = screened(listed, list(track.entrants.values()), tokenizer, device, budget // 2)
        ours = track.entrants[OURS]
        documents = (one for one in documents if ours.compile(one.schema).accepts(one.text))
    print(environment(device, ["transformers", "llguidance", *arguments.peers]))

    passes, choose = itertools.count(), loop.Chooser.choose
    loop.Chooser.choose = lambda *given: (next(passes), choose(*given))
    wrong = set()
    for batch, choice in itertools.product(arguments.batch, arguments.choice):
        laps, steps, before = [], 0, next(passes) + 1
        for turn in range(1 + arguments.rounds):
            taken = sources.take(documents, batch, seen)
            seconds, rows, failed = track.round(taken, turn, do_sample=choice == "sampling")
            laps.append((sum(map(len, rows)), seconds))
            steps, wrong = steps + max(map(len, rows)), wrong | failed
        lines = [
            {
                "Path": name,
                "Tokens/s": f"{median(tokens / lap[name] for tokens, lap in laps[1:]):.1f}",
                "Against none": f"{median(lap[BASELINE] / lap[name] for _, lap in laps[1:]):.2f}×",
                "First call, s": f"{laps[0][1][name]:.2f}",
            }
            for name in track.paths
        ]
        print(f"\n{shape}, batch {batch}, {choice}\n\n{table(lines)}")
        print(f"Our loop took {next(passes) - before} passes for {steps} steps.", flush=True)
    for name, entrant in track.entrants.items():
        print(
            f"A new schema, {name}: {1000 * median(entrant.compile_seconds):.1f} ms at the median"
        )
    if wrong:
        sys.exit(f"Wrong outputs from: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
