"""`constrained-gen rank`: one prompt, and each option's probability on stdout."""

from __future__ import annotations

import argparse
from typing import Any

import constrained_gen as cg
from constrained_gen.cli import loading, tasks


def register(commands: Any) -> None:
    parser = commands.add_parser("rank", help="give the probability of each option, best first")
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="text, or - to read stdin")
    tasks.add_options(parser, "rank")
    loading.add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    prompt = tasks.text_of(args, "prompt")
    tokenizer = loading.load_tokenizer(args)
    task = tasks.build(args, tokenizer)
    model = loading.load_model(args)
    for option, probability in cg.rank(model, tokenizer, task.prompt(prompt), task.constraint):
        print(f"{probability:.4f}\t{option}")
    return 0
