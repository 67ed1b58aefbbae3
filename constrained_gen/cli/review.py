"""`constrained-gen review`: a job's output in, a page out."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from typing import Any

from constrained_gen.batch import fingerprint
from constrained_gen.batch.writing.journal import Line
from constrained_gen.batch.writing.output import stored_job
from constrained_gen.chat import building
from constrained_gen.cli import loading
from constrained_gen.cli.printing import say
from constrained_gen.review_page import page
from constrained_gen.schema.specs import RegexSpec, Spec
from constrained_gen.tables.documents import COLUMNS
from constrained_gen.tables.table import Prompter
from constrained_gen.tasks.extraction.schemas import schema_of_answers


def run(args: argparse.Namespace) -> int:
    job, journal = stored_job(args.input)
    spec: Spec
    if args.schema is None:
        spec = RegexSpec(args.regex) if args.choice is None else building.choice_spec(args.choice)
    else:
        spec = building.schema_spec(loading.load_schema(args.schema))
    if fingerprint.of_constraint(spec) != job["constraint"]:
        say(f"{args.input} was made with another schema, or by an older release; check the fields")
    documents = [_document(line, job) for line in journal.lines()]
    if not documents:
        raise ValueError(f"{args.input} has no rows yet. Run its job first.")
    page.write(args.output, documents, schema_of_answers(spec))
    say(f"wrote {args.output}; open it in a browser")
    return 0


def _document(line: Line, job: dict[str, Any]) -> page.Document:
    cells, text = line["input"], None
    is_file = tuple(cells) == COLUMNS
    prompter = Prompter(job.get("--column") or ("text" if is_file else None), job.get("--template"))
    with suppress(ValueError):  # the row failed for that
        text = prompter.prompt(cells)
    text = text if isinstance(text, str | None) else json.dumps(text, ensure_ascii=False)
    name = cells["file"] if is_file else f"Row {line['row']}"
    answer = json.dumps(line["value"], ensure_ascii=False)
    return page.of_answer(name, text, answer, line.get("fields", {}), line.get("error"))
