"""Starting a Python process that holds the vocabulary's tables, from both of its sides.

`multiprocessing` would import the user's `__main__` in it.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from constrained_gen.errors import ConstraintError
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.server.sandbox.base import Target

_WARM_UP = JsonSpec(
    '{"type": "object", "properties": {"a": {"type": "number"}, "b": {"format": "date-time"}}}'
)


def start_process(
    main: Callable[[], None], stdout: int | None = None, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Its arguments are `pass_fds`, and it waits for a target and a time limit on stdin."""
    code = f"from {main.__module__} import {main.__name__} as main; main()"
    path = os.pathsep.join(map(str, sys.path))
    windows_flags = ("CREATE_NEW_PROCESS_GROUP", "CREATE_NO_WINDOW")
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, pass_fds)],
        stdin=subprocess.PIPE,
        stdout=stdout,
        pass_fds=pass_fds,
        # A process with threads cannot safely fork.
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        # Ctrl-C is for the server, which lets requests end. Each system ignores one of the two.
        start_new_session=True,
        creationflags=sum(getattr(subprocess, name, 0) for name in windows_flags),
    )


def end_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes, which may hold unsent bytes
        pass


def send(pipe: IO[bytes] | None, value: object) -> None:
    assert pipe
    pickle.dump(value, pipe)
    pipe.flush()


def receive_target() -> tuple[Target, float]:
    """In the new process. It builds the tables now, so that no schema is charged for them."""
    target, seconds = pickle.load(sys.stdin.buffer)
    warnings.simplefilter("ignore")
    with suppress(ConstraintError):  # the tokenizer may have no braces
        target.compile(_WARM_UP).min_tokens()
    return target, seconds
