"""Spawned workers that take one request after another. The server kills one at the time limit.

They keep the server's priority: on Windows, a lower one would starve while the model runs.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, Full, Queue

import psutil

from constrained_gen.server.sandbox.base import Outcome, Passed, Sandbox, Source, Target
from constrained_gen.server.sandbox.process import end_process, receive_target, send, start_process

_IDLE_WORKERS = 2  # so that one slow schema delays no other
_WAIT_SECONDS = 0.25  # for a busy worker, before a request starts another
_POLL_SECONDS = 0.05
_GROWTH = 2  # a worker is replaced at this multiple of its first memory
_WALL_TIME = 30  # a worker ends itself at this multiple of the time limit, by the clock
_READY = b"constrained_gen: ready\n"


class SpawnSandbox(Sandbox):
    """A worker ends when the last reference to it is dropped."""

    at_once = 16

    def __init__(self, target: Target, seconds: float):
        super().__init__(target, seconds)
        self._idle: Queue[_Worker] = Queue(_IDLE_WORKERS)
        self._next_in_line = threading.Lock()  # or a burst of quick schemas would start many
        self._starter = ThreadPoolExecutor(1, thread_name_prefix="constrained_gen_spawn")

    def start(self) -> None:
        for _ in range(_IDLE_WORKERS):
            self._add_worker(self._idle)

    def close(self) -> None:
        self._idle = Queue(_IDLE_WORKERS)  # busy workers go back to the old one

    def _outcomes(self, sources: Sequence[Source], is_wanted: Callable[[], bool]) -> list[Outcome]:
        idle = self._idle
        try:
            with self._next_in_line:
                if not is_wanted():
                    return []
                while not (worker := idle.get(timeout=_WAIT_SECONDS)).is_reusable():
                    self._starter.submit(self._add_worker, idle)
        except Empty:
            worker = _Worker(self._target, self._seconds)
        outcomes = worker.outcomes(sources, is_wanted)
        if worker.is_reusable():
            with suppress(Full):
                idle.put_nowait(worker)
        else:
            self._starter.submit(self._add_worker, idle)
        return outcomes

    def _add_worker(self, idle: Queue[_Worker]) -> None:
        if idle is self._idle and not idle.full():
            with suppress(Full):
                idle.put_nowait(_Worker(self._target, self._seconds))


class _Worker:
    def __init__(self, target: Target, seconds: float):
        process = start_process(_serve, stdout=subprocess.PIPE)
        weakref.finalize(self, end_process, process)
        assert process.stdout
        self._requests, self._replies, self._seconds = process.stdin, process.stdout, seconds
        send(self._requests, (target, seconds))
        send(self._requests, os.getpid())
        if not any(line.endswith(_READY) for line in self._replies):  # imports may print
            raise OSError("The process that compiles schemas ended as it started.")
        # In a virtual environment on Windows, `process` is only a launcher of the interpreter.
        self._process = psutil.Process(pickle.load(self._replies))
        self._memory_limit = _GROWTH * self._process.memory_info().rss
        self._has_ended = False

    def is_reusable(self) -> bool:
        with suppress(psutil.Error):
            # A process that has ended and is not yet reaped has no memory.
            return not self._has_ended and 0 < self._process.memory_info().rss < self._memory_limit
        return False

    def outcomes(self, sources: Sequence[Source], is_wanted: Callable[[], bool]) -> list[Outcome]:
        send(self._requests, sources)
        start = pickle.load(self._replies)  # from here on, a silent end is the schema's doing
        is_done = threading.Event()
        limits = start + self._seconds, is_wanted, is_done
        watchdog = threading.Thread(target=self._watch, args=limits)
        watchdog.start()
        outcomes: list[Outcome] = []
        try:
            while (outcome := pickle.load(self._replies)) is not None:
                outcomes.append(outcome)
        except (EOFError, pickle.UnpicklingError):
            self._has_ended = True
        finally:
            is_done.set()
            watchdog.join()
        return outcomes

    def _watch(
        self, deadline: float, is_wanted: Callable[[], bool], is_done: threading.Event
    ) -> None:
        with suppress(psutil.Error):
            while not is_done.wait(_POLL_SECONDS):
                if _cpu_seconds(self._process) > deadline or not is_wanted():
                    self._has_ended = True
                    self._process.kill()
                    return


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _serve() -> None:
    """A worker."""
    with open(os.dup(1), "wb") as replies, open(os.devnull, "wb") as null, suppress(EOFError):
        os.dup2(null.fileno(), 1)  # or a stray print would corrupt a reply
        target, seconds = receive_target()
        server = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_after, args=(server,), daemon=True).start()
        replies.write(_READY)
        send(replies, os.getpid())
        first: dict[Source, Outcome] = {}
        while True:
            sources = pickle.load(sys.stdin.buffer)
            # This timer needs no GIL, so it ends native code that has outlived the server.
            timeout = min(_WALL_TIME * seconds, threading.TIMEOUT_MAX / 2)
            faulthandler.dump_traceback_later(timeout, exit=True, file=null)
            send(replies, _cpu_seconds(psutil.Process()))
            # A schema that an earlier request left in the caches is charged what it took then.
            earlier = {one: first[one] for one in sources if one in first}
            for source, outcome in zip(sources, target.outcomes(sources), strict=False):
                if isinstance(outcome, Passed):
                    first.setdefault(source, outcome)
                send(replies, earlier.pop(source, outcome))
            faulthandler.cancel_dump_traceback_later()
            send(replies, None)


def _exit_after(server: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(server).wait()
    os._exit(1)
