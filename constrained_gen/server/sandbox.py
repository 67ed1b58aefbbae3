"""Compiling a client's schemas first in a process that can be killed.

A thread cannot be stopped, and takes the GIL from the model while it runs. So a fork server holds
the vocabulary's tables, and forks a child for each request's schemas. The kernel ends a child that
uses too much CPU time, even inside native code, and all its memory goes with it.
"""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.vocabulary import Stops, Vocabulary

_NICENESS = 5  # the model comes first, and yet a child finishes on a busy machine
_WARM_UP = JsonSpec(
    '{"type": "object", "properties": {"a": {"type": "number"}, "b": {"format": "date-time"}}}'
)


class Target(NamedTuple):
    """What specs are compiled for."""

    vocabulary: Vocabulary
    stops: Stops
    width: int

    def compile(self, spec: Spec) -> CompiledConstraint:
        return compile_constraint(spec, self.vocabulary, "llguidance", self.stops, self.width)


class CompileReport(NamedTuple):
    seconds: list[float]  # of each spec that compiled
    error: str | None = None  # of the spec after those
    timed_out: bool = False


class Sandbox:
    """Any thread may call it. The fork server starts when needed, and ends with this object."""

    def __init__(self, target: Target, seconds: float):
        if not hasattr(os, "fork"):
            raise OSError("The server needs fork(), which this system lacks. On Windows, use WSL.")
        self._target, self._seconds = target, seconds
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

    def run(self, specs: Sequence[Spec]) -> CompileReport:
        ours, theirs = Pipe()
        with ours:
            with theirs, self._lock:
                socket.send_fds(self.start().control, [b"."], [theirs.fileno()])
            ours.send(specs)
            ours.recv()  # it has begun, so from here on a silent end is the schema's doing
            seconds: list[float] = []
            try:
                for _ in specs:
                    if isinstance(outcome := ours.recv(), str):
                        return CompileReport(seconds, outcome)
                    seconds.append(outcome)
            except EOFError:
                limit = f"It did not compile within the limit of {self._seconds:g} s. Simplify it."
                return CompileReport(seconds, limit, timed_out=True)
            return CompileReport(seconds)


class _ForkServer:
    def __init__(self, target: Target, seconds: float):
        path = os.pathsep.join(map(str, sys.path))
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                # A process with threads cannot safely fork.
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the server, which lets requests end
            )
        weakref.finalize(self, _end, self.process, self.control)
        assert self.process.stdin
        with self.process.stdin as pipe:
            pickle.dump((tuple(target), seconds), pipe)


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _serve(control: socket.socket) -> None:
    """The fork server. It ends when the other end of `control` closes, for whatever reason."""
    fields, seconds = pickle.load(sys.stdin.buffer)
    target = Target(*fields)
    warnings.simplefilter("ignore")
    with suppress(ConstraintError):  # the tokenizer may have no braces
        target.compile(_WARM_UP).min_tokens()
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
    for spec in specs:
        start = time.process_time()
        try:
            compiled = target.compile(spec)
            compiled.check_quotes()
            with suppress(ConstraintError):  # some grammars have no known shortest output
                compiled.min_tokens()
        except Exception as error:
            connection.send(str(error) or type(error).__name__)
            return
        connection.send(time.process_time() - start)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
