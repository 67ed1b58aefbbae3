"""Keeps a CUDA graph's capture apart from the random draws of other threads.

torch 2.11 marks the GPU's default generator for the length of a capture, and a draw on any other
thread then raises. Reading, setting and seeding that generator are safe.

Our sampler takes `exclusive` for each draw. Stock `generate` may draw anywhere in a step: in
sampling, beams, drafts, dropout or a caller's processor. So captures happen between its steps.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LONGEST_WAIT = 0.2  # seconds; a step may be long, or may itself be waiting for our runtime

exclusive = threading.Lock()
_drawing: dict[int, str] = {}  # by thread, the type of device on which it may draw


@contextmanager
def drawing_on(device: torch.device) -> Iterator[None]:
    """While this thread may draw at any time, except inside `paused`."""
    with paused():  # a caller's processor may make a call of its own
        _resume(device.type)
        try:
            yield
        finally:
            _drawing.pop(threading.get_ident(), None)


@contextmanager
def paused() -> Iterator[None]:
    """Lets captures run, and at its end waits for one that is under way.

    An exception does not wait: the garbage collector may close a stream during a capture.
    """
    kind = _drawing.pop(threading.get_ident(), None)
    yield
    if kind:
        _resume(kind)


@contextmanager
def capturing_on(device: torch.device) -> Iterator[bool]:
    """Gives False if another thread stays inside a step; the capture must then be put off."""

    def is_free() -> bool:
        others = _drawing | {threading.get_ident(): ""}
        return device.type not in others.values()

    with exclusive:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not is_free() and time.monotonic() < deadline:
            time.sleep(0.0005)
        yield is_free()


def _resume(kind: str) -> None:
    with exclusive:
        _drawing[threading.get_ident()] = kind
