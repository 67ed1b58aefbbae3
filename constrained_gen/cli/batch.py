"""`constrained-gen batch`: a file of prompts in, a file with an answer for each out."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from constrained_gen.batch import old_jobs
from constrained_gen.batch.task import Task
from constrained_gen.cli import loading, schemas, tasks
from constrained_gen.cli.printing import say

if TYPE_CHECKING:
    from constrained_gen.batch.job import Answered
    from constrained_gen.batch.reading.table import Row, Table
    from constrained_gen.batch.writing.columns import Layout
    from constrained_gen.batch.writing.output import Output

_FAILED, _CLOSED = 3, 4


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer every row of a file; run it again to resume",
        epilog=f"Exit status: 0 every row is complete, 1 the job stopped, {_FAILED} some rows "
        f"failed, {_CLOSED} none failed but some were closed by the budget.",
    )
    add, count = parser.add_argument, loading.positive
    add("input", metavar="INPUT", nargs="?", help="CSV, TSV, .xlsx, JSON(L), Parquet or its folder")
    add("--output", metavar="OUT", type=Path, required=True, help="a .jsonl, .csv or .parquet file")
    add("--task", choices=tasks.KINDS, help="the command to run on each row; default: generate")
    add("--retry-failed", action="store_true", help="make the failed rows again")

    reading = parser.add_argument_group("input")
    add, source = reading.add_argument, reading.add_mutually_exclusive_group()
    source.add_argument("--column", metavar="NAME", help="holds the prompts; default: prompt")
    source.add_argument("--template", metavar="TEXT", help="a prompt with {column} in it")
    add("--sheet", metavar="NAME", help="default: the one that has the column")
    add("--header-line", metavar="N", type=count, help="default: the first that has the column")
    add("--encoding", metavar="NAME", help="such as cp1251; default: detected")

    tasks.add_options(parser, *tasks.KINDS)
    loading.add_model_options(parser)
    add = parser.add_argument_group("running").add_argument
    add("--batch-size", metavar="N", type=count, help="rows at once; default: all that fit")
    add("--ray", metavar="ADDRESS", nargs="?", const="local", help="default: start a local Ray")
    add("--workers", metavar="N", type=count, help="with --ray; default: one per GPU, or one")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from constrained_gen.batch import job
    from constrained_gen.batch.fingerprint import of_input
    from constrained_gen.batch.writing.output import locked

    args.input = Path(tasks.check(args, "input"))
    if args.workers and args.ray is None:
        args.fail("--workers needs --ray")
    if args.output.exists() and args.input.exists() and args.output.samefile(args.input):
        args.fail("--output is the input file; choose another name")
    if args.output.resolve().is_relative_to(args.input.resolve()):
        args.fail(
            "--output is inside the input, and would be read as a part; choose another folder"
        )

    # The slow steps come last, so that a mistake shows at once.
    with locked(args.output) as output, ExitStack() as stack:
        digest, journal = of_input(args.input), output.journal
        table = _table(args, output, digest)
        tokenizer = loading.load_tokenizer(args)
        task, fingerprint = _task(args, tokenizer, output, digest)
        if output.starts_over(fingerprint, args.retry_failed):  # with today's defaults
            table = _table(args, output, digest)
            task, fingerprint = _task(args, tokenizer, output, digest)
        tasks.note_idle_seed(task, samples_by_default=False)
        layout = _layout(task, table, output)
        output.resume(fingerprint, table, args.retry_failed)
        retried, start = journal.failed.copy() if args.retry_failed else [], journal.rows
        if 0 < start < table.count:
            say(f"resuming at row {start:,} of {table.count:,}")
        if left := table.count - start + len(retried):
            rows = partial(table.rows, start, set(retried))
            try:
                batches = _start(args, rows, left, tokenizer, task, stack)
                job.write(batches, journal, retried, table.count, layout.schema is not None)
            except KeyboardInterrupt:
                say(f"stopped at row {journal.rows:,}; the same command resumes")
                raise
        output.finish(layout)
    return _summarise(output)


def _table(args: argparse.Namespace, output: Output, digest: str) -> Table:
    from constrained_gen.batch.reading.prompts import Prompter
    from constrained_gen.batch.reading.table import Table

    options = {name: getattr(args, name) for name in ("encoding", "sheet", "header_line")}
    read = partial(Table, args.input, Prompter(args.column, args.template), **options)
    given = {"input": digest, "--encoding": args.encoding}
    table = output.read_input(read, given, args.retry_failed)
    if table.encoding and not (args.encoding or table.encoding.startswith("utf")):
        say(f"{args.input} is not UTF-8; reading it as {table.encoding}. Else pass --encoding.")
    if output.version == 1 and output.path.suffix.lower() in (".csv", ".parquet"):
        say(f"{output.path} was begun as JSON Lines by an older release, and stays so")
    return table


def _task(
    args: argparse.Namespace, tokenizer: Any, output: Output, digest: str
) -> tuple[Task, dict[str, Any]]:
    """And the job's fingerprint."""
    from constrained_gen.batch.fingerprint import of_model

    def is_stored(task: Task) -> bool:
        return not {"constraint", "--examples"} & {*output.changes(_fingerprint(args, task))}

    build = partial(tasks.build, args, tokenizer)
    task = old_jobs.task(output.version, build, is_stored) if output.version < 3 else build()
    model = of_model(*([args.model, args.revision] if args.revision else [args.model]))
    return task, {"input": digest, "model": model} | _fingerprint(args, task)


