"""`constrained-gen batch`: a file of prompts in, a file with an answer for each out."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from constrained_gen.batch import fingerprint, job, old_jobs
from constrained_gen.batch.task import Task
from constrained_gen.batch.writing.output import Output, locked
from constrained_gen.batch.writing.tables import Layout
from constrained_gen.cli import loading
from constrained_gen.cli.printing import say
from constrained_gen.integrations.ray import Pool, connected, on_ray
from constrained_gen.models.pretrained import Checkpoint
from constrained_gen.tables import documents
from constrained_gen.tables.documents import Documents
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table

_FAILED, _CLOSED = 3, 4


def run(args: argparse.Namespace) -> int:
    args.input = Path(args.input)
    if args.workers and args.ray is None:
        args.fail("--workers needs --ray")
    if args.output.exists() and args.input.exists() and args.output.samefile(args.input):
        args.fail("--output is the input file; choose another name")

    # The slow steps come last, so that a mistake shows at once.
    with locked(args.output) as output:
        files, journal = _documents(args, output), output.journal
        digest = fingerprint.of_documents(files) if files else fingerprint.of_input(args.input)
        table = _table(args, files, output, digest)
        tokenizer = loading.load_tokenizer(args)
        task, identity = _task(args, tokenizer, output, digest)
        if output.starts_over(identity, args.retry_failed):  # with today's defaults
            table = _table(args, files, output, digest)
            task, identity = _task(args, tokenizer, output, digest)
        loading.note_idle_seed(task, samples_by_default=False)
        layout = _layout(task, table, output)
        output.resume(identity, table, args.retry_failed)
        retried, start = journal.failed.copy() if args.retry_failed else [], journal.rows
        if 0 < start < table.count:
            say(f"resuming at row {start:,} of {table.count:,}")
        if left := table.count - start + len(retried):
            rows = partial(table.rows, start, set(retried))
            try:
                with _answers(args, rows, left, tokenizer, task) as batches:
                    job.write(batches, journal, retried, table.count, layout.schema is not None)
            except KeyboardInterrupt:
                say(f"stopped at row {journal.rows:,}; the same command resumes")
                raise
        output.finish(layout)
    return _summarise(output)


def _documents(args: argparse.Namespace, output: Output) -> dict[str, Path]:
    """Empty if the input is a table."""
    may_be = args.documents or output.format.finds_documents
    files = documents.find(args.input, args.output, args.documents) if may_be else {}
    if not files and args.output.resolve().is_relative_to(args.input.resolve()):
        args.fail(
            "--output is inside the input, and would be read as a part; choose another folder"
        )
    if files and args.column is not None:
        args.fail("--column does not apply to documents, which are read whole; leave it out")
    if files and args.task == "generate" and args.template is None:
        say("each document is a prompt as it stands; to fill in a schema, pass --task extract")
    return files


def _table(args: argparse.Namespace, files: dict[str, Path], output: Output, digest: str) -> Table:
    def read(options: ReadOptions) -> Table:
        chosen = {name: getattr(args, name) for name in ("encoding", "sheet", "header_line")}
        options = options._replace(**chosen)
        return (
            Documents(files, prompter, options) if files else Table(args.input, prompter, options)
        )

    prompter = Prompter("text" if files else args.column, args.template)
    given = {"input": digest, "--encoding": args.encoding}
    table = output.read_input(read, given, args.retry_failed)
    if table.encoding and not (args.encoding or table.encoding.startswith("utf")):
        say(f"{args.input} is not UTF-8; reading it as {table.encoding}. Else pass --encoding.")
    if not output.format.writes_tables and output.path.suffix.lower() in (".csv", ".parquet"):
        say(f"{output.path} was begun as JSON Lines by an older release, and stays so")
    return table


def _task(
    args: argparse.Namespace, tokenizer: Any, output: Output, digest: str
) -> tuple[Task, dict[str, Any]]:
    """And the job's fingerprint."""
    parts = partial(_fingerprint, args, output.format)

    def is_stored(task: Task) -> bool:
        return not {"constraint", "--examples"} & {*output.changes(parts(task))}

    task = old_jobs.task(output.format, partial(loading.build_task, args, tokenizer), is_stored)
    model = fingerprint.of_model(args.model, args.revision or None)
    return task, {"input": digest, "model": model} | parts(task)


def _layout(task: Task, table: Table, output: Output) -> Layout:
    return Layout(
        schema=task.json_schema(),
        has_confidence="logprobs" in task.settings,
        has_reasoning=task.specs()[1] is not None or "reason_first" in task.settings,
        options=tuple(task.constraint) if task.kind == "rank" else (),
        is_input_typed=table.is_typed,
        parquet=table.parquet if output.format.copies_parquet else None,
        has_documents=isinstance(table, Documents),
        has_review=bool(task.profile and task.profile.max_error),
    )


def _fingerprint(args: argparse.Namespace, form: old_jobs.Format, task: Task) -> dict[str, Any]:
    """A default is None, so that it equals a setting that an older job did not store."""
    spec, thinking = task.specs()
    is_default_order = (args.task, args.key_order) == ("generate", form.key_order)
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
        "--locale": args.locale,
        "--temperature": args.temperature or None,
        "--seed": (args.temperature and args.seed) or None,
        "--key-order": None if is_default_order else args.key_order,
        "--thinking": thinking and [thinking.start, thinking.end, thinking.max_tokens],
        "--reason-first": args.reason_first,
        "--examples": args.examples and fingerprint.of_value(task.examples),
        "--profile": args.profile and fingerprint.of_value(json.loads(args.profile.read_bytes())),
        "--confidence": task.settings.get("logprobs"),
        "--dtype": args.dtype,
    }


@contextmanager
def _answers(
    args: argparse.Namespace, rows: job.Rows, count: int, tokenizer: Any, task: Task
) -> Iterator[Iterator[job.Answered]]:
    if args.ray is None:
        from constrained_gen.batch.worker import Worker

        worker = Worker(loading.load_model(args), tokenizer, task, args.batch_size)
        yield job.in_process(rows(), worker, args.batch_size)
    else:
        checkpoint = Checkpoint(args.model, args.revision)
        device = None if args.device == "auto" else args.device
        pool = Pool(checkpoint, args.workers, device, args.batch_size, args.dtype)
        with connected(args.ray, args.workers):
            yield on_ray(rows, count, task, pool, loading.own_modules, args.ray == "local")


def _summarise(output: Output) -> int:
    journal = output.journal
    complete, closed, failed = (journal.finishes[one] for one in ("complete", "closed", "failed"))
    say(
        f"{journal.rows:,} row{'s' * (journal.rows != 1)} in {output.path}: {complete:,} complete, "
        f"{closed:,} closed by the budget, {failed:,} failed"
    )
    return _FAILED if failed else _CLOSED if closed else 0
