"""What the engine reports, and how to wait for it.

Work is a generator of events, which leaves the waiting to its caller. So a task is written once,
for callers that block and for callers that await.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from constrained_gen.engine.encoding import EncodedRequest
from constrained_gen.engine.result import Result
from constrained_gen.runtime.driver import Job

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Event(Generic[T]):
    outputs: dict[int, T]
    """Those that have ended, by number. In a stream, also those that have grown."""
    job: Job | None = None
    """What to wait for; the next event then comes at once. Without one, the next may take long."""


Events = Generator[Event[T], None, None]


class Output(NamedTuple):
    request: EncodedRequest
    result: Result


class Generation(NamedTuple):
    """Checked and encoded. Nothing runs until `events` is iterated, and closing it cancels."""

    events: Events[Output]
    requests: list[EncodedRequest]
    copies: int  # the outputs of each request; they are numbered request by request
    initial: Callable[[int], Result]  # an output before its first token, or why it cannot run

    @property
    def size(self) -> int:
        return len(self.requests) * self.copies


def mapped(events: Events[T], change: Callable[[int, T], U]) -> Events[U]:
    with closing(events):
        for event in events:
            yield Event({at: change(at, one) for at, one in event.outputs.items()}, event.job)


def mapped_slowly(events: Events[T], change: Callable[[int, T], U]) -> Events[U]:
    """As `mapped`, for a `change` that may take too long to run on an event loop."""
    with closing(events):
        for event in events:
            if event.outputs:
                yield Event({})
            yield Event({at: change(at, one) for at, one in event.outputs.items()}, event.job)


def collected(events: Events[T]) -> Generator[Event[Any], None, list[T]]:
    """For an earlier stage of a task: its outputs are returned in order, and not reported."""
    outputs: dict[int, T] = {}
    with closing(events):
        for event in events:
            outputs |= event.outputs
            yield Event({}, event.job)
    yield Event({})  # the next stage may compile or tokenize
    return [outputs[number] for number in sorted(outputs)]


def waited(events: Events[T]) -> Generator[dict[int, T], None, None]:
    """The outputs of each event that has any."""
    with closing(events):
        for event in events:
            if event.outputs:
                yield event.outputs
            if event.job:
                event.job.wait()


async def awaited(events: Events[T]) -> AsyncGenerator[dict[int, T], None]:
    """As `waited`. An event that may take long is worked out on a thread."""
    is_quick, on_thread = False, None
    try:
        while True:
            if is_quick:
                event = next(events, None)
            else:
                on_thread = asyncio.ensure_future(asyncio.to_thread(next, events, None))
                event = await asyncio.shield(on_thread)
            if event is None:
                return
            if event.outputs:
                yield event.outputs
            if event.job:
                await event.job.await_news()
            is_quick = event.job is not None
    finally:
        if on_thread is None or on_thread.done():
            events.close()
        else:
            on_thread.add_done_callback(lambda _: events.close())
