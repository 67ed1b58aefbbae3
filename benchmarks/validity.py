"""Is every output valid and complete? Adversarial walks through real masks, at tight budgets.

    python -m benchmarks.validity maskbench.jsonl.xz

Exits with 1 if an output is invalid or truncated, or a walk raises.
"""

import collections
import re
import sys
import warnings

import torch
from transformers import AutoTokenizer

import constrained_gen as cg
from benchmarks.harness.judge import fault, read_cases
from benchmarks.harness.options import CASES, SMOL_TOKENIZER, Script, count, option
from benchmarks.harness.report import print_table
from benchmarks.harness.walks import STRATEGIES, Walker

SLACK = (0, 3, 12, 40)  # tokens above min_tokens; each schema gets one walk of each
FAILURES = ("invalid", "truncated", "raised")
OUTCOMES = ("compiled", "refused", "no completion", "not walked", "valid", "unjudged", *FAILURES)
script = Script(__doc__)


@script.main(
    CASES,
    SMOL_TOKENIZER,
    count("--stride", 1, "take every nth schema"),
    option("--offset", "begin with this schema", type=int, default=0),
    option("--only", "a regex for the names to take", default=""),
    count("--longest", 200, "skip larger min_tokens"),
)
def main(arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    walker = Walker(tokenizer, seed=arguments.offset)
    counts = collections.Counter()
    for case in read_cases(arguments.cases)[arguments.offset :: arguments.stride]:
        print(case["name"], dict(counts), file=sys.stderr)
        if re.search(arguments.only, case["name"]):
            for verdict, detail in try_schema(case["schema"], tokenizer, walker, arguments.longest):
                counts[verdict] += 1
                if detail:
                    print(f"{verdict}: {case['name']}: {detail}", flush=True)
    print_table([{"Outcome": verdict, "Count": f"{counts[verdict]:,}"} for verdict in OUTCOMES])
    return any(counts[verdict] for verdict in FAILURES)


def try_schema(schema, tokenizer, walker, longest):
    pick = walker.random.choice
    options = {
        "whitespace": str(pick(["flexible", "flexible", "single_line", "compact"])),
        "key_order": str(pick(["required", "declared", "any"])),
    }
    try:
        constraint = cg.json_schema(schema, tokenizer, **options)
    except cg.ConstraintError:
        yield "refused", None
        return
    yield "compiled", None
    try:
        least = constraint.min_tokens
    except cg.ConstraintError as error:
        yield "no completion", str(error)
        return
    if least > longest:  # thousands of required tokens take minutes a walk
        yield "not walked", None
        return
    for slack in SLACK:
        strategy, budget = str(pick(list(STRATEGIES))), least + slack
        try:
            ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
        except Exception as error:
            yield "raised", f"{options} {error!r}"
            continue
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if ids[-1] != walker.eos:
            yield "truncated", f"{options} {text[-200:]!r}"
            continue
        try:
            problem = fault(schema, text)
        except Exception as error:  # jsonschema cannot read every schema
            yield "unjudged", repr(error)[:200]
            continue
        yield ("invalid", f"{problem} {text[:300]!r}") if problem else ("valid", None)


if __name__ == "__main__":
    script.run()
