"""The time from a list of tools to a first mask, beside xgrammar's structural tags.

    python -m benchmarks.tools --data maskbench.jsonl.xz

Every round has other tools, from MaskBench's Glaive set while they last. Tables that are built
once per tokenizer are not counted. Exits with 1 if our median is over the target.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

import torch
import xgrammar

import constrained_gen as cg
from benchmarks.harness import documents as sources
from benchmarks.harness.models import load_tokenizer
from benchmarks.harness.report import environment, table

TARGET = 300  # ms


def ours(tokenizer):
    def begin(tools):
        constraint = cg.tool_call(tools, tokenizer, format="hermes")
        processor, ids = constraint.logits_processor(256), [0]

        def step(token=None):
            ids.extend([] if token is None else [token])
            return processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))

        return step

    return begin


def theirs(tokenizer):
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=len(tokenizer))

    def begin(tools):
        items = [
            xgrammar.StructuralTagItem(
                begin=f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": ',
                schema=tool["parameters"],
                end="}\n</tool_call>",
            )
            for tool in tools
        ]
        grammar = xgrammar.GrammarCompiler(info).compile_structural_tag(items, ["<tool_call>"])
        matcher, mask = (
            xgrammar.GrammarMatcher(grammar),
            xgrammar.allocate_token_bitmask(1, len(tokenizer)),
        )

        def step(token=None):
            assert token is None or matcher.accept_token(token)
            matcher.fill_next_token_bitmask(mask)
            scores = torch.zeros(1, len(tokenizer))
            xgrammar.apply_token_bitmask_inplace(scores, mask)
            return scores

        return step

    return begin


def measure(begin, tools, ids):
    """Milliseconds to the first mask, and then through one call."""
    start = time.perf_counter()
    step = begin(tools)
    scores, ready = step(), time.perf_counter()
    for token in ids:
        assert scores[0, token].isfinite()
        scores = step(token)
    return 1000 * (ready - start), 1000 * (time.perf_counter() - ready)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="in MaskBench's layout")
    parser.add_argument("--tools", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5, help="timed, after a small one to warm up")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer()
    libraries = {"constrained_gen": ours(tokenizer), "xgrammar": theirs(tokenizer)}
    times = {name: [] for name in libraries}
    for turn, count in enumerate([3, *[arguments.tools] * arguments.rounds]):
        documents = sources.take(sources.from_file(arguments.data, ["Glaive"], turn), count, set())
        # Rounds may share schemas, which a comment keeps from being found in a cache.
        schemas = ({**json.loads(one.schema), "$comment": str(turn)} for one in documents)
        tools = [
            {"name": f"tool_{turn}_{index}", "parameters": schema}
            for index, schema in enumerate(schemas)
        ]
        body = f'{{"name": "tool_{turn}_0", "arguments": {documents[0].text}}}'
        call = f"<tool_call>\n{body}\n</tool_call>"
        for name, begin in libraries.items():
            times[name].append(
                measure(begin, tools, tokenizer.encode(call, add_special_tokens=False))
            )
    medians = {name: [*map(median, zip(*found[1:], strict=True))] for name, found in times.items()}
    rows = [
        {
            "Library": name,
            "To the first mask, ms": f"{ready:.0f}",
            "A first call, ms": f"{call:.0f}",
        }
        for name, (ready, call) in medians.items()
    ]
    print(f"{environment(torch.device('cpu'), ['llguidance', 'xgrammar'])}\n\n{table(rows)}")
    sys.exit(medians["constrained_gen"][0] > TARGET)


if __name__ == "__main__":
    main()
