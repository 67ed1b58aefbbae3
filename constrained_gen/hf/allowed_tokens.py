"""Any `prefix_allowed_tokens_fn`, limited to the ids that the model has logits for."""

from __future__ import annotations

import operator
import reprlib
import warnings
from array import array
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor

from constrained_gen.errors import DeadEnd, is_whole_number
from constrained_gen.hf.call_stack import ensemble_weight
from constrained_gen.hf.refusals import refuse_ensemble
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import pack, words
from constrained_gen.masks.scores import check_step
from constrained_gen.vocabulary import head_width

AllowedIdsFunction = Callable[[int, torch.Tensor], Any]
_LARGEST = 2**63 - 1
_NAMED = 8  # ids in a message


class AllowedTokens(LogitsProcessor):
    """A logits processor that allows only the ids that `fn(batch_id, input_ids)` returns.

    Ids that the scores do not have are dropped, with one warning. If none is left, the row gets
    `fallback_token_id`, and without one `DeadEnd` is raised. `num_beams` is the number of rows per
    prompt, so it is `num_return_sequences` when sampling.
    """

    supports_continuous_batching = False

    def __init__(
        self, fn: AllowedIdsFunction, num_beams: int = 1, *, fallback_token_id: int | None = None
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
    fn: AllowedIdsFunction, model: Any, *, fallback_token_id: int | None = None
) -> Callable[[int, torch.Tensor], torch.Tensor]:
    """`fn` without the ids that `model` has no logit for, to pass as `prefix_allowed_tokens_fn`.

    Warns once when it drops an id. If none is left, it allows `fallback_token_id`, and without one
    raises `DeadEnd`.
    """
    id_filter = _IdFilter(fn, fallback_token_id)
    id_filter.check_fallback(head_width(model))
    return partial(_clamped, id_filter, model)  # unlike a closure, it can be pickled


def _clamped(ids: _IdFilter, model: Any, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
    # The width is read each time, since `resize_token_embeddings` may have replaced the head.
    allowed = ids.allowed(batch_id, input_ids, head_width(model), batch_id)
    # A CPU tensor indexes scores on any device, and far faster than a list does.
    return torch.from_numpy(allowed.copy())


class _IdFilter:
    """Calls the function and keeps the ids below a width."""

    def __init__(self, fn: AllowedIdsFunction, fallback: int | None):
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
            warn_of_dropped("allowed token ids", dropped, width, stacklevel=3)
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
        returned = f"only {_name_ids(dropped)}, and the model has ids 0 to {width - 1}"
    return DeadEnd(
        f"No token is left for {where}: the function returned {returned}. "
        "Allow an id in range, or pass fallback_token_id=."
    )


def _integer(name: str, value: Any, at_least: int) -> int:
    if not is_whole_number(value):
        raise TypeError(f"{name} must be one integer, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    return operator.index(value)


def read_ids(given: Any) -> NDArray[np.int64]:
    """A flat array of the ids in `given`, which it may share memory with.

    Booleans are one flag per token, as they are when they index a tensor.
    """
    if isinstance(given, torch.Tensor):
        # NumPy lacks some float types. Any will do, since only an empty float tensor is accepted.
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    if isinstance(given, np.ndarray | np.generic):
        return _from_array(np.asarray(given))
    if isinstance(given, range) and max(map(abs, (given.start, given.stop, given.step))) < 2**62:
        return np.arange(given.start, given.stop, given.step, dtype=np.int64)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return _from_list(given if isinstance(given, list) else list(given))
    if not is_whole_number(given):
        raise _not_ids(reprlib.repr(given))
    # Clamped to 64 bits, since it would otherwise wrap around onto a real token.
    return np.array([max(-_LARGEST, min(operator.index(given), _LARGEST))], dtype=np.int64)


def warn_of_dropped(what: str, ids: NDArray[Any], width: int, stacklevel: int) -> None:
    warnings.warn(
        f"Dropped the {what} {_name_ids(ids)}: the model has logits for ids 0 to {width - 1} only, "
        "so it cannot emit them.",
        stacklevel=stacklevel + 1,
    )


def _name_ids(ids: NDArray[Any]) -> str:
    """The first distinct ids, for a message."""
    distinct = np.unique(ids)
    named = ", ".join(map(str, distinct[:_NAMED].tolist()))
    return named if len(distinct) <= _NAMED else f"{named} and {len(distinct) - _NAMED} more"


def _from_array(given: NDArray[Any]) -> NDArray[np.int64]:
    flat = given.ravel()
    if flat.dtype.kind == "O":
        return _from_list(flat.tolist())
    if flat.dtype.kind == "b":
        if given.ndim == 0 or given.size != max(given.shape):
            raise _not_ids(f"booleans of shape {given.shape}")
        flat = np.flatnonzero(flat)
    elif flat.dtype == np.uint64:
        flat = np.minimum(flat, np.uint64(_LARGEST))
    elif flat.dtype.kind not in "iu" and flat.size:
        raise _not_ids(f"an array of {flat.dtype}")
    return flat.astype(np.int64, copy=False)


def _from_list(given: list[Any]) -> NDArray[np.int64]:
    if given and all(isinstance(item, bool | np.bool_) for item in given):
        return _from_array(np.array(given))
    try:
        # Faster than np.array, and it refuses floats where that would cut them off.
        return np.frombuffer(array("q", given), dtype=np.int64)
    except (TypeError, OverflowError):
        return np.concatenate([read_ids(item) for item in given])


def _not_ids(found: str) -> TypeError:
    return TypeError(
        f"Token ids must be integers in a list, set, array or tensor, but got {found}."
    )
