"""Whole jobs on the runtime, timed as a user runs them: from text and a schema to parsed values.

    python -m benchmarks.jobs documents small-cache tenfold turn labels    # on a GPU
    python -m benchmarks.jobs shared --device cpu

Each round has new texts and a schema that no cache has seen. A first call, which records the CUDA
graphs, is timed apart. Exits with 1 on a wrong output.
"""

import argparse
import gc
import json
import random
import sys
import time
import uuid
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import constrained_gen as cg
from benchmarks.harness import documents as sources
from benchmarks.harness.clocks import timed
from benchmarks.harness.judge import fault
from benchmarks.harness.libraries import XGrammar
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.options import positive
from benchmarks.harness.report import environment, table
from benchmarks.harness.steering import masked_by_xgrammar, steered_runtime, without_drafts

BUDGET = 512
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|reserved_0|>{{ m.role }}<|reserved_1|>\n\n{{ m.content }}"
    "<|reserved_2|>{% endfor %}<|reserved_0|>assistant<|reserved_1|>\n\n"
)
STEP = sources.record(tool={"enum": ["search", "open", "answer"]}, query=sources.TEXT)
ORDER = sources.record(item=sources.TEXT, quantity={"type": "integer"}, city=sources.TEXT)


def unseen(schema):
    return {**schema, "$comment": uuid.uuid4().hex}


def check(results, schema, texts=None):
    for index, result in enumerate(results):
        wrong = result.error or result.path_reason or (schema and fault(schema, result.text))
        if wrong or (texts and result.text != texts[index]):
            sys.exit(f"Row {index} is wrong: {wrong or result.text}")


class DocumentJob:
    """The ways to run `sources.document_job`. Each returns its Results, if it makes any."""

    def __init__(self, arguments):
        self.device, self.rounds, self.rows = arguments.device, arguments.rounds, arguments.rows
        self.tokenizer = load_tokenizer(arguments.tokenizer)
        self.model = random_model(arguments.shape, self.tokenizer, self.device)

    def ours(self, prompts, schema, targets, **options):
        with steered_runtime(targets) if targets else nullcontext():
            options = {"max_new_tokens": BUDGET} | options
            return cg.generate(self.model, self.tokenizer, prompts, schema, **options)

    def unconstrained(self, prompts, schema, targets):
        return self.ours(prompts, None, targets)

    def not_steered(self, prompts, schema, targets):
        """Random weights never end a string, so each row runs into the mean output's length."""
        budget = sum(map(len, targets)) // len(targets)
        return self.ours(prompts, schema, None, do_sample=True, max_new_tokens=budget)

    def xgrammar(self, library, prompts, schema, targets):
        grammars = [library.compile(json.dumps(schema))] * len(prompts)
        with masked_by_xgrammar(grammars, len(self.tokenizer)), without_drafts():
            results = self.ours(prompts, None, targets)
        for result in results:
            json.loads(result.text)
        return results

    def continuous_batching(self, manager, prompts, schema, targets):
        """No constraint and no parsing. Each row ends at its document's length."""
        for ids, target in zip(self.tokenizer(prompts)["input_ids"], targets, strict=True):
            manager.add_request(ids, max_new_tokens=len(target), eos_token_id=-1)
        outputs = [manager.get_result(timeout=300) for _ in prompts]
        if sum(len(one.generated_tokens) for one in outputs) != sum(map(len, targets)):
            sys.exit("Continuous batching wrote other numbers of tokens.")
        self.tokenizer.batch_decode([one.generated_tokens for one in outputs])

    @contextmanager
    def manager(self, graphs):
        """Started once, with prefix sharing, and its CUDA graphs kept between the rounds."""
        from transformers import ContinuousBatchingConfig

        settings = ContinuousBatchingConfig(
            max_batch_tokens=2048, max_memory_percent=0.5, use_cuda_graph=graphs
        )
        greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
        with self.model.continuous_batching_context_manager(
            greedy, continuous_batching_config=settings, warmup=False
        ) as manager:
            yield manager

    def measure(self, name, way, rows=None, rounds=None, warm_up=True):
        """The timed rounds begin with the job of seed 0."""
        seconds, peaks, cuda = [], [], self.device.type == "cuda"
        for seed in [99] * warm_up + list(range(rounds or self.rounds)):
            prompts, invoices = sources.document_job(rows or self.rows, seed)
            texts, schema = [one.text for one in invoices], json.loads(invoices[0].schema)
            encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
            targets = [[*ids, self.tokenizer.eos_token_id] for ids in encoded]
            gc.collect()
            if cuda:
                torch.cuda.reset_peak_memory_stats()
            results, spent = timed(self.device, partial(way, prompts, unseen(schema), targets))
            check(results or (), schema, None if way == self.not_steered else texts)
            seconds.append(spent)
            peaks.append(torch.cuda.max_memory_allocated() if cuda else 0)
        first, timed_seconds = seconds[0] if warm_up else None, seconds[warm_up:]
        row = {
            "Case": name,
            "Seconds": f"{median(timed_seconds):.2f}",
            "Range": f"{min(timed_seconds):.2f}–{max(timed_seconds):.2f}",
            "First call": f"{first:.2f}" if first else "",
            "Peak GB": f"{max(peaks[warm_up:]) / 1e9:.1f}",
        }
        print(row, file=sys.stderr, flush=True)
        return row


