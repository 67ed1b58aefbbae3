"""Results while they are being written."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import torch

from constrained_gen.api.collecting import Collector
from constrained_gen.api.generation import Steps, fast_steps, stock_rows
from constrained_gen.api.prompts import Prompt
from constrained_gen.api.request import Request
from constrained_gen.kernels.placement import input_device

Stream = Generator[Any, None, None]


def stream(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    **kwargs: Any,
) -> Stream:
    """As `generate`, but yield its answer as far as it has come, and last the answer itself.

    Unfinished rows have `finish="partial"`. The model runs only while the next answer is awaited.
    """
    request = Request(model, tokenizer, prompts, constraint, guard_kernels, kwargs)
    if (request.settings.value("num_beams") or 1) > 1:
        raise ValueError(
            "Beam search changes its mind about text that is already written, so it cannot be "
            "streamed. Pass num_beams=1, or use generate()."
        )
    if kwargs.get("streamer") is not None:
        raise TypeError("stream() is the streamer. Leave streamer= out, or use generate().")
    if not request.constraints:
        return (nothing for nothing in [list[Any]()])
    collector = Collector(request, None)
    steps = fast_steps(request, fast, collector.finished)
    if isinstance(steps, str):
        return _without_repeats(_Relay(request, steps).results())
    return _without_repeats(_fast(collector, steps))


def _fast(collector: Collector, steps: Steps) -> Stream:
    rows = []
    with closing(steps):
        for rows in steps:
            yield collector.results(rows, final=False)
    yield collector.results(rows)


def _without_repeats(answers: Stream) -> Stream:
    last = None
    with closing(answers):
        for answer in answers:
            if (progress := _progress(answer)) != last:
                last = progress
                yield answer


def _progress(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(_progress, answer))
    return answer.text, answer.reasoning, answer.finish


class _Left(Exception):
    """Unwinds `generate` once nobody listens."""


class _Relay:
    """A streamer. `generate` cannot pause, so it runs on a thread that takes turns with ours."""

    def __init__(self, request: Request, reason: str):
        self._request, self._collector = request, Collector(request, reason)
        self._rows: list[list[int]] | None = None
        self._answers: queue.SimpleQueue[tuple[Any, bool]] = queue.SimpleQueue()
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def results(self) -> Stream:
        device = input_device(self._request.model).type
        # Autocast is set per thread.
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casting else None
        thread = threading.Thread(target=self._run, args=(device, dtype), daemon=True)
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
            copies = self._request.settings.value("num_return_sequences") or 1
            self._rows = [[] for _ in range(copies * len(self._request.constraints))]
            return
        for row, new in zip(self._rows, tokens.reshape(len(self._rows), -1).tolist(), strict=True):
            row += new
        self._answers.put((self._collector.results(self._rows, final=False), False))
        if not self._go_on.get():
            raise _Left

    def end(self) -> None:
        pass

    def _run(self, device: str, dtype: torch.dtype | None) -> None:
        try:
            with torch.autocast(device if dtype else "cpu", dtype, enabled=dtype is not None):
                answer = self._collector.results(stock_rows(self._request, streamer=self))
        except _Left:
            return
        except BaseException as error:
            answer = error
        self._answers.put((answer, True))
