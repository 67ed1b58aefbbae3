"""Is there an input that makes generation slow?

python -m benchmarks.slow_cases inputs
python -m benchmarks.slow_cases inputs --only budget --device cuda --shape llama-1b
python -m benchmarks.slow_cases growth
python -m benchmarks.slow_cases streaming
"""

import itertools
import json
import random
import re
import time
import warnings
from functools import partial
from statistics import median

import lark
import regex
import torch
from pydantic_core import from_json

import constrained_gen as cg
from benchmarks.harness.clocks import cpu_timed, timed
from benchmarks.harness.documents import NOUNS, record
from benchmarks.harness.hard_inputs import (
    AMBIGUOUS,
    BATCHED,
    COMPILED,
    GENERATED,
    TOO_AMBIGUOUS,
    open_record,
)
from benchmarks.harness.judge import fault
from benchmarks.harness.models import encode, load_tokenizer, output_ids, random_model
from benchmarks.harness.options import DEVICE, TOKENIZER, Script, count, option, shape
from benchmarks.harness.report import logged, print_environment, print_table
from benchmarks.harness.steering import steered, timed_passes
from constrained_gen.api.constraint import compiled_of

PROMPT = "Write it down:"
MOST_GROWTH = 1.5
script = Script(__doc__)


class HardInputs:
    """A method for each kind of input takes its name and a scale, and returns a row's cells."""

    def __init__(self, arguments):
        self.arguments, self.device = arguments, arguments.device
        self.tokenizer = load_tokenizer(arguments.tokenizer)
        self.model = random_model(arguments.shape, self.tokenizer, self.device)
        self.timed = partial(cpu_timed, self.device)
        self.no_end, self.serial = {self.tokenizer.eos_token_id: -100}, itertools.count()
        # The vocabulary's own tables are built once per process, whatever the constraint.
        self.generate(open_record(warm={"type": "string"}), 12)
        self.generate(cg.lark('start: /[a-z]+/ "."', self.tokenizer), 12)

    def generate(self, constraint, budget, rows=1, seed=0, **options):
        torch.manual_seed(seed)
        options |= {"max_new_tokens": budget, "do_sample": True, "fast": not self.arguments.stock}
        prompts, constraints = [PROMPT] * rows, [constraint] * rows
        return cg.generate(self.model, self.tokenizer, prompts, constraints, **options)

    def generated(self, name, scale):
        build, source, budget = GENERATED[name](scale)
        options = {"min_new_tokens": budget - 10} if build is cg.lark else {}
        (result,), ours = self.timed(
            lambda: self.generate(build(source, self.tokenizer), budget, **options)
        )
        length = len(result.token_ids)
        assert result.finish != "truncated" and is_valid(build, source, result.text), result.text
        _, free = self.timed(lambda: self.generate(None, length, **dict.fromkeys(options, length)))
        return {
            "Tokens": length,
            "Seconds": f"{ours:.2f}",
            "Free, s": f"{free:.2f}",
            "Ratio": f"{ours / free:.2f}",
        }

    def ambiguous(self, name, scale):
        (build, grammar, pattern), length = AMBIGUOUS[name.removeprefix("ambiguous, ")], 100 * scale
        ratios = {}
        for path, (label, budget) in itertools.product(
            (self.in_runtime, self.with_generate_kwargs), {"far": 8192, "tight": length}.items()
        ):
            ids, ours = self.timed(partial(path, self.anew(build, grammar), budget, length))
            text = self.tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
            assert regex.fullmatch(pattern, text, partial=label == "far"), text
            _, free = self.timed(partial(path, lambda: None, budget, len(ids)))
            ratios[f"{path.__name__}, {label}"] = f"{ours / free:.1f}"
        return ratios

    def too_ambiguous(self, name, scale):
        def run():
            build = self.anew(cg.lark, TOO_AMBIGUOUS[name])
            return self.generate(build(), 1000 * scale, logit_bias=self.no_end)[0]

        result, seconds = self.timed(run)
        assert "too ambiguous" in result.error, result
        return {"Fails after, tokens": len(result.token_ids), "Seconds": f"{seconds:.2f}"}

    def anew(self, build, grammar):
        """A function that builds the constraint, from a text that no cache has seen."""
        return partial(build, f"{grammar}\n# {next(self.serial)}", self.tokenizer)

    def in_runtime(self, build, budget, length):
        torch.manual_seed(0)
        options = {"max_new_tokens": budget, "do_sample": True, "logit_bias": self.no_end}
        for result in cg.stream(self.model, self.tokenizer, PROMPT, build(), **options):
            if len(result.token_ids) >= length:
                break
        assert result.path == "fast" and len(result.token_ids) > 0.9 * length, result
        return result.token_ids

    def with_generate_kwargs(self, build, budget, length):
        torch.manual_seed(0)
        options = constraint.generate_kwargs(budget) if (constraint := build()) else {}
        options |= {"max_new_tokens": length, "min_new_tokens": length - 5, "do_sample": True}
        inputs = self.tokenizer(PROMPT, return_tensors="pt").to(self.device)
        return self.model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :].tolist()

    def compiled(self, name, scale):
        outcome, seconds = self.timed(lambda: COMPILED[name](scale, self.tokenizer))
        return {"Outcome": outcome, "Seconds": f"{seconds:.2f}"}

    def batched(self, name, scale):
        """Far from the budget, a step costs what further steps add to the same job."""
        short, rows = 48 * scale, self.arguments.batch
        schema = BATCHED[name] | {"title": f"{name} {scale}"}

        def run(budget, seed):
            results, seconds = self.timed(lambda: self.generate(schema, budget, rows, seed))
            assert not any(fault(schema, result.text) for result in results)
            return 1000 * seconds, max(len(result.token_ids) for result in results)

        first, first_steps = run(short, 0)
        near, far = [], []
        for seed in range(1, self.arguments.rounds + 1):
            (taken, steps), (longer, more) = run(short, seed), run(short + max(96, short), seed)
            near.append(taken / steps)
            far.append((longer - taken) / (more - steps))
        return {
            "Far, ms a step": f"{median(far):.1f}",
            "Near": f"{median(near):.1f}",
            "Ratio": f"{median(near) / median(far):.2f}",
            "Near, first call": f"{first / first_steps:.1f}",
        }


