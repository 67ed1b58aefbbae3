"""From the rows that are left to lines of output."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from constrained_gen.batch.answer import Answer
from constrained_gen.batch.output import Output
from constrained_gen.batch.reading.table import Row

if TYPE_CHECKING:
    from constrained_gen.batch.worker import Worker

# Rows go to the runtime a window at a time. A larger one keeps it fuller, and loses more work when
# the job is killed.
_WINDOW_BATCHES, _DEFAULT_BATCH = 8, 128

Answered = list[tuple[Row, Answer]]


def window_size(batch_size: int | None) -> int:
    return (batch_size or _DEFAULT_BATCH) * _WINDOW_BATCHES


def windows(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while window := list(islice(rows, size)):
        yield window


def in_process(rows: Iterator[Row], worker: Worker, batch_size: int | None) -> Iterator[Answered]:
    for window in windows(rows, window_size(batch_size)):
        for answers in worker.answers([row.prompt for row in window]):
            yield [(window[place], answer) for place, answer in answers.items()]


def write(batches: Iterable[Answered], output: Output, total: int, is_json: bool) -> None:
    """Each row is written as soon as those before it are."""
    waiting: dict[int, dict[str, Any]] = {}
    # A log gets a line now and then, not ten a second. Batches differ in length, so the rate is
    # the mean of the whole run.
    interval = 0.1 if sys.stderr.isatty() else 30
    with tqdm(
        total=total, initial=output.rows, unit="row", mininterval=interval, miniters=1, smoothing=0
    ) as bar:
        for batch in batches:
            waiting.update((row.number, _line(row, answer, is_json)) for row, answer in batch)
            ready: list[dict[str, Any]] = []
            while (number := output.rows + len(ready)) in waiting:
                ready.append(waiting.pop(number))
            if ready:
                output.append(ready)
            bar.update(len(batch))


def _line(row: Row, answer: Answer, is_json: bool) -> dict[str, Any]:
    text, finish, error = Answer.failed(row.error) if row.error else answer
    value = json.loads(text) if is_json and text is not None else text
    line = {"row": row.number, "input": row.cells, "value": value, "finish": finish}
    return line if error is None else line | {"error": error}