def document_cases(arguments):
    job, rows, cases = DocumentJob(arguments), [], arguments.cases
    rows.append(job.measure("`cg.generate`", job.ours))
    if "small-cache" in cases:
        rows.append(job.measure("With a cache of 2 GB", partial(job.ours, max_memory="2GB")))
    if "tenfold" in cases:
        rows.append(job.measure("Ten times the rows", job.ours, 10 * job.rows, 1, False))
    if "documents" in cases:
        rows.append(job.measure("Our runtime, no constraint", job.unconstrained))
        rows.append(job.measure("Not steered, sampling", job.not_steered, rounds=1))
    if "xgrammar" in arguments.peers:
        library = XGrammar(job.model, job.tokenizer)
        rows.append(job.measure("xgrammar on our runtime", partial(job.xgrammar, library)))
    for peer in [peer for peer in arguments.peers if peer.startswith("continuous")]:
        with job.manager(graphs=peer.endswith("graphs")) as manager:
            way = partial(job.continuous_batching, manager)
            rows.append(job.measure(f"transformers, {peer}, no constraint", way, rounds=1))
    return rows


def turn_case(arguments):
    """A chat gains 300 tokens and an answer of 20 with each turn. The median one has 12,000."""
    tokenizer, rng, device = load_tokenizer(arguments.tokenizer), random.Random(0), arguments.device
    tokenizer.chat_template = CHAT_TEMPLATE
    model, eos = random_model(arguments.shape, tokenizer, device), tokenizer.eos_token_id

    def message(role, tokens):
        ids = tokenizer.encode(sources.words(rng, tokens), add_special_tokens=False)
        return {"role": role, "content": tokenizer.decode(ids[:tokens])}

    def turns(generate):
        chat = [message(role, 295) for _ in range(17) for role in ("user", "assistant")]
        schema, seconds = unseen(STEP), []
        for _ in range(9):
            chat = [*chat, message("user", 295)]
            text = json.dumps({"tool": "search", "query": message("", 9)["content"]})
            with steered_runtime([[*tokenizer.encode(text, add_special_tokens=False), eos]]):
                result, spent = timed(device, partial(generate, chat, schema, max_new_tokens=256))
            check([result], schema, [text])
            chat.append({"role": "assistant", "content": text})
            seconds.append(spent)
        usage = result.usage
        return {
            "ms per turn": f"{1000 * median(seconds[2:]):.1f}",
            "Last prompt": f"{usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} cached",
            "Answer": f"{usage.completion_tokens} tokens",
        }

    with cg.LLM(model, tokenizer) as llm:
        ways = {
            "`llm.generate`": llm.generate,
            "`cg.generate`": partial(cg.generate, model, tokenizer),
        }
        return [{"An agent's turn": name, **turns(way)} for name, way in ways.items()]


