"""How soon is a constraint ready that has many tools, or a long source to quote from?

    python -m benchmarks.compiling tools maskbench.jsonl.xz
    python -m benchmarks.compiling quotes

No model runs. `benchmarks.coverage` has the time to compile one schema.
"""

import json
import random
import time
from itertools import pairwise
from pydoc_data.topics import topics
from statistics import mean, median

import torch

import constrained_gen as cg
from benchmarks.harness import documents as sources
from benchmarks.harness.libraries import OURS, xgrammar_tool_calls, xgrammar_vocabulary
from benchmarks.harness.models import encode, load_tokenizer
from benchmarks.harness.options import CASES, TOKENIZER, Script, count
from benchmarks.harness.report import print_environment, print_table

TOOLS_TARGET = 300  # ms
QUOTE = {"type": "string", "x-quote": True}
OPENING = '{"quotes": ["'
script = Script(__doc__)


def our_masks(tokenizer):
    def begin(tools):
        constraint = cg.tool_call(tools, tokenizer, format="hermes")
        processor, ids = constraint.logits_processor(256), [0]

        def step(token=None):
            ids.extend([] if token is None else [token])
            return processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))

        return step

    return begin


def xgrammar_masks(tokenizer):
    import xgrammar

    info = xgrammar_vocabulary(tokenizer)

    def begin(tools):
        matcher = xgrammar.GrammarMatcher(
            xgrammar_tool_calls(xgrammar.GrammarCompiler(info), tools)
        )
        mask = xgrammar.allocate_token_bitmask(1, len(tokenizer))

        def step(token=None):
            assert token is None or matcher.accept_token(token)
            matcher.fill_next_token_bitmask(mask)
            scores = torch.zeros(1, len(tokenizer))
            xgrammar.apply_token_bitmask_inplace(scores, mask)
            return scores

        return step

    return begin


def time_tools(begin, tools, ids):
    """Milliseconds to the first mask, and then through one call."""
    start = time.perf_counter()
    step = begin(tools)
    scores, ready = step(), time.perf_counter()
    for token in ids:
        assert scores[0, token].isfinite()
        scores = step(token)
    return 1000 * (ready - start), 1000 * (time.perf_counter() - ready)


@script.command(
    CASES,
    TOKENIZER,
    count("--tools", 500),
    count("--rounds", 5, "timed, after a small one to warm up"),
)
def tools(arguments):
    """The time from a list of tools to a first mask, beside xgrammar's structural tags.

    Every round has other tools, from MaskBench's Glaive set while they last. Tables that are built
    once per tokenizer are not counted. Exits with 1 if our median is over 300 ms.
    """
    tokenizer = load_tokenizer(arguments.tokenizer)
    print_environment("cpu", "llguidance", "xgrammar")
    libraries = {OURS: our_masks(tokenizer), "xgrammar": xgrammar_masks(tokenizer)}
    times = {name: [] for name in libraries}
    for turn, size in enumerate([3, *[arguments.tools] * arguments.rounds]):
        documents = sources.take(sources.from_file(arguments.cases, ["Glaive"], turn), size, set())
        # Rounds may share schemas, which a comment keeps from being found in a cache.
        schemas = ({**json.loads(one.schema), "$comment": str(turn)} for one in documents)
        offered = [
            {"name": f"tool_{turn}_{index}", "parameters": schema}
            for index, schema in enumerate(schemas)
        ]
        body = f'{{"name": "tool_{turn}_0", "arguments": {documents[0].text}}}'
        call = f"<tool_call>\n{body}\n</tool_call>"
        for name, begin in libraries.items():
            times[name].append(time_tools(begin, offered, encode(tokenizer, call)))
    medians = {name: [*map(median, zip(*found[1:], strict=True))] for name, found in times.items()}
    rows = [
        {
            "Library": name,
            "To the first mask, ms": f"{ready:.0f}",
            "A first call, ms": f"{call:.0f}",
        }
        for name, (ready, call) in medians.items()
    ]
    print_table(rows)
    return medians[OURS][0] > TOOLS_TARGET


