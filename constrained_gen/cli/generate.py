"""`constrained-gen generate`: one prompt, one result on stdout."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import constrained_gen as cg
from constrained_gen.cli.loading import DEFAULT_MODEL, load_model, load_tokenizer


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer one prompt under a constraint")
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--schema", metavar="FILE", help="a JSON or YAML schema")
    kind.add_argument("--regex", metavar="R", help="a pattern that the whole answer matches")
    kind.add_argument(
        "--choice", metavar="OPTION", nargs="+", action="extend", help="the allowed answers"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--device", help="default: cuda when there is one, else cpu")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="default: 512")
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
    tokenizer = load_tokenizer(args.model)
    if args.schema is not None:
        constraint = cg.json_schema(args.schema, tokenizer)
    elif args.regex is not None:
        constraint = cg.regex(args.regex, tokenizer)
    else:
        constraint = cg.choice(args.choice, tokenizer)
    model = load_model(args.model, args.device)

    result = cg.generate(model, tokenizer, prompt, constraint, max_new_tokens=args.max_new_tokens)
    if result.error:
        raise cg.Incomplete(f"{result.error} Raise --max-new-tokens.")
    print(result.text)
    if result.finish == "closed":
        print("constrained-gen: cut short to fit --max-new-tokens", file=sys.stderr)
    return 0