def labels_case(arguments):
    """77 labels for texts behind one instruction, and a prefill of as many distinct tokens."""
    tokenizer, device = load_tokenizer(arguments.tokenizer), arguments.device
    model, seconds = random_model(arguments.shape, tokenizer, device), {}
    encode = partial(tokenizer.encode, add_special_tokens=False)
    for seed in range(1 + arguments.rounds):
        rng, labels = random.Random(seed), {}
        while len(labels) < 77:
            labels[sources.words(rng, rng.randint(2, 4)).replace(" ", "_")] = None
        head = "\n".join(["Classify the text. Answer with one of these labels:", *labels])
        prompts = [f"{head}\n\n{sources.words(rng, 14)}\n" for _ in range(arguments.texts)]
        rows = map(encode, labels)
        distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        longer = [prompt + "order" + " order" * (distinct - 1) for prompt in prompts]
        for name, way in {
            "Prefill": partial(cg.generate, model, tokenizer, longer, None, max_new_tokens=1),
            "`cg.rank`": partial(cg.rank, model, tokenizer, prompts, list(labels)),
        }.items():
            seconds.setdefault(name, []).append(timed(device, way)[1])
    medians = {name: median(some[1:]) for name, some in seconds.items()}
    return [
        {"Case": name, "Seconds": f"{own:.2f}", "Ratio": f"{own / medians['Prefill']:.2f}"}
        for name, own in medians.items()
    ]


def shared_case(arguments):
    """Real weights, not steered: 16 rows behind 600 shared tokens, and the two parts apart."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    model.to(arguments.device)
    seconds = {}
    for seed in range(1 + arguments.rounds):
        rng = random.Random(seed)
        shared = tokenizer.decode(tokenizer.encode(sources.words(rng, 600))[:600])
        texts = [
            f"Extract as JSON: send {rng.randint(2, 90)} {rng.choice(sources.NOUNS.split())}"
            f" units to {rng.choice(sources.CITIES.split())}."
            for _ in range(16)
        ]
        together = [f"{shared}\n{text}" for text in texts]
        cases = {
            "The shared tokens alone": ([shared], None, {"max_new_tokens": 1}),
            "The rows alone": (texts, ORDER, {}),
            "Together": (together, ORDER, {}),
            "Together, in stock `generate`": (together, ORDER, {"fast": False}),
        }
        for name, (prompts, schema, options) in cases.items():
            if "fast" in options and seed != 1:  # it takes long
                continue
            start = time.perf_counter()
            options = {"max_new_tokens": 48} | options
            results = cg.generate(model, tokenizer, prompts, schema and unseen(schema), **options)
            spent = time.perf_counter() - start
            if schema and any(fault(schema, result.text) for result in results):
                sys.exit(f"An invalid output in: {name}")
            if seed:
                tokens = sum(result.usage.completion_tokens for result in results)
                seconds.setdefault(name, []).append((spent, tokens))
    medians = {
        name: [median(part) for part in zip(*one, strict=True)] for name, one in seconds.items()
    }
    apart = medians["The shared tokens alone"][0] + medians["The rows alone"][0]
    return [
        {
            "Case": name,
            "Seconds": f"{spent:.2f}",
            "Tokens out": tokens,
            "Against apart": f"{spent / apart:.2f}×",
        }
        for name, (spent, tokens) in medians.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    others = {"turn": turn_case, "labels": labels_case, "shared": shared_case}
    add("cases", nargs="+", choices=["documents", "small-cache", "tenfold", *others])
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, default="llama-1b")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    add("--rows", type=positive, default=512)
    add("--texts", type=positive, default=1000, help="to give labels to")
    add("--rounds", type=positive, default=3)
    add("--peers", nargs="*", default=[], choices=["xgrammar", "continuous", "continuous-graphs"])
    arguments = parser.parse_args()
    if arguments.device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each unseen length
    print(environment(arguments.device, ["transformers", "llguidance", "xgrammar"]), end="\n\n")
    if {"documents", "small-cache", "tenfold"} & set(arguments.cases):
        print(table(document_cases(arguments)), flush=True)
    for name, case in others.items():
        if name in arguments.cases:
            print(table(case(arguments)), flush=True)


if __name__ == "__main__":
    main()
