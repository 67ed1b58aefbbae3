"""Prompts in, parsed values out."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from constrained_gen.api.collecting import Collector
from constrained_gen.api.prompts import Prompt
from constrained_gen.api.request import Request
from constrained_gen.decoding import coverage
from constrained_gen.decoding.drafts import Drafting
from constrained_gen.decoding.loop import Finished, decode
from constrained_gen.decoding.preparing import prepare
from constrained_gen.errors import ConstraintError
from constrained_gen.vocabulary import Vocabulary, encoder, head_width

Steps = Generator[list[list[int]], None, None]


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    **kwargs: Any,
) -> Any:
    """Generate under a constraint, and return a `Result`, or a list of them for a list of prompts.

    `constraint` is a `Constraint`, anything that `json_schema` takes, or a list with one of these
    or None per prompt. With `num_return_sequences` above 1, each prompt gets a list of Results.
    Keywords of `json_schema` apply to schemas, `chat_template_kwargs` go to the chat template, and
    the others mean what they do to `model.generate`.
    With a processor for `tokenizer`, messages may hold images, or `images` gives them per prompt.
    `guard_kernels=False` skips `kernels.guard(model)`. `fast=False` always runs `model.generate`.
    """
    request = Request(model, tokenizer, prompts, constraint, guard_kernels, kwargs)
    if not request.constraints:
        return []
    collector = Collector(request, None)
    steps = fast_steps(request, fast, collector.finished)
    if isinstance(steps, str):
        return Collector(request, steps).results(stock_rows(request))
    return collector.results(deque(steps, maxlen=1)[0])


def fast_steps(request: Request, wanted: bool, finished: Finished) -> Steps | str:
    """Our own loop, not yet started; or the reason why it does not cover this call."""
    model = request.model
    if not wanted:
        return "fast=False"
    reason = coverage.of_arguments(request.kwargs, request.settings.value) or coverage.of_model(
        model
    )
    prepared = reason or prepare(model, request.arguments(), request.ends.eos, request.budget)
    if isinstance(prepared, str):
        return prepared
    input_ids, mask, policy = prepared
    width = head_width(model)
    call = request.processor._begin(input_ids, width)
    drafting = Drafting(Vocabulary.of(request.tokenizer), encoder(request.tokenizer), width)
    return decode(model, input_ids, mask, call, policy, drafting, finished)


def stock_rows(request: Request, **more: Any) -> list[list[int]]:
    """Each row's new tokens, from `model.generate`."""
    sequences = request.model.generate(**request.arguments() | more)
    if (call := request.processor._call) is None:
        raise ConstraintError(
            "The model's generate never called its logits processors, so nothing was constrained. "
            "Use one of transformers' own decoding methods."
        )
    rows: list[list[int]] = sequences[:, call.prompt.shape[1] :].tolist()
    return rows
