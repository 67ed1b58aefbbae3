"""`constrained-gen generate`: one prompt, one result on stdout."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

import constrained_gen as cg
from constrained_gen.cli.loading import add_options, build_constraint, load_model, load_tokenizer

# A terminal would obey these.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer one prompt under a constraint")
    add_options(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="text, or - to read stdin")
    parser.set_defaults(run=run, fail=parser.error)


def run(args: argparse.Namespace) -> int:
    # `--choice yes no PROMPT` hands the prompt to --choice.
    if args.prompt is None and args.choice and len(args.choice) > 2:
        args.prompt = args.choice.pop()
    if args.prompt is None:
        args.fail("the following arguments are required: PROMPT")
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt

    # The constraint comes before the weights, so that a mistake in it shows at once.
    tokenizer = load_tokenizer(args)
    constraint = build_constraint(args, tokenizer)
    model = load_model(args)

    options = {"max_new_tokens": args.max_new_tokens}
    if sys.stdout.isatty():
        result = _show(cg.stream(model, tokenizer, prompt, constraint, **options))
    else:
        result = cg.generate(model, tokenizer, prompt, constraint, **options)
        if not result.error:
            print(result.text)
    if result.error:
        raise cg.Incomplete(f"{result.error} Raise --max-new-tokens.")
    if result.finish == "closed":
        print("constrained-gen: cut short to fit --max-new-tokens", file=sys.stderr)
    return 0


def _show(results: Iterator[cg.Result]) -> cg.Result:
    """Print the text as it grows, and return the last result."""
    shown = 0
    try:
        for result in results:
            print(_CONTROL.sub(_escaped, result.text[shown:]), end="", flush=True)
            shown = len(result.text)
    finally:
        print()
    return result


def _escaped(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
