"""Any `prefix_allowed_tokens_fn`, limited to the ids that the model has logits for."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor

from constrained_gen.errors import DeadEnd
from constrained_gen.hf.call_stack import ensemble_weight
from constrained_gen.hf.refusals import refuse_ensemble
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import pack, words
from constrained_gen.masks.ids import name_ids, read_ids
from constrained_gen.masks.scores import check_step
from constrained_gen.vocabulary import head_width

PrefixFunction = Callable[[int, torch.Tensor], Any]


class AllowedTokens(LogitsProcessor):
    """A logits processor that allows only the ids that `fn(batch_id, input_ids)` returns.

    Ids that the scores do not have are dropped, with one warning. If none is left, the row gets
    `fallback_token_id`, and without one `DeadEnd` is raised. `num_beams` is the number of rows per
    prompt, so it is `num_return_sequences` when sampling.
    """

    supports_continuous_batching = False

    def __init__(
        self, fn: PrefixFunction, num_beams: int = 1, *, fallback_token_id: int | None = None
    ):
        self._filter = _IdFilter(fn, fallback_token_id)
        self._num_beams = _integer("num_beams", num_beams, at_least=1)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        check_step(input_ids, scores)
        rows, width = scores.shape
        if rows % self._num_beams:
            raise ValueError(
                f"AllowedTokens has num_beams={self._num_beams}, but the batch has {rows} rows. "
                "Give it the same num_beams as generate."
            )
        mask = host_mask(rows, words(width), scores.device)
        packed = mask.numpy()
        for row in range(rows):
            ids = self._filter.allowed(row // self._num_beams, input_ids[row], width, row)
            packed[row] = pack(ids, width)
        return apply_mask(scores, mask)


def clamp(
    fn: PrefixFunction, model: Any, *, fallback_token_id: int | None = None
) -> Callable[[int, torch.Tensor], torch.Tensor]:
    """`fn` without the ids that `model` has no logit for, to pass as `prefix_allowed_tokens_fn`.

    Warns once when it drops an id. If none is left, it allows `fallback_token_id`, and without one
    raises `DeadEnd`.
    """
    return _Clamped(_IdFilter(fn, fallback_token_id), model)


class _Clamped:
    def __init__(self, id_filter: _IdFilter, model: Any):
        id_filter.check_fallback(head_width(model))
        self._filter = id_filter
        self._model = model

    def __call__(self, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
        # Read each time, since `resize_token_embeddings` may have replaced the head.
        ids = self._filter.allowed(batch_id, input_ids, head_width(self._model), batch_id)
        # A CPU tensor indexes scores on any device, and far faster than a list does.
        return torch.from_numpy(ids.copy())


class _IdFilter:
    """Calls the function and keeps the ids below a width."""

    def __init__(self, fn: PrefixFunction, fallback: int | None):
        if not callable(fn):
            raise TypeError(
                f"Expected a function of (batch_id, input_ids), got {type(fn).__name__}. "
                "For a fixed set, pass lambda batch_id, input_ids: ids."
            )
        self._fn = fn
        self._fallback = None if fallback is None else _integer("fallback_token_id", fallback, 0)
        self._warned = False

    def allowed(
        self, batch_id: int, input_ids: torch.Tensor, width: int, row: int
    ) -> NDArray[np.int64]:
        self.check_fallback(width)
        if row == 0:
            refuse_ensemble(ensemble_weight())
        returned = self._fn(batch_id, input_ids)
        try:
            ids = read_ids(returned)
        except TypeError as error:
            raise TypeError(f"The function's result for row {row} is unusable. {error}") from None
        inside = (ids >= 0) & (ids < width)
        if ids.size and inside.all():
            return ids
        kept, dropped = ids[inside], ids[~inside]
        if not kept.size:
            if self._fallback is None:
                raise _dead_end(row, batch_id, dropped, width)
            kept = np.array([self._fallback], dtype=np.int64)
        if dropped.size and not self._warned:
            self._warned = True
            warnings.warn(
                f"Dropped the allowed token ids {name_ids(dropped)}: the model has logits for ids "
                f"0 to {width - 1} only, so it cannot emit them.",
                stacklevel=3,
            )
        return kept

    def check_fallback(self, width: int) -> None:
        if self._fallback is not None and self._fallback >= width:
            raise ValueError(
                f"fallback_token_id={self._fallback} is not among the model's {width} logits. "
                "Choose an id that it can emit, such as EOS."
            )


def _dead_end(row: int, batch_id: int, dropped: NDArray[np.int64], width: int) -> DeadEnd:
    where = f"row {row}" if row == batch_id else f"row {row} (batch_id {batch_id})"
    returned = "no ids"
    if dropped.size:
        returned = f"only {name_ids(dropped)}, and the model has ids 0 to {width - 1}"
    return DeadEnd(
        f"No token is left for {where}: the function returned {returned}. "
        "Allow an id in range, or pass fallback_token_id=."
    )


def _integer(name: str, value: Any, at_least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be one integer, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    return operator.index(value)
