"""`constrained-gen extract`: one text, and what it says on stdout."""

from __future__ import annotations

import argparse
from typing import Any

import constrained_gen as cg
from constrained_gen.cli import loading, printing, tasks


def register(commands: Any) -> None:
    parser = commands.add_parser("extract", help="fill in a schema from a text; needs no prompt")
    parser.add_argument("text", metavar="TEXT", nargs="?", help="the text, or - to read stdin")
    tasks.add_options(parser, "extract")
    loading.add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    text = tasks.text_of(args, "text")
    tokenizer = loading.load_tokenizer(args)
    task = tasks.build(args, tokenizer)
    tasks.note_idle_seed(task, samples_by_default=False)
    result = cg.extract(loading.load_model(args), tokenizer, text, task.constraint, **task.settings)
    printing.print_result(result, args.schema is not None, args.confidence)
    return 0