def is_valid(build, source, text):
    if build is cg.lark:
        return lark.Lark(source, parser="lalr").parse(text) is not None
    return re.fullmatch(source, text) if build is cg.regex else not fault(source, text)


@script.command(
    option("--only", "a regex for the rows to run", default=""),
    option("--device", type=torch.device, default="cpu"),
    shape("tiny"),
    TOKENIZER,
    count("--scales", [1, 10]),
    count("--batch", 32, "rows, for the budget"),
    count("--rounds", 3, "for the budget"),
    option("--stock", "use model.generate's loop", action="store_true"),
)
def inputs(arguments):
    """Inputs that are hard on a grammar engine, against the same number of free tokens.

    Each constraint is new, so its time includes compiling. Each row runs at each scale.
    The `budget` rows compare a batch near the end of its budget with the same batch far from it.
    The `ambiguous` rows write 100 tokens, in our runtime and with `generate_kwargs`. A tight budget
    ends them there, and a far one is left unused.
    """
    warnings.simplefilter("ignore")
    bench = HardInputs(arguments)
    print_environment(arguments.device, "transformers", "llguidance")
    kinds = [
        (GENERATED, bench.generated),
        ([f"ambiguous, {name}" for name in AMBIGUOUS], bench.ambiguous),
        (TOO_AMBIGUOUS, bench.too_ambiguous),
        (COMPILED, bench.compiled),
        (BATCHED, bench.batched),
    ]
    for names, measure in kinds:
        chosen = [name for name in names if re.search(arguments.only, name)]
        rows = [
            logged({"Input": name, "Size": f"×{scale}", **measure(name, scale)})
            for name, scale in itertools.product(chosen, arguments.scales)
        ]
        if rows:
            print_table(rows)


