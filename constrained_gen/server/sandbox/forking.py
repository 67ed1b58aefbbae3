"""A fork server, with a child for each request. The kernel ends a child at the time limit.

A child pauses after each slice of CPU time. Its first slice begins at once, and later ones take
turns, the child with the fewest first. So slow schemas leave the cores to quick ones and the model.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection, Pipe
from queue import PriorityQueue

from constrained_gen.container import usable_cores
from constrained_gen.server.sandbox.base import Outcome, Sandbox, Source, Target
from constrained_gen.server.sandbox.process import end_process, receive_target, send, start_process

assert sys.platform != "win32"  # for mypy

_NICENESS = 5  # the model comes first, and yet a child finishes on a busy machine
_SLICE = 0.03  # seconds of CPU time; most schemas need only one
_PAUSE = b"pause"


class ForkSandbox(Sandbox):
    at_once = 64

    def __init__(self, target: Target, seconds: float, pause_for: Callable[[float], float] | None):
        super().__init__(target, seconds)
        self._pause_for, self._lock = pause_for, threading.RLock()
        self._fork_server: _ForkServer | None = None
        self._paused: PriorityQueue[tuple[int, int, Future[bool], Callable[[], bool]]]
        self._paused = PriorityQueue()
        turns = max(usable_cores() // 2, 1)
        self._turns = ThreadPoolExecutor(turns, thread_name_prefix="constrained_gen_turn")

    def start(self) -> _ForkServer:
        with self._lock:
            if self._fork_server is None or self._fork_server.process.poll() is not None:
                self._fork_server = _ForkServer(self._target, self._seconds)
            return self._fork_server

    def close(self) -> None:
        with self._lock:
            self._fork_server = None

    def _outcomes(self, sources: Sequence[Source], is_wanted: Callable[[], bool]) -> list[Outcome]:
        ours, theirs = Pipe()
        outcomes: list[Outcome] = []

        def run_slice() -> bool:
            """Whether the child has paused. It ends if `ours` is then closed."""
            with suppress(EOFError, ConnectionError):
                if is_wanted():
                    ours.send(None)
                    while isinstance(message := ours.recv(), Outcome):
                        outcomes.append(message)
                    return bool(message == _PAUSE)
            return False

        with ours:
            with theirs, self._lock:
                socket.send_fds(self.start().control, [b"."], [theirs.fileno()])
            ours.send(sources)
            ours.recv()  # it is ready, so from here on a silent end is the schema's doing
            is_paused, slices = run_slice(), 1
            while is_paused and is_wanted():
                turn: Future[bool] = Future()
                self._paused.put((slices, id(turn), turn, run_slice))
                self._turns.submit(self._give_turn)
                is_paused, slices = turn.result(), slices + 1
        return outcomes

    def _give_turn(self) -> None:
        time.sleep(self._pause_for(_SLICE) if self._pause_for else 0)
        *_, turn, run_slice = self._paused.get()
        try:
            turn.set_result(run_slice())
        except Exception as error:
            turn.set_exception(error)


class _ForkServer:
    def __init__(self, target: Target, seconds: float):
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = start_process(_serve, pass_fds=[theirs.fileno()])
        weakref.finalize(self, end_process, self.process)
        weakref.finalize(self, self.control.close)
        send(self.process.stdin, (target, seconds))


def _serve() -> None:
    """The fork server. It ends when the other end of `control` closes, for whatever reason."""
    control = socket.socket(fileno=int(sys.argv[1]))
    target, seconds = receive_target()
    gc.freeze()  # or each child's collector would copy every page
    os.nice(_NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children are reaped by themselves
    while handles := socket.recv_fds(control, 1, 1)[1]:
        with Connection(handles[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _compile_and_report(connection, target, seconds)
                finally:
                    os._exit(0)


def _compile_and_report(connection: Connection, target: Target, seconds: float) -> None:
    def pause(*_: object) -> None:
        try:
            connection.send(_PAUSE)
            connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        signal.setitimer(signal.ITIMER_VIRTUAL, _SLICE)

    sources = connection.recv()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.signal(signal.SIGVTALRM, pause)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    pause()
    for outcome in chain(target.outcomes(sources), [None]):  # sooner than the process's end
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])  # a pause would split it
        connection.send(outcome)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
