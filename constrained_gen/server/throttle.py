"""Running a large request's Python work on a thread, without starving the model's thread.

Each torch operation gives up the GIL, and beside a thread that computes, it waits 5 ms to get it
back. A pass then takes seconds. So such a thread must sleep for most of the time.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from constrained_gen.concurrency import on_checkpoint
from constrained_gen.tasks.collector import rare_collections

T = TypeVar("T")

_SLICE = 0.02  # seconds
_SHARE = 0.25  # of the time, for all large requests together, while others have work


class Throttle:
    def __init__(self, threads: int):
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="constrained_gen_large")
        self._lock, self._urgent = threading.Lock(), 0
        self._next_slice = 0.0  # when it may begin

    @contextmanager
    def urgent(self) -> Iterator[None]:
        """On the event loop, around work that throttled work must make way for."""
        self._urgent += 1
        try:
            yield
        finally:
            self._urgent -= 1

    def pause_for(self, seconds: float) -> float:
        """How long to sleep before working for so long."""
        return seconds * (1 / _SHARE - 1) if self._urgent else 0

    async def run_on_thread(self, work: Callable[[], T], is_large: bool) -> T:
        """As `run`, for work that may block even for a small request."""
        if is_large:
            return await self.run(work, is_large)
        with self.urgent():
            return await asyncio.to_thread(work)

    async def run(self, work: Callable[[], T], is_large: bool) -> T:
        """In slices on a thread if it is large, or else at once on the event loop."""
        if not is_large:
            return work()
        return await asyncio.wrap_future(self._threads.submit(self.in_slices, work))

    def in_slices(self, work: Callable[[], T]) -> T:
        """On the caller's thread, which may sleep at each `checkpoint`."""
        end, used = time.monotonic() + _SLICE, time.thread_time()

        def pause() -> None:
            nonlocal end, used
            if time.monotonic() < end:
                return
            if time.thread_time() - used > _SLICE / 2:  # or else it has mostly waited
                self._wait_for_slice()
                used = time.thread_time()
            end = time.monotonic() + _SLICE

        token = on_checkpoint.set(pause)
        try:
            with rare_collections():  # a full one stops all threads
                return work()
        finally:
            on_checkpoint.reset(token)

    def _wait_for_slice(self) -> None:
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_slice) + self.pause_for(_SLICE)
            self._next_slice = start + _SLICE
        time.sleep(start - now)