def _layout(task: Task, table: Table, output: Output) -> Layout:
    from constrained_gen.batch.writing.columns import Layout

    return Layout(
        schema=task.json_schema(),
        has_confidence="logprobs" in task.settings,
        has_reasoning=task.specs()[1] is not None or "reason_first" in task.settings,
        options=tuple(task.constraint) if task.kind == "rank" else (),
        is_input_typed=table.is_typed,
        parquet=table.parquet if output.version >= 3 else None,
    )


def _fingerprint(args: argparse.Namespace, task: Task) -> dict[str, Any]:
    """A default is None, which is what a job of version 1 has for the settings that it lacks."""
    from constrained_gen.batch import fingerprint

    spec, thinking = task.specs()
    default_order = old_jobs.KEY_ORDER if task.is_old else tasks.KEY_ORDER
    is_default_order = (args.task, args.key_order) == ("generate", default_order)
    return {
        "constraint": fingerprint.of_constraint(spec),
        "--column": args.column,
        "--template": args.template,
        "--encoding": args.encoding,
        "--max-new-tokens": args.max_new_tokens,
        "--sheet": args.sheet,
        "--header-line": args.header_line,
        "--task": None if args.task == "generate" else args.task,
        "--system": args.system,
        "--temperature": args.temperature or None,
        "--seed": (args.temperature and args.seed) or None,
        "--key-order": None if is_default_order else args.key_order,
        "--thinking": thinking and [thinking.start, thinking.end, thinking.max_tokens],
        "--reason-first": args.reason_first,
        "--examples": args.examples and fingerprint.of_value(task.settings["examples"]),
        "--confidence": task.settings.get("logprobs"),
        "--dtype": args.dtype,
    }


def _start(
    args: argparse.Namespace,
    rows: Callable[[], Iterator[Row]],
    count: int,
    tokenizer: Any,
    task: Task,
    stack: ExitStack,
) -> Iterator[Answered]:
    if args.ray is None:
        from constrained_gen.batch.job import in_process
        from constrained_gen.batch.worker import Worker

        worker = Worker(loading.load_model(args), tokenizer, task, args.batch_size)
        return in_process(rows(), worker, args.batch_size)

    from constrained_gen.integrations.ray.cluster import connected
    from constrained_gen.integrations.ray.driver import on_ray

    stack.enter_context(connected(args.ray, args.workers))
    names = ("model", "revision", "dtype", "workers", "device", "batch_size")
    options = {name: getattr(args, name) for name in names}
    return on_ray(rows, count, task, schemas.own_modules, args.ray == "local", **options)


def _summarise(output: Output) -> int:
    journal = output.journal
    complete, closed, failed = (journal.finishes[one] for one in ("complete", "closed", "failed"))
    say(
        f"{journal.rows:,} row{'s' * (journal.rows != 1)} in {output.path}: {complete:,} complete, "
        f"{closed:,} closed by the budget, {failed:,} failed"
    )
    return _FAILED if failed else _CLOSED if closed else 0
