"""`constrained-gen batch`: a file of prompts in, a line of JSON per row out."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import constrained_gen as cg
from constrained_gen.cli import loading

if TYPE_CHECKING:
    from constrained_gen.batch.job import Answered
    from constrained_gen.batch.output import Output
    from constrained_gen.batch.reading.table import Table

_FAILED, _CLOSED = 3, 4


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer every row of a file; run it again to resume",
        epilog=f"Exit status: 0 every row is complete, 1 the job stopped, {_FAILED} some rows "
        f"failed, {_CLOSED} none failed but some were closed by the budget.",
    )
    add, count = parser.add_argument, loading.positive
    add("input", metavar="INPUT", nargs="?", type=Path, help="JSON Lines, CSV, TSV or Parquet")
    add("--output", metavar="OUT.jsonl", type=Path, required=True, help="one line per row")
    loading.add_options(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--column", metavar="NAME", help="holds the prompts; default: prompt")
    source.add_argument("--template", metavar="TEXT", help="a prompt with {column} in it")
    add("--encoding", metavar="NAME", help="default: UTF-8, UTF-16 or Windows-1252, as found")
    add(
        "--batch-size", metavar="N", type=count, help="rows that run at once; default: all that fit"
    )
    add("--ray", metavar="ADDRESS", nargs="?", const="local", help="default: start a local Ray")
    add("--workers", metavar="N", type=count, help="with --ray; default: one per GPU, or one")
    parser.set_defaults(run=run, fail=parser.error)


def run(args: argparse.Namespace) -> int:
    from constrained_gen.batch import job
    from constrained_gen.batch.output import locked
    from constrained_gen.batch.reading.prompts import Prompter
    from constrained_gen.batch.reading.table import Table

    # `--choice yes no INPUT` hands the file to --choice.
    if args.input is None and args.choice and len(args.choice) > 2:
        args.input = Path(args.choice.pop())
    if args.input is None:
        args.fail("the following arguments are required: INPUT")
    if args.workers and args.ray is None:
        args.fail("--workers needs --ray")
    if args.output.exists() and args.input.exists() and args.output.samefile(args.input):
        args.fail("--output is the input file; choose another name")

    # The slow steps come last, so that a mistake shows at once.
    table = Table(args.input, Prompter(args.column, args.template), args.encoding)
    if table.encoding == "cp1252" and not args.encoding:
        _say(f"{args.input} is not UTF-8; reading it as Windows-1252. Else pass --encoding.")
    with locked(args.output) as output, ExitStack() as stack:
        tokenizer = loading.load_tokenizer(args)
        constraint = loading.build_constraint(args, tokenizer)
        constraint.logits_processor(args.max_new_tokens)  # refuses a budget that is too small
        output.resume(_fingerprint(args, constraint))
        if output.rows < table.count:
            if output.rows:
                _say(f"resuming at row {output.rows:,} of {table.count:,}")
            try:
                batches = _start(args, table, output.rows, tokenizer, constraint, stack)
                job.write(batches, output, table.count, is_json=args.schema is not None)
            except KeyboardInterrupt:
                _say(f"stopped at row {output.rows:,}; the same command resumes")
                raise
    return _summarise(output)


def _fingerprint(args: argparse.Namespace, constraint: cg.Constraint) -> dict[str, Any]:
    from constrained_gen.api.constraint import compiled_of
    from constrained_gen.batch import fingerprint

    return {
        "input": fingerprint.of_file(args.input),
        "constraint": fingerprint.of_constraint(compiled_of(constraint).spec),
        "model": fingerprint.of_model(args.model),
        "--column": args.column,
        "--template": args.template,
        "--encoding": args.encoding,
        "--max-new-tokens": args.max_new_tokens,
    }


def _start(
    args: argparse.Namespace,
    table: Table,
    start: int,
    tokenizer: Any,
    constraint: cg.Constraint,
    stack: ExitStack,
) -> Iterator[Answered]:
    from constrained_gen.batch.job import in_process
    from constrained_gen.batch.worker import Worker

    if args.ray is None:
        model = loading.load_model(args)
        worker = Worker(model, tokenizer, constraint, args.max_new_tokens, args.batch_size)
        return in_process(table.rows(start), worker, args.batch_size)

    from constrained_gen.integrations.ray.cluster import connected
    from constrained_gen.integrations.ray.driver import on_ray

    stack.enter_context(connected(args.ray, args.workers))
    names = ("workers", "device", "batch_size", "max_new_tokens")
    options = {name: getattr(args, name) for name in names}
    return on_ray(table, start, args.model, constraint, args.ray == "local", **options)


def _summarise(output: Output) -> int:
    complete, closed, failed = (output.finishes[one] for one in ("complete", "closed", "failed"))
    _say(
        f"{output.rows:,} row{'s' * (output.rows != 1)} in {output.path}: {complete:,} complete, "
        f"{closed:,} closed by the budget, {failed:,} failed"
    )
    return _FAILED if failed else _CLOSED if closed else 0


def _say(message: str) -> None:
    print(f"constrained-gen: {message}", file=sys.stderr)
