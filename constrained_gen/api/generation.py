"""Prompts in, parsed values out."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint, compiled_of
from constrained_gen.api.output_processor import OutputProcessor
from constrained_gen.api.request import SCHEMA_KEYWORDS, Request, built_already, stock_rows
from constrained_gen.chat.prompts import Prompt, split
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.settings import Settings
from constrained_gen.models import support as coverage
from constrained_gen.runtime.drafts import Drafting
from constrained_gen.runtime.loop import Finished, decode
from constrained_gen.runtime.preparing import prepare
from constrained_gen.vocabulary import Vocabulary, encoder, head_width, stops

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
    request = new_request(model, tokenizer, prompts, constraint, guard_kernels, kwargs)
    if not request.constraints:
        return []
    collector = OutputProcessor(request, None)
    steps = fast_steps(request, fast, collector.finished)
    if isinstance(steps, str):
        return OutputProcessor(request, steps).results(stock_rows(request))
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
    return decode(model, input_ids, mask, call.tracker.states, policy, drafting, finished)


def new_request(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    guard_kernels: bool,
    kwargs: dict[str, Any],
) -> Request:
    listed, single = split(prompts)
    options = {name: kwargs.pop(name) for name in SCHEMA_KEYWORDS if name in kwargs}
    settings, sources = Settings(model, kwargs), _per_prompt(constraint, len(listed))
    if options and listed and all(one is None or isinstance(one, Constraint) for one in sources):
        raise built_already(options)

    def compile_one(source: Any) -> CompiledConstraint | None:
        if source is not None and not isinstance(source, Constraint):
            eos = stops(tokenizer, model, settings.given("eos_token_id")).eos
            source = json_schema(source, tokenizer, model=model, eos_token_id=eos, **options)
        return None if source is None else compiled_of(source)

    distinct = {id(source): source for source in sources}
    compiled = {key: compile_one(source) for key, source in distinct.items()}
    constraints = [compiled[id(source)] for source in sources]
    return Request(settings, tokenizer, listed, constraints, single, guard_kernels)


def _per_prompt(constraint: Any, count: int) -> list[Any]:
    if not isinstance(constraint, list | tuple):
        return [constraint] * count
    if len(constraint) != count:
        raise ValueError(
            f"There are {len(constraint)} constraints for {count} prompts. Give one for all, or "
            "one per prompt. For a choice between strings, use choice(options, tokenizer)."
        )
    return list(constraint)
