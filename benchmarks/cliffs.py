"""Inputs that are hard on a grammar engine, against the same number of free tokens.

    python -m benchmarks.cliffs                      # every row, with a two-layer model
    python -m benchmarks.cliffs --only budget --device cuda --shape llama-1b

Each constraint is new, so its time includes compiling. Each row runs again at ten times its size.
The `budget` rows compare a batch near the end of its budget with the same batch far from it.
The `ambiguous` rows write 100 tokens, in our runtime and with `generate_kwargs`. A tight budget
ends them there, and a far one is left unused.
"""

import argparse
import itertools
import random
import re
import string
import sys
import time
import warnings
from functools import partial
from statistics import median

import lark
import regex
import torch

import constrained_gen as cg
from benchmarks.harness.clocks import timed
from benchmarks.harness.judge import fault
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.report import environment, table
from constrained_gen import limits

STRING = {"type": "string"}
PROMPT = "Write it down:"
EXPRESSIONS = """
start: e
e: t (("+" | "*") t)*
t: /[0-9]+/ | "(" e ")"
"""


def array(items, count, **more):
    return {"type": "array", "items": items, "minItems": count, "maxItems": count, **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def words(count):
    chance = random.Random(count)
    return ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def integers(most):
    return {"type": "integer", "minimum": 1, "maximum": most}


def banning(count):
    return f"(?!.*({'|'.join(words(count))}))"


def unique_integers(n):
    count = min(50 * n, limits.DISTINCT)  # more are refused at once
    return cg.json_schema, array(integers(count), count, uniqueItems=True), 500 * n


def multiples(n):
    return cg.json_schema, array(integers(10**6) | {"multipleOf": 7}, 40 * n), 500 * n


def prices(n):
    price = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1, "multipleOf": 0.01}
    return cg.json_schema, array(price, 20 * n), 500 * n


def contains_number(n):
    return cg.json_schema, array(integers(10**6), 40 * n, contains={"minimum": 999_000}), 500 * n


def contains_string(n):
    items = {"type": "string", "maxLength": 60}
    return cg.json_schema, array(items, 15 * n, contains={"const": "x"}), 500 * n


def lookahead_in_schema(n):
    schema = {"type": "string", "minLength": 200 * n, "pattern": f"^{banning(200)}.*$"}
    return cg.json_schema, schema, 200 * n


# By name, for a scale: the builder, its source, and the budget.
GENERATED = {
    "unique integers": unique_integers,
    "multipleOf 7": multiples,
    "multipleOf 0.01": prices,
    "contains, numbers": contains_number,
    "contains, strings": contains_string,
    "Lark expressions": lambda n: (cg.lark, EXPRESSIONS, 200 * n),
    "negative lookahead, schema": lookahead_in_schema,
    "negative lookahead, regex": lambda n: (cg.regex, f"{banning(200)}.{{20,{200 * n}}}", 200 * n),
}


