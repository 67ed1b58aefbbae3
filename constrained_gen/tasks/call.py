"""A task under way, and its answer in the shape that the public functions return."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar

from tqdm import tqdm
from transformers.utils import logging

from constrained_gen.engine.events import Events, Generation, awaited, mapped, waited
from constrained_gen.engine.result import Result

T = TypeVar("T")

_BAR_DELAY = 2  # seconds


class Call:
    """`count` prompts with `copies` results each. `single`: whether one was given, and no list."""

    def __init__(self, events: Events[Result], count: int, copies: int, single: bool):
        self.events, self._size, self._copies, self._single = events, count * copies, copies, single
        self._results: dict[int, Result] = {}

    def answer(self) -> Any:
        self._results = gathered(self.events, self._size)
        return self._shaped()

    async def answer_async(self) -> Any:
        async with aclosing(awaited(self.events)) as progress:
            async for results in progress:
                self._results |= results
        return self._shaped()

    def _shaped(self) -> Any:
        """A Result for each prompt, or with several outputs per prompt a list of them."""
        size, copies = self._size, self._copies
        results: list[Any] = [self._results[at] for at in range(size)]
        if copies > 1:
            results = [results[at : at + copies] for at in range(0, size, copies)]
        return results[0] if self._single else results


class GenerationCall(Call):
    """One that can also be streamed."""

    def __init__(self, generation: Generation, single: bool):
        events = mapped(generation.events, lambda _, output: output.result)
        super().__init__(events, len(generation.requests), generation.copies, single)
        self._initial = generation.initial
        self._shown: list[tuple[str, str | None, str]] | None = None

    def answers(self) -> Generator[Any, None, None]:
        """The answer as far as it has come, whenever that changes. The last is the final one."""
        with closing(waited(self.events)) as progress:
            for outputs in progress:
                yield from self._if_changed(outputs)
        yield from self._if_changed({})

    async def answers_async(self) -> AsyncGenerator[Any, None]:
        async with aclosing(awaited(self.events)) as progress:
            async for outputs in progress:
                for answer in self._if_changed(outputs):
                    yield answer
        for answer in self._if_changed({}):
            yield answer

    def _if_changed(self, results: dict[int, Result]) -> Iterator[Any]:
        if (before := self._shown) is None:
            self._results = {at: results.get(at) or self._initial(at) for at in range(self._size)}
        self._results |= results
        self._shown = [(one.text, one.reasoning, one.finish) for one in self._results.values()]
        if self._shown != before:
            yield self._shaped()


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
