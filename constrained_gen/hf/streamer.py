"""Stock `generate` as a generator. It cannot pause, so it runs on a thread that takes turns."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
Rows = list[list[int]]


class _Abandoned(Exception):
    """Ends `generate` when the caller has closed the generator."""


class TurnTakingStreamer(Generic[T]):
    """A transformers streamer that blocks `generate` after each step, until more is asked for.

    `parse` gets the new tokens of `count` rows, and whether they are final. It runs on the thread
    of `generate`, since the processor's state is local to that thread.
    """

    def __init__(self, count: int, parse: Callable[[Rows, bool], T]):
        self._count, self._parse = count, parse
        self._rows: Rows | None = None
        self._answers: queue.SimpleQueue[tuple[T | BaseException, bool]] = queue.SimpleQueue()
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def __deepcopy__(self, memo: Any) -> TurnTakingStreamer[T]:
        return self  # PEFT copies the keywords of `generate`

    def answers(self, generate: Callable[..., Rows], device: str) -> Generator[T, None, None]:
        """After each step of `generate(streamer=self)`, what `parse` makes of the rows."""
        # Autocast is set per thread.
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casting else None
        thread = threading.Thread(target=self._run, args=(generate, device, dtype), daemon=True)
        thread.start()
        try:
            last = False
            while not last:
                answer, last = self._answers.get()
                if isinstance(answer, BaseException):
                    raise answer
                yield answer
                self._go_on.put(True)
        finally:
            self._go_on.put(False)
            if thread is not threading.current_thread():
                thread.join()

    def put(self, tokens: torch.Tensor) -> None:
        if self._rows is None:  # the prompts come first, not always once per row
            self._rows = [[] for _ in range(self._count)]
            return
        for row, new in zip(self._rows, tokens.reshape(self._count, -1).tolist(), strict=True):
            row += new
        self._answers.put((self._parse(self._rows, False), False))
        if not self._go_on.get():
            raise _Abandoned

    def end(self) -> None:
        pass

    def _run(self, generate: Callable[..., Rows], device: str, dtype: torch.dtype | None) -> None:
        answer: Any
        try:
            with torch.autocast(device if dtype else "cpu", dtype, enabled=dtype is not None):
                answer = self._parse(generate(streamer=self), True)
        except _Abandoned:
            return
        except BaseException as error:
            answer = error
        self._answers.put((answer, True))