def prose(size, rng):
    """Paragraphs of Python's language reference in random order, with code and quotation marks."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(rng.choices(paragraphs, k=size // 50 + 50))[:size]


def chinese(size, rng):
    characters = [chr(0x4E00 + n) for n in range(3000)]
    return "".join(rng.choices(characters, [1 / (n + 1) for n in range(3000)], k=size))


def repeated(size, rng):
    """The worst case, as no word narrows down where the quote is."""
    return (f"item {rng.randrange(10**4)} ok\n" * size)[:size]


WORKLOADS = {
    "English": (prose, QUOTE),
    "English, 20 to 200 characters": (prose, QUOTE | {"minLength": 20, "maxLength": 200}),
    "English, with a pattern": (prose, QUOTE | {"pattern": "^[^@]+$", "maxLength": 60}),
    "Chinese": (chinese, QUOTE),
    "One line, repeated": (repeated, QUOTE),
    "Baseline: ordinary strings": (prose, {"type": "string"}),
}


def time_quotes(tokenizer, item, source, rng, budget):
    """The seconds until it is ready, and those of each later step."""
    items = {"type": "array", "items": item}
    schema = {"properties": {"quotes": items}, "required": ["quotes"], "type": "object"}
    text = max(source.split("@"), key=len)
    quotes = [text[at : at + 50] for at in rng.sample(range(len(text) - 50), 5)]
    rest = json.dumps({"quotes": quotes}, ensure_ascii=False).removeprefix(OPENING)
    opening, rest = (encode(tokenizer, one) for one in (OPENING, rest))
    ids, scores = torch.tensor([[0, *opening, *rest]]), torch.zeros(1, len(tokenizer))
    options = {"source": source} if "x-quote" in item else {}
    times = [time.process_time()]
    processor = cg.json_schema(schema, tokenizer, **options).logits_processor(budget)
    for length in range(1, ids.shape[1]):
        masked = processor(ids[:, :length], scores)
        times.append(time.process_time())
        assert masked[0, ids[0, length]] == 0, "a true quote was refused"
    later = times[len(opening) + 1 :]
    return later[0] - times[0], [b - a for a, b in pairwise(later)]


@script.command(
    TOKENIZER,
    count("--sizes", [1000, 100_000, 1_000_000], "characters of the source"),
    count("--rounds", 3),
    count("--budget", 1024),
)
def quotes(arguments):
    """The time until a source can be quoted from, and that of a step inside a quote.

    "Ready" is the CPU time from `cg.json_schema(..., source=)` to the first mask inside a quote,
    for a source that is new and a schema that is not. A step is one call of the logits processor,
    while the output quotes the source in five places. The same schema with ordinary strings is the
    baseline. No peer takes part: xgrammar, outlines and lm-format-enforcer have no such type.
    """
    tokenizer, rng = load_tokenizer(arguments.tokenizer), random.Random(0)
    print_environment("cpu", "numpy", "llguidance")

    def run(write, item, size):
        return time_quotes(tokenizer, item, write(size, rng), rng, arguments.budget)

    run(*WORKLOADS["Baseline: ordinary strings"], 1000)
    print(f"The tokenizer's first quote is ready in {run(prose, QUOTE, 1000)[0]:.2f} s.\n")
    rows = []
    for name, (write, item) in WORKLOADS.items():
        run(write, item, 1000)
        row = {"Source and quote": name}
        for size in arguments.sizes:
            ready, steps = zip(
                *(run(write, item, size) for _ in range(arguments.rounds)), strict=True
            )
            step = median(map(mean, steps))
            row[f"{size:,} characters"] = f"{1000 * median(ready):,.0f}; {1000 * step:.1f}"
        rows.append(row)
    print_table(rows, "Milliseconds until ready; milliseconds a step.")


if __name__ == "__main__":
    script.run()
