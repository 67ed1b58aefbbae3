"""A fork server, with a child for each request. The kernel ends a child at the time limit."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from constrained_gen.schema.specs import Spec
from constrained_gen.server.sandbox.base import Outcome, Sandbox, Target
from constrained_gen.server.sandbox.process import end_process, receive_target, send, start_process

assert sys.platform != "win32"  # for mypy

_NICENESS = 5  # the model comes first, and yet a child finishes on a busy machine


class ForkSandbox(Sandbox):
    def __init__(self, target: Target, seconds: float):
        super().__init__(target, seconds)
        self._lock = threading.RLock()
        self._fork_server: _ForkServer | None = None

    def start(self) -> _ForkServer:
        with self._lock:
            if self._fork_server is None or self._fork_server.process.poll() is not None:
                self._fork_server = _ForkServer(self._target, self._seconds)
            return self._fork_server

    def close(self) -> None:
        with self._lock:
            self._fork_server = None

    def _outcomes(self, specs: Sequence[Spec]) -> list[Outcome]:
        ours, theirs = Pipe()
        outcomes: list[Outcome] = []
        with ours:
            with theirs, self._lock:
                socket.send_fds(self.start().control, [b"."], [theirs.fileno()])
            ours.send(specs)
            ours.recv()  # it has begun, so from here on a silent end is the schema's doing
            with suppress(EOFError):
                while (outcome := ours.recv()) is not None:
                    outcomes.append(outcome)
        return outcomes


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
    specs = connection.recv()
    connection.send(None)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.setitimer(signal.ITIMER_PROF, seconds)
    for outcome in target.outcomes(specs):
        connection.send(outcome)
    connection.send(None)  # sooner than the end of the process
