"""Fewer runs of Python's garbage collector while a call blocks.

A large call holds many small objects, and frees them when it ends. By default the collector takes
those for long-lived, and so walks all of torch and transformers, which stops every thread.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 100_000  # new objects that start a collection; Python's own is 700 to 2,000

_lock = threading.Lock()
_calls, _before = 0, 0


@contextmanager
def rare_collections() -> Iterator[None]:
    """The last call to end restores the threshold, unless the program has set another meanwhile."""
    global _calls, _before
    with _lock:
        if not _calls and 0 < (_before := gc.get_threshold()[0]) < _THRESHOLD:
            gc.set_threshold(_THRESHOLD)
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls and gc.get_threshold()[0] == _THRESHOLD:
                gc.set_threshold(_before)
