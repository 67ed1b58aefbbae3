"""From the rows that are left to lines of output."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from constrained_gen.batch.task import Answer
from constrained_gen.batch.writing.journal import Journal
from constrained_gen.tables.table import Row

if TYPE_CHECKING:
    from constrained_gen.batch.worker import Worker

# Rows go to the runtime a window at a time. A larger one keeps it fuller, and loses more work when
# the job is killed. So a slow model gets windows of about a minute.
_WINDOW_BATCHES, _DEFAULT_BATCH = 8, 128
_WINDOW_SECONDS, _LEAST_ROWS = 60, 32

Rows = Callable[[], Iterator[Row]]  # each call reads them anew
Answered = list[tuple[Row, Answer]]


def window_size(batch_size: int | None) -> int:
    return (batch_size or _DEFAULT_BATCH) * _WINDOW_BATCHES


def in_process(rows: Iterator[Row], worker: Worker, batch_size: int | None) -> Iterator[Answered]:
    most = window_size(batch_size)
    least = min(max(_LEAST_ROWS, batch_size or 0), most)
    size = least if worker.is_on_cpu else most
    while window := {row.number: row for row in islice(rows, size)}:
        start = time.monotonic()
        for answers in worker.answers({number: row.prompt for number, row in window.items()}):
            yield [(window[number], answer) for number, answer in answers.items()]
        fitting = int(size * _WINDOW_SECONDS / max(time.monotonic() - start, 1e-3))
        size = min(max(fitting, least), most)


def write(
    batches: Iterable[Answered], journal: Journal, retried: list[int], total: int, is_json: bool
) -> None:
    """Each row is written as soon as those before it are."""
    waiting: dict[int, dict[str, Any]] = {}
    due = chain(retried, count(journal.rows))
    number, done = next(due), journal.rows - len(retried)
    # A log gets a line now and then, not ten a second. Batches differ in length, so the rate is
    # the mean of the whole run.
    interval = 0.1 if sys.stderr.isatty() else 30
    with tqdm(
        total=total, initial=done, unit="row", mininterval=interval, miniters=1, smoothing=0
    ) as bar:
        for batch in batches:
            waiting.update((row.number, _line(row, answer, is_json)) for row, answer in batch)
            ready: list[dict[str, Any]] = []
            while number in waiting:
                ready.append(waiting.pop(number))
                number = next(due)
            journal.add(ready)
            bar.update(len(batch))


def _line(row: Row, answer: Answer, is_json: bool) -> dict[str, Any]:
    answer = Answer.failed(row.error) if row.error else answer
    return {"row": row.number, "input": row.cells, **answer.as_data(is_json)}
