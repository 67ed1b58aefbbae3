"""The keywords for `model.generate`, and what keeps continuous batching from dropping them.

In transformers 5, `generate_batch` and the paged cache ignore `logits_processor` without a word.
transformers 4, and a manager's `add_request`, refuse that keyword themselves.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
import transformers

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.processor import ConstraintProcessor
from constrained_gen.hf.refusals import PAGED, PagedRefused
from constrained_gen.hf.session import GenerateSession


def generate_kwargs(constraint: CompiledConstraint, max_new_tokens: int) -> dict[str, Any]:
    constraint.check_source()
    processor = _MustRun([constraint], max_new_tokens)
    processor.is_unused = True
    kwargs = {
        "logits_processor": transformers.LogitsProcessorList([processor]),
        "max_new_tokens": max_new_tokens,
        "eos_token_id": list(constraint.stops.eos),
    }
    if hasattr(transformers.GenerationConfig(), "continuous_batching_config"):
        kwargs["continuous_batching_config"] = _NoContinuousBatching()
    return kwargs


class _NoContinuousBatching(dict[str, Any]):
    """Takes the place of a `ContinuousBatchingConfig`, and raises when a setting is read.

    `generate` only stores it in its generation config. As an empty dict, it fits that one's JSON.
    """

    def __getattr__(self, name: str) -> Any:
        if name in transformers.ContinuousBatchingConfig.__dataclass_fields__:
            raise PagedRefused(PAGED)
        raise AttributeError(name)


class _MustRun(ConstraintProcessor):
    """Warns if it is freed unused, as a coroutine does that was never awaited.

    A model that has kept a `persistent_manager` reads no config, so nothing else can tell.
    """

    is_unused = False

    def _begin(self, prompt: torch.Tensor, width: int) -> GenerateSession:
        self.is_unused = False
        return super()._begin(prompt, width)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self.is_unused = False  # a copy may run in its place
        return ConstraintProcessor, (self._constraints, self._max_new_tokens)

    def __copy__(self) -> ConstraintProcessor:
        self.is_unused = False
        return super().__copy__()

    def __del__(self) -> None:
        if self.is_unused:
            message = f"generate_kwargs() was never applied. If you did pass it on: {PAGED}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
