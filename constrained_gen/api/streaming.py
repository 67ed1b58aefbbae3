"""Results while they are being written."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from constrained_gen.api.generation import Steps, fast_steps, new_request
from constrained_gen.api.output_processor import OutputProcessor
from constrained_gen.api.request import stock_rows
from constrained_gen.chat.prompts import Prompt
from constrained_gen.hf.streamer import TurnTakingStreamer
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
    request = new_request(model, tokenizer, prompts, constraint, guard_kernels, kwargs)
    if (request.settings.value("num_beams") or 1) > 1:
        raise ValueError(
            "Beam search changes its mind about text that is already written, so it cannot be "
            "streamed. Pass num_beams=1, or use generate()."
        )
    if kwargs.get("streamer") is not None:
        raise TypeError("stream() is the streamer. Leave streamer= out, or use generate().")
    if not request.constraints:
        return (nothing for nothing in [list[Any]()])
    collector = OutputProcessor(request, None)
    steps = fast_steps(request, fast, collector.finished)
    if isinstance(steps, str):
        count = len(request.constraints) * (request.settings.value("num_return_sequences") or 1)
        streamer = TurnTakingStreamer(count, OutputProcessor(request, steps).results)
        device = input_device(model).type
        return _without_repeats(streamer.answers(partial(stock_rows, request), device))
    return _without_repeats(_fast(collector, steps))


def _fast(collector: OutputProcessor, steps: Steps) -> Stream:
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
