"""Running native code that recurses deeply. Overflowing the stack would kill the process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_BYTES = 255 << 20  # Windows takes no more; pages that are never touched cost nothing
_sizing = threading.Lock()


def on_large_stack(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        # The size is a setting of the process, so it holds only while this thread starts.
        with _sizing:
            before = threading.stack_size(_BYTES)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(before)
        return future.result()
