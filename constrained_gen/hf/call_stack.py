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
    """What identifies the call of `generate` under way; None in a decoding loop of the user's.

    Each call makes its own copy of the generation config.
    """
    config = _variable("generate", "generation_config")
    return None if config is None else weakref.ref(config)


def is_same(first: Owner, second: Owner) -> bool:
    return first is second if first is None or second is None else first() is second()


def assistant_tokenizer() -> Any:
    """The draft model's own tokenizer, if the call of `generate` under way was given one."""
    return _variable("_assisted_decoding", "assistant_tokenizer")


def ensemble_weight() -> float | None:
    """The `assistant_ensemble_weight` of the assisted decoding under way, wherever it was set."""
    config = _variable("_assisted_decoding", "generation_config")
    return getattr(config, "assistant_ensemble_weight", None)


def running_model() -> Any:
    """The model whose `generate` is under way, if there is one."""
    return _variable("generate", "self")


def is_healing_tokens() -> bool:
    """Whether `generate` is calling itself to rewrite the last token of a prompt."""
    return any(_frames("heal_tokens"))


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
    loop = "_assisted_decoding" if any(_frames("_assisted_decoding")) else "_sample"
    return _variable(loop, "raw_logits") or ()


def _variable(function: str, name: str) -> Any:
    """A local variable of the outermost call of that method. A draft model's is an inner one."""
    frames = list(_frames(function))
    return frames[-1].f_locals.get(name) if frames else None


def _frames(function: str) -> Iterator[FrameType]:
    """The frames of that method of transformers' models, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == _MODULE:
            yield frame
        frame = frame.f_back
