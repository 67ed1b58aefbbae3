"""Who steps the runtime: the caller of a single job, or a thread that serves many callers."""

from __future__ import annotations

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from constrained_gen.kernels.attention.cache import BLOCK_SIZE
from constrained_gen.models.memory import cache_memory
from constrained_gen.models.threads import end_openmp_team, paused
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.runtime import Limits, Runtime
from constrained_gen.runtime.sequence import Sequence


class Job:
    """The sequences of one call. A wait ends when one has finished or a streamed one has grown."""

    def __init__(self, sequences: list[Sequence]):
        self.sequences, self.remaining = sequences, len(sequences)
        self.runtime: Runtime | None = None  # once it has been submitted
        self.step: Callable[[], None] | None = None  # set if `wait` itself is to step the runtime
        self._finished: deque[Sequence] = deque()
        self._news = threading.Event()
        self._wake: Callable[[], object] | None = None
        for sequence in sequences:
            sequence.on_progress = self._note

    def wait(self) -> None:
        if not self.remaining:
            return
        while self.step and not self._news.is_set():
            self.step()
        with paused():  # a processor in stock `generate` may be the caller
            self._news.wait()
        self._news.clear()

    async def await_news(self) -> None:
        if not self.remaining:
            return
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(news.set)
        if not self._news.is_set():
            await news.wait()
        self._wake = None
        self._news.clear()

    def take_finished(self) -> Iterator[Sequence]:
        """Those that have ended since the last call. Raises what the runtime failed with."""
        while self._finished:
            sequence = self._finished.popleft()
            self.remaining -= 1
            if sequence.exception:
                raise sequence.exception
            yield sequence

    def close(self) -> None:
        """Cancel what is left."""
        for sequence in self.sequences if self.remaining else ():
            sequence.is_cancelled = True
        if self.remaining and (runtime := self.runtime):
            runtime.note_cancelled()
        self.runtime = self.step = None

    def _note(self, sequence: Sequence) -> None:
        if sequence.is_finished:
            self._finished.append(sequence)
        if not self._news.is_set():
            self._news.set()
            if wake := self._wake:
                with suppress(RuntimeError):  # its event loop has closed
                    wake()


Submit = Callable[[Job], None]


def run_inline(job: Job, runner: ModelRunner, tokenizer: Any, limits: Limits) -> None:
    """Gives the job a runtime of its own, which steps on the caller's thread, inside `wait`."""
    runtime = Runtime(runner, tokenizer, limits, job.sequences)
    runtime.add(job.sequences)
    job.runtime, job.step = runtime, runtime.step


class _Submission(NamedTuple):
    job: Job
    runner: ModelRunner
    salt: bytes


class BackgroundDriver:
    """Steps one runtime on a thread of its own, for the jobs of any number of callers.

    A `salt` identifies the model's weights. Only jobs with the same one share passes and prefixes.
    With `expects_others`, steps are kept short also for a lone job, as another may come any time.
    """

    def __init__(self, tokenizer: Any, limits: Limits):
        self.runtime: Runtime | None = None
        self.expects_others = False
        self._tokenizer, self._limits = tokenizer, limits
        self._pending: deque[_Submission] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="constrained_gen")
        self._is_closed = False

    def submit(self, job: Job, runner: ModelRunner, salt: bytes) -> None:
        if runner.device.type == "cpu":
            end_openmp_team()
        self._pending.append(_Submission(job, runner, salt))
        self._thread.submit(self._work)

    @property
    def is_serving(self) -> bool:
        """Whether some caller still waits for a sequence."""
        if (runtime := self.runtime) is None:
            return False
        return any(not one.is_cancelled for one in list(runtime.scheduler.running))

    def cache_tokens(self, runner: ModelRunner) -> float:
        """About as many tokens as the cache holds, or will hold once it is made."""
        if (runtime := self.runtime) and runtime.can_switch(runner):
            return runtime.cache.size.blocks[0] * BLOCK_SIZE
        memory = cache_memory(runner.device, self._limits.max_memory)
        most = math.inf if self._limits.max_memory else runner.config.cache_tokens
        return min(memory // max(sum(runner.layout.block_bytes), 1) * BLOCK_SIZE, most)

    def release(self) -> None:
        """Free the cache, once the jobs under way are over."""
        self._thread.submit(setattr, self, "runtime", None)

    def close(self) -> None:
        """Jobs under way raise."""
        self._is_closed = True
        self.release()
        self._thread.shutdown()

    def _work(self) -> None:
        while self._pending or not (self.runtime is None or self.runtime.is_idle):
            while self._pending and self._can_join(self._pending[0]):
                self._join(self._pending.popleft())
            if self.runtime and self._is_closed:
                self.runtime.fail(RuntimeError("The LLM was closed during this request."))
            elif self.runtime:
                self.runtime.step()
        if self.runtime and self.runtime.runner.device.type == "cpu":
            end_openmp_team()

    def _can_join(self, new: _Submission) -> bool:
        runtime = self.runtime
        if runtime is None or runtime.is_idle:
            return True
        return runtime.runner is new.runner and runtime.scheduler.blocks.salt == new.salt

    def _join(self, new: _Submission) -> None:
        job, runner, salt = new
        if self.runtime and not self.runtime.can_switch(runner):
            self.runtime = None
        try:
            self.runtime = self.runtime or Runtime(runner, self._tokenizer, self._limits)
        except Exception as error:  # no memory for the cache, say
            for sequence in job.sequences:
                sequence.fail(error)
            return
        self.runtime.switch(runner, salt)
        job.runtime = self.runtime
        self.runtime.add(job.sequences, self.expects_others)
