"""Taking a call through its steps, for callers that block and for callers that await."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any

from tqdm import tqdm
from transformers.utils import logging

from constrained_gen.api.call import NEXT_STAGE, Call, Steps
from constrained_gen.runtime.driver import Job

_BAR_DELAY = 2  # seconds


def ended_outputs(steps: Steps) -> Generator[list[int], None, None]:
    """After each bit of progress, the numbers of the outputs that have ended."""
    with closing(steps):
        for step in steps:
            if isinstance(step, Job):
                step.wait()
            else:
                yield step


async def ended_outputs_async(steps: Steps) -> AsyncGenerator[list[int], None]:
    """Only the runtime's steps are quick enough for the event loop. Stock `generate` is not."""
    is_quick, on_thread = False, None
    try:
        while True:
            if is_quick:
                step = next(steps, None)
            else:
                on_thread = asyncio.ensure_future(asyncio.to_thread(next, steps, None))
                step = await asyncio.shield(on_thread)
            if step is None:
                return
            if isinstance(step, Job):
                is_quick = True
                await step.await_news()
            else:
                is_quick &= step is not NEXT_STAGE
                yield step
    finally:
        if on_thread is None or on_thread.done():
            steps.close()
        else:
            on_thread.add_done_callback(lambda _: steps.close())


async def answer_async(call: Call) -> Any:
    async with aclosing(ended_outputs_async(call.steps)) as progress:
        async for _ in progress:
            pass
    return call.answer()


def run_with_bar(steps: Steps, count: int) -> None:
    """A long call shows its progress on a terminal."""
    shown = count > 1 and logging.is_progress_bar_enabled() and _is_terminal()
    with closing(ended_outputs(steps)) as progress:
        if not shown:
            for _ in progress:
                pass
            return
        with tqdm(total=count, unit="row", delay=_BAR_DELAY, leave=False, smoothing=0) as bar:
            for ended in progress:
                bar.update(len(ended))


def _is_terminal() -> bool:
    return bool(getattr(sys.stderr, "isatty", bool)())


def answers(call: Call) -> Generator[Any, None, None]:
    """The answer as far as it has come, whenever that changes. The last is the final one."""
    changes = _Changes(call)
    with closing(ended_outputs(call.steps)) as progress:
        for _ in progress:
            yield from changes.new()
    yield from changes.new()


async def answers_async(call: Call) -> AsyncGenerator[Any, None]:
    changes = _Changes(call)
    async with aclosing(ended_outputs_async(call.steps)) as progress:
        async for _ in progress:
            for answer in changes.new():
                yield answer
    for answer in changes.new():
        yield answer


class _Changes:
    def __init__(self, call: Call):
        self._call, self._last = call, None

    def new(self) -> list[Any]:
        answer, before = self._call.answer(), self._last
        self._last = _visible(answer)
        return [] if self._last == before else [answer]


def _visible(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(_visible, answer))
    return answer.text, answer.reasoning, answer.finish
