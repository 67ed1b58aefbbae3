"""Which architectures take the fast path, and are their tokens those of stock `generate`?

    python -m benchmarks.census            # all of them; writes docs/models.md
    python -m benchmarks.census gemma2 opt # only these

It exits with 1 on a wrong token, or if under 80% of the architectures that run are fast.
"""

import io
import random
import textwrap
import warnings
from collections import defaultdict
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import constrained_gen as cg
from benchmarks.harness.architectures import EOS, NAMES, WINDOW, small_model
from benchmarks.harness.options import Script, option

LEAST_COVERAGE = 0.8
NEW_TOKENS = 10
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADING = "## Architectures"
script = Script(__doc__)


class Entry(NamedTuple):
    name: str
    path: str  # "fast", "stock", "wrong" or "not built"
    reason: str = ""


@cache
def byte_tokenizer():
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def _text(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=length))


# Two share a prefix that is longer than the window, and one outgrows the window as it decodes.
PROMPTS = [_text(0, 50) + _text(1, 3), _text(0, 50) + _text(2, 26), _text(3, WINDOW - 4)]


def stock_tokens(model):
    """One prompt at a time, so that padding plays no part."""
    found = []
    for prompt in PROMPTS:
        ids = torch.tensor([byte_tokenizer().encode(prompt)], device=model.device)
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "eos_token_id": EOS}
        output = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)
        found.append(output[0, ids.shape[1] :].tolist())
    return found


def our_results(model):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": EOS}
    return cg.generate(model, byte_tokenizer(), PROMPTS, None, **options)


def examine(name, **options):
    try:
        model = cg.kernels.guard(small_model(name, **options))  # fla has no CPU path
        model.generation_config = transformers.GenerationConfig(pad_token_id=0, bos_token_id=0)
        expected = stock_tokens(model)
    except Exception as error:  # each architecture rejects a config in a way of its own
        return Entry(name, "not built", _describe(error))
    try:
        results = our_results(model)
    except Exception as error:
        return Entry(name, "wrong", _describe(error))
    if results[0].path == "stock":
        return Entry(name, "stock", results[0].path_reason)
    if [list(result.token_ids) for result in results] != expected:
        return Entry(name, "wrong", "other tokens than those of stock `generate`")
    return Entry(name, "fast")


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def write_page(entries, summary):
    """The text above the heading is written by hand."""
    fast = [one for one in entries if one.path == "fast"]
    by_reason = defaultdict(list)
    for one in entries:
        if _ran(one) and one.path != "fast":
            by_reason[one.reason if one.path == "stock" else f"WRONG: {one.reason}"].append(one)
    missing = _names(one for one in entries if not _ran(one))
    lines = [
        PAGE.read_text().partition(HEADING)[0] + HEADING,
        f"\n{summary}\n",
        "| Falls back | Reason |",
        "|---|---|",
        *(f"| {_names(some)} | {reason} |" for reason, some in by_reason.items()),
        "\n" + textwrap.fill(f"On the fast path: {_names(fast)}.", 120, break_on_hyphens=False),
        f"\nNot built from a small config, or not run by stock `generate`: {missing}.",
    ]
    PAGE.write_text("\n".join(lines) + "\n")


def _names(entries):
    return ", ".join(f"`{one.name}`" for one in entries)


def _ran(entry):
    return entry.path != "not built"


@script.main(option("names", "model types (default: all)", nargs="*", metavar="ARCHITECTURE"))
def main(arguments):
    names = arguments.names
    if unknown := sorted(set(names) - set(NAMES)):
        script.parser.error(f"transformers has no causal architecture named {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # more only slow such small models down
    entries = []
    for name in names or NAMES:
        with redirect_stdout(io.StringIO()):  # some models print
            entries.append(examine(name))
        print("{:<28}{:<11}{}".format(*entries[-1]), flush=True)
    paths = [entry.path for entry in entries if _ran(entry)]
    fast, wrong = paths.count("fast"), paths.count("wrong")
    coverage = fast / max(len(paths), 1)
    summary = (
        f"Of {len(paths)} architectures that run on transformers {transformers.__version__}, "
        f"{fast} take the fast path ({coverage:.0%}), and {wrong or 'none'} of them "
        f"{'give' if wrong > 1 else 'gives'} a wrong token."
    )
    print(summary)
    if not names:
        write_page(entries, summary)
    return int(wrong > 0 or (not names and coverage < LEAST_COVERAGE))


if __name__ == "__main__":
    script.run()
