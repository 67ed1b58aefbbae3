"""One request to the model for a text or a part, and the answer that it serves."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from constrained_gen.engine.result import Result, Usage
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.forms import Form, Forms
from constrained_gen.tasks.extraction.parts import Document, Part
from constrained_gen.tasks.extraction.replies import Reply

_ANSWER_SIZE = 256  # in characters of a batch


@dataclass(eq=False)
class Answer:
    """One result under way."""

    document: Document
    index: int
    forms: Forms
    notation: Notation
    parts: list[Part]
    replies: list[Reply] = field(default_factory=list)
    result: Result | None = None  # the first, or one that was cut short, or one that failed
    usage: Usage = field(default_factory=Usage)

    def note(self, result: Result) -> None:
        def badness(one: Result) -> tuple[bool, bool]:
            return bool(one.error), one.finish != "complete"

        self.result = max(self.result or result, result, key=badness)
        self.usage += result.usage


class Job(NamedTuple):
    """It has an output for each of `answers`."""

    answers: list[Answer]
    part: Part
    form: Form
    most_tokens: int | None = None  # if it may be cut short without harm
    is_passage: bool = False

    @property
    def topic(self) -> object:
        """Equal for jobs that ask for the same keys of the same answer."""
        return self.answers[0], self.form.key, self.form.only

    @property
    def is_part(self) -> bool:
        return self.answers[0].parts != [self.part]


def batches(jobs: list[Job], most_characters: int, most_cached: float) -> Iterator[list[Job]]:
    """The jobs of one part stay together, as they share its prompt.

    `most_cached` counts characters too, but a prefix that neighbours share only once.
    """
    batch, size, shared = list[Job](), 0, 0
    for job in jobs:
        if not batch or job.part is not batch[-1].part:
            if size >= most_characters or size - shared >= most_cached:
                yield batch
                batch, size, shared = [], 0, 0
            if batch and job.form.prompt == batch[-1].form.prompt:
                shared += _common_length(job.part.text, batch[-1].part.text)
            size += len(job.part.text) + job.answers[0].forms.own_characters
        batch.append(job)
        size += _ANSWER_SIZE
    if batch:
        yield batch


def _common_length(text: str, other: str) -> int:
    return bisect_left(range(len(text)), True, key=lambda at: not other.startswith(text[: at + 1]))