WORDS = 'start: item+\nitem: word+ ","?\nword: /[a-zA-Z ]/+'
EMPHASIS = """
start: inline+
inline: TEXT | "**" inline+ "**" | "*" inline+ "*" | "_" inline+ "_"
TEXT: /[^*_]+/
"""
# By name: the builder, the grammar, and a regex that its texts match. Lark is too slow a judge.
AMBIGUOUS = {
    "words": (cg.lark, WORDS, "([a-zA-Z ]++,?)++"),
    "words, llguidance's dialect": (cg.lark, "%llguidance {}\n" + WORDS, "([a-zA-Z ]++,?)++"),
    "pairs": (cg.lark, "start: s\ns: s s | /[a-z ]/", "[a-z ]+"),
    "pairs, GBNF": (cg.gbnf, "root ::= root root | [a-z ]", "[a-z ]+"),
    "sums": (
        cg.lark,
        'start: e\ne: e "+" e | e "*" e | "-" e | "(" e ")" | /[0-9]+/\n%ignore " "',
        r"(?<t>[- ]*+(\d++|\((?R)\)) *+)([+*](?&t))*+",
    ),
    "whitespace": (
        cg.lark,
        'start: (ws word ws)+\nws: " "*\nword: /[a-zA-Z]/+\n%ignore " "',
        " *[a-zA-Z][a-zA-Z ]*",
    ),
    "paragraphs": (
        cg.lark,
        'start: (sentence+ "\\n"*)+\nsentence: (word " "?)+ /[.!?]/?\nword: /\\w/+ | word "-" word',
        r"[-\w\p{N} .!?\n]+",
    ),
    "CSV": (
        cg.lark,
        'start: (cell ("," cell)* "\\n"?)+\ncell: /[^,\\n]/* | "\\"" /[^"]/* "\\""',
        "(?s).*",
    ),
    "counted repeats, GBNF": (
        cg.gbnf,
        'root ::= (word{1,30} "."?){1,500}\nword ::= [a-zA-Z]{1,12} " "?',
        r"([a-zA-Z]++ ?\.?)++",
    ),
    "words in brackets, GBNF": (
        cg.gbnf,
        'root ::= item+\nitem ::= word+ ","? | "(" item* ")"\nword ::= [a-zA-Z ]+',
        r"([a-zA-Z ]++,?|\((?R)?\))++",
    ),
    "nested emphasis": (cg.lark, EMPHASIS, "(?s).+"),
}
TOO_AMBIGUOUS = {
    "too ambiguous, brackets": 'start: s\ns: "a" s "a" | "b" s "b" | "b" s "ab" | s s | "a"',
    "too ambiguous, letters": "start: s\ns: /[a-m ]/ s /[a-z]/ | /[h-z]/ s /[a-t]/ | s s | /[a-z]/",
}


def optional_literals(count, tokenizer):
    try:
        cg.lark("start: " + " ".join(f'"{word}"?' for word in words(count)), tokenizer)
    except cg.ConstraintError:
        return "refused"
    return "compiled"


def optional_keys(count, tokenizer):
    schema = {"type": "object", "properties": dict.fromkeys(words(count), STRING)}
    return f"min_tokens={cg.json_schema(schema, tokenizer).min_tokens}"


COMPILED = {
    "Lark, 1,500 optional literals": lambda n, tokenizer: optional_literals(1500 * n, tokenizer),
    "min_tokens, 300 optional keys": lambda n, tokenizer: optional_keys(300 * n, tokenizer),
}


def four_fields(text):
    return record(
        name=text, age={"type": "integer"}, city=text, tags={"type": "array", "items": text}
    )


CLOSED = {"additionalProperties": False}
BATCHED = {
    "budget": four_fields(STRING) | CLOSED,
    "budget, string lengths": four_fields(STRING | {"minLength": 3, "maxLength": 5000}) | CLOSED,
    "budget, free keys": four_fields(STRING),
}


