"""A task under way, and its answer in the shape that the public functions return."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar

from tqdm import tqdm
from transformers.utils import logging

from constrained_gen.engine.events import Events, Generation, Output, awaited, waited

T = TypeVar("T")

_BAR_DELAY = 2  # seconds


class Call:
    """`single`: whether the caller gave one prompt, and not a list."""

    def __init__(self, generation: Generation, single: bool):
        self.generation, self._single = generation, single
        self._outputs: dict[int, Output] = {}
        self._shown: list[tuple[str, str | None, str]] | None = None

    def answer(self) -> Any:
        self._outputs = gathered(self.generation.events, self.generation.size)
        return self._shaped()

    async def answer_async(self) -> Any:
        async with aclosing(awaited(self.generation.events)) as progress:
            async for outputs in progress:
                self._outputs |= outputs
        return self._shaped()

    def answers(self) -> Generator[Any, None, None]:
        """The answer as far as it has come, whenever that changes. The last is the final one."""
        with closing(waited(self.generation.events)) as progress:
            for outputs in progress:
                yield from self._if_changed(outputs)
        yield from self._if_changed({})

    async def answers_async(self) -> AsyncGenerator[Any, None]:
        async with aclosing(awaited(self.generation.events)) as progress:
            async for outputs in progress:
                for answer in self._if_changed(outputs):
                    yield answer
        for answer in self._if_changed({}):
            yield answer

    def _if_changed(self, outputs: dict[int, Output]) -> Iterator[Any]:
        generation, before = self.generation, self._shown
        if before is None:
            for at in range(generation.size):
                request = generation.requests[at // generation.copies]
                self._outputs[at] = outputs.get(at) or Output(request, generation.initial(at))
        self._outputs |= outputs
        self._shown = [(one.text, one.reasoning, one.finish) for _, one in self._outputs.values()]
        if self._shown != before:
            yield self._shaped()

    def _shaped(self) -> Any:
        """A Result for each prompt, or with several outputs per prompt a list of them."""
        size, copies = self.generation.size, self.generation.copies
        results: list[Any] = [self._outputs[at].result for at in range(size)]
        if copies > 1:
            results = [results[at : at + copies] for at in range(0, size, copies)]
        return results[0] if self._single else results


def gathered(events: Events[T], count: int) -> dict[int, T]:
    """Waits for all `count` outputs. A long call shows its progress on a terminal."""
    found: dict[int, T] = {}
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    with closing(waited(events)) as progress:
        if not (count > 1 and is_terminal and logging.is_progress_bar_enabled()):
            return {at: one for outputs in progress for at, one in outputs.items()}
        with tqdm(total=count, unit="row", delay=_BAR_DELAY, leave=False, smoothing=0) as bar:
            for outputs in progress:
                found |= outputs
                bar.update(len(outputs))
    return found
