"""Prompts in, parsed values out, with nothing kept between calls."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from constrained_gen.api.executor import Executor
from constrained_gen.api.waiting import answers, run_with_bar
from constrained_gen.chat.prompts import Prompt


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """Generate under a constraint, and return a `Result`, or a list of them for a list of prompts.

    `constraint` is a `Constraint`, anything that `json_schema` takes, or a list with one of these
    or None per prompt. With `num_return_sequences` above 1, each prompt gets a list of Results.
    Keywords of `json_schema` apply to schemas, `chat_template_kwargs` go to the chat template,
    `seed` fixes what is sampled, and the others mean what they do to `model.generate`.
    With a processor for `tokenizer`, messages may hold media, or `images` and `audio` give them.
    `guard_kernels=False` skips `kernels.guard(model)`. `fast=False` always runs `model.generate`.
    `max_memory` limits the KV cache.
    """
    executor = Executor(model, tokenizer, max_memory)
    call = executor.prepare(prompts, constraint, False, guard_kernels, fast, **kwargs)
    run_with_bar(call.steps, call.size)
    return call.answer()


def stream(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """As `generate`, but yield its answer as far as it has come, and last the answer itself.

    Unfinished rows have `finish="partial"`. The model runs only while the next answer is awaited.
    """
    executor = Executor(model, tokenizer, max_memory)
    return answers(executor.prepare(prompts, constraint, True, guard_kernels, fast, **kwargs))
