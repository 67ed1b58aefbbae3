"""What transformers tells a processor nothing about, read from the call stack."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_MODULE = "transformers.generation.utils"

Owner = weakref.ref[Any] | None


def running_generate() -> Owner:
    """What identifies the call of `generate` under way; None in somebody's own loop.

    Each call makes its own copy of the generation config. A draft model's call is an inner one.
    """
    frames = list(_frames("generate"))
    config = frames[-1].f_locals.get("generation_config") if frames else None
    return None if config is None else weakref.ref(config)


def is_same(first: Owner, second: Owner) -> bool:
    return first is second if first is None or second is None else first() is second()


def assistant_tokenizer() -> Any:
    """The draft model's own tokenizer, if the call of `generate` under way was given one."""
    frames = list(_frames("_assisted_decoding"))
    return frames[-1].f_locals.get("assistant_tokenizer") if frames else None


def ensemble_weight() -> float | None:
    """The `assistant_ensemble_weight` of the assisted decoding under way, wherever it was set."""
    frames = list(_frames("_assisted_decoding"))
    config = frames[-1].f_locals.get("generation_config") if frames else None
    return getattr(config, "assistant_ensemble_weight", None)


def running_model() -> Any:
    """The model whose `generate` is under way, if there is one."""
    frames = list(_frames("generate"))
    return frames[-1].f_locals.get("self") if frames else None


def sampling_criteria(prompt: Any) -> list[Any] | None:
    """The stopping criteria of the greedy or sampling loop under way, if it began with `prompt`.

    `generate` makes that list anew for each call.
    """
    frames = list(_frames("generate"))
    if len(frames) != 1 or not any(_frames("_sample")):
        return None
    variables = frames[0].f_locals
    criteria = variables.get("prepared_stopping_criteria")
    return criteria if variables.get("input_ids") is prompt and isinstance(criteria, list) else None


def recorded_logits() -> tuple[Any, ...]:
    """What the loop under way has kept for `output_logits` so far."""
    frames = [*_frames("_sample"), *_frames("_assisted_decoding")]
    return (frames[-1].f_locals.get("raw_logits") if frames else None) or ()


def _frames(function: str) -> Iterator[FrameType]:
    """The frames of that method of transformers' models, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == _MODULE:
            yield frame
        frame = frame.f_back
