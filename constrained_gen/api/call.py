"""A call of any kind, as those who wait for it see it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from constrained_gen.api.request import RequestRow
from constrained_gen.api.result import Result
from constrained_gen.runtime.driver import Job

Steps = Generator[Job | list[int], None, None]
"""Each step is a job to wait for, or the outputs that have just ended."""

NEXT_STAGE: list[int] = []
"""A step that says that the one after it may be slow, as it compiles or tokenizes."""


class Results(Protocol):
    def result(self, index: int) -> Result:
        """Outputs are numbered prompt by prompt."""

    def results(self) -> list[Any]:
        """A Result for each prompt, or with several outputs per prompt a list of them."""

    def row(self, index: int) -> RequestRow:
        """What that output is the reply to."""


class Call(NamedTuple):
    """Checked and compiled. Nothing runs until `steps` is iterated."""

    steps: Steps
    outputs: Results
    size: int  # the number of outputs
    single: bool  # whether the caller gave one prompt, and not a list

    def answer(self) -> Any:
        """In the shape that `generate` returns."""
        results = self.outputs.results()
        return results[0] if self.single else results


def grouped(results: Results, size: int, prompts: int) -> list[Any]:
    """`results()`, by way of `result()`."""
    flat, copies = list(map(results.result, range(size))), size // max(prompts, 1)
    return flat if copies <= 1 else [flat[at : at + copies] for at in range(0, size, copies)]


def stage(steps: Steps) -> Steps:
    """The steps of work that others follow, so its outputs are not the caller's."""
    with closing(steps):
        for step in steps:
            yield step if isinstance(step, Job) or step is NEXT_STAGE else []
    yield NEXT_STAGE
