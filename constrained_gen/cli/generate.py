"""`constrained-gen generate`: one prompt, one result on stdout."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import constrained_gen as cg
from constrained_gen.cli import loading, printing, tasks


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer one prompt under a constraint")
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="text, or - to read stdin")
    tasks.add_options(parser, "generate")
    loading.add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    prompt = tasks.text_of(args, "prompt")
    tokenizer = loading.load_tokenizer(args)
    task = tasks.build(args, tokenizer)
    model = loading.load_model(args)
    tasks.note_idle_seed(task, bool(model.generation_config.do_sample))
    given = model, tokenizer, task.prompt(prompt), task.constraint
    if sys.stdout.isatty() and not args.confidence:
        printing.print_growing(cg.stream(*given, **task.settings))
    else:
        result = cg.generate(*given, **task.settings)
        printing.print_result(result, args.schema is not None, args.confidence)
    return 0