class Bench:
    def __init__(self, args):
        self.args, self.device = args, torch.device(args.device)
        self.tokenizer = load_tokenizer(args.tokenizer)
        self.model = random_model(args.shape, self.tokenizer, self.device)
        self.no_end, self.serial = {self.tokenizer.eos_token_id: -100}, itertools.count()
        # The vocabulary's own tables are built once per process, whatever the constraint.
        self.generate(record(warm={"type": "string"}), 12)
        self.generate(cg.lark('start: /[a-z]+/ "."', self.tokenizer), 12)

    def timed(self, work):
        """On a CPU the time is the process's own, so that other load does not count."""
        start = time.process_time()
        result, seconds = timed(self.device, work)
        return result, time.process_time() - start if self.device.type == "cpu" else seconds

    def generate(self, constraint, budget, rows=1, seed=0, **options):
        torch.manual_seed(seed)
        options |= {"max_new_tokens": budget, "do_sample": True, "fast": not self.args.stock}
        prompts, constraints = [PROMPT] * rows, [constraint] * rows
        return cg.generate(self.model, self.tokenizer, prompts, constraints, **options)

    def generated(self, name, scale):
        build, source, budget = GENERATED[name](scale)
        options = {"min_new_tokens": budget - 10} if build is cg.lark else {}
        (result,), ours = self.timed(
            lambda: self.generate(build(source, self.tokenizer), budget, **options)
        )
        count = len(result.token_ids)
        assert result.finish != "truncated" and is_valid(build, source, result.text), result.text
        _, free = self.timed(lambda: self.generate(None, count, **dict.fromkeys(options, count)))
        return {
            "Tokens": count,
            "Seconds": f"{ours:.2f}",
            "Free, s": f"{free:.2f}",
            "Ratio": f"{ours / free:.2f}",
        }

    def ambiguous(self, name, scale):
        (build, grammar, pattern), count = AMBIGUOUS[name.removeprefix("ambiguous, ")], 100 * scale
        ratios = {}
        for path, (label, budget) in itertools.product(
            (self.in_runtime, self.with_generate_kwargs), {"far": 8192, "tight": count}.items()
        ):
            ids, ours = self.timed(partial(path, self.anew(build, grammar), budget, count))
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

    def in_runtime(self, build, budget, count):
        torch.manual_seed(0)
        options = {"max_new_tokens": budget, "do_sample": True, "logit_bias": self.no_end}
        for result in cg.stream(self.model, self.tokenizer, PROMPT, build(), **options):
            if len(result.token_ids) >= count:
                break
        assert result.path == "fast" and len(result.token_ids) > 0.9 * count, result
        return result.token_ids

    def with_generate_kwargs(self, build, budget, count):
        torch.manual_seed(0)
        options = constraint.generate_kwargs(budget) if (constraint := build()) else {}
        options |= {"max_new_tokens": count, "min_new_tokens": count - 5, "do_sample": True}
        inputs = self.tokenizer(PROMPT, return_tensors="pt").to(self.device)
        return self.model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :].tolist()

    def compiled(self, name, scale):
        outcome, seconds = self.timed(lambda: COMPILED[name](scale, self.tokenizer))
        return {"Outcome": outcome, "Seconds": f"{seconds:.2f}"}

    def batched(self, name, scale):
        """Far from the budget, a step costs what further steps add to the same job."""
        short, rows = 48 * scale, self.args.batch
        schema = BATCHED[name] | {"title": f"{name} {scale}"}

        def run(budget, seed):
            results, seconds = self.timed(lambda: self.generate(schema, budget, rows, seed))
            assert not any(fault(schema, result.text) for result in results)
            return 1000 * seconds, max(len(result.token_ids) for result in results)

        first, first_steps = run(short, 0)
        near, far = [], []
        for seed in range(1, self.args.rounds + 1):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regex for the rows to run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    parser.add_argument("--tokenizer", help="a folder or a Hub name; default: Llama 3's")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--batch", type=int, default=32, help="rows, for the budget")
    parser.add_argument("--rounds", type=int, default=3, help="for the budget")
    parser.add_argument("--stock", action="store_true", help="use model.generate's loop")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    bench = Bench(args)
    print(environment(bench.device, ["transformers", "llguidance"]), end="\n\n")
    kinds = [
        (GENERATED, bench.generated),
        ([f"ambiguous, {name}" for name in AMBIGUOUS], bench.ambiguous),
        (TOO_AMBIGUOUS, bench.too_ambiguous),
        (COMPILED, bench.compiled),
        (BATCHED, bench.batched),
    ]
    for names, measure in kinds:
        chosen = [name for name in names if re.search(args.only, name)]
        rows = []
        for name, scale in itertools.product(chosen, args.scales):
            rows.append({"Input": name, "Size": f"×{scale}", **measure(name, scale)})
            print(*rows[-1].values(), file=sys.stderr)
        if rows:
            print(table(rows), flush=True)


if __name__ == "__main__":
    main()