def small_and_large(tokenizer):
    """Pairs of a small case and a large one: a name, a constraint, and a source of texts."""
    rng = random.Random(0)
    items = cg.json_schema({"type": "array", "items": record(id={"type": "integer"})}, tokenizer)

    def words(size):
        return " ".join(rng.choices(NOUNS.split(), k=size))

    def array(size):
        return lambda: json.dumps([{"id": rng.randrange(1000)} for _ in range(size // 6)])

    def string(most):
        schema = {"type": "string", "maxLength": most}
        return f"`maxLength` {most:,}", cg.json_schema(schema, tokenizer), lambda: f'"{words(100)}"'

    def choice(size):
        options = [words(8) for _ in range(size)]
        return f"{size:,} options", cg.choice(options, tokenizer), lambda: rng.choice(options)

    yield ("400 tokens", items, array(400)), ("4,000 tokens", items, array(4000))
    yield string(2000), string(100_000)
    yield choice(100), choice(100_000)


def per_token(model, tokenizer, constraint, text):
    """Milliseconds in all, milliseconds outside passes, and passes."""
    ids = output_ids(tokenizer, text)
    model.set_targets([tokenizer.encode("Go")], [ids])
    call = partial(cg.generate, model, tokenizer, "Go", constraint, max_new_tokens=len(ids) + 500)
    with timed_passes(model.device) as in_passes:
        result, seconds = timed(model.device, call)
    assert result.text == text and result.path == "fast"
    spent = 1000 * seconds, 1000 * (seconds - sum(in_passes)), len(in_passes)
    return [part / len(ids) for part in spent]


@script.command(DEVICE, TOKENIZER, count("--rounds", 5, "timed, after one to warm up"))
def growth(arguments):
    """Whether `cg.generate`'s time per token grows with the output or with the constraint.

    The model has Llama-3.2-1B's shape on a GPU, and is tiny on the CPU. Attention costs more on a
    longer text under any loop, so this exits with 1 if the time outside passes grows by over half.
    """
    tokenizer, device = load_tokenizer(arguments.tokenizer), arguments.device
    print_environment(device, "transformers", "llguidance")
    model = random_model("llama-1b" if device.type == "cuda" else "tiny", tokenizer, device)
    rows, flat = [], True
    with steered(model, 1, 8192):
        for pair in small_and_large(tokenizer):
            own = []
            for name, constraint, text in pair:
                texts = [text() for _ in range(1 + arguments.rounds)]
                calls = [per_token(model, tokenizer, constraint, one) for one in texts][1:]
                whole, ours, share = map(median, zip(*calls, strict=True))
                cells = {"ms per token": whole, "Outside passes": ours, "Passes per token": share}
                rows.append({"Case": name, **{key: f"{value:.2f}" for key, value in cells.items()}})
                own.append(ours)
            flat &= own[1] <= MOST_GROWTH * own[0]
    print_table(rows)
    return not flat


def parse_incrementally(constraint, ids):
    parse, row = compiled_of(constraint).outputs.incremental_parser((), matched=True), []
    start = time.process_time()
    for token in ids:
        row.append(token)
        parse(row).partial_value()
    return time.process_time() - start


def parse_from_the_start(tokenizer, ids):
    pieces, text = tokenizer.batch_decode([[token] for token in ids]), ""
    start = time.process_time()
    for piece in pieces:
        text += piece
        from_json(text, allow_partial="trailing-strings")
    return time.process_time() - start


@script.command(TOKENIZER, count("--tokens", [2000, 4000, 40000]))
def streaming(arguments):
    """Whether the work of parsing a stream grows faster than the output.

    One row is shown to the parser a token at a time, as `cg.stream` does, and each partial value is
    taken. No model runs. The peer, pydantic's partial parser, reads the whole text at each step.
    """
    tokenizer = load_tokenizer(arguments.tokenizer)
    items = [{"name": f"item {n}", "price": n / 4, "sold": n % 2 == 0} for n in range(9999)]
    ids = encode(tokenizer, json.dumps({"items": items}))
    constraint, rows = cg.json_schema({"type": "object"}, tokenizer), []
    for length in arguments.tokens:
        ours = 1000 * parse_incrementally(constraint, ids[:length])
        theirs = 1000 * parse_from_the_start(tokenizer, ids[:length])
        cells = {"Ours, ms": f"{ours:,.0f}", "Parsing from the start, ms": f"{theirs:,.0f}"}
        rows.append({"Tokens": f"{length:,}", **cells})
    print_table(rows)


if __name__ == "__main__":
    script.run()
