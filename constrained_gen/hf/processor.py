"""Constraints as a transformers logits processor, and as a `prefix_allowed_tokens_fn`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from constrained_gen.errors import ConstraintError, is_whole_number
from constrained_gen.grammar import CompiledConstraint, GrammarState, RowRanking
from constrained_gen.hf.call_stack import running_model
from constrained_gen.hf.refusals import PAGED, PagedRefused, refuse_running_drafts
from constrained_gen.hf.session import GenerateSession, GenerateSessions, Tokens, Tracker, to_host
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import unpack, words
from constrained_gen.masks.scores import best_allowed
from constrained_gen.vocabulary import head_width

_NEVER_APPLIED = (
    "generate_kwargs() was never applied. That is harmless if its call of generate failed or was "
    f"never made. If the call returned, its output is not constrained: {PAGED}"
)


class ConstraintProcessor(transformers.LogitsProcessor):
    """Masks scores by one constraint per prompt. It may be reused, also by several threads."""

    supports_continuous_batching = False
    first_row = 0  # the number that messages give it

    def __init__(
        self, constraints: Sequence[CompiledConstraint | None], max_new_tokens: int | None
    ):
        if max_new_tokens is not None:
            check_budget(constraints, max_new_tokens)
        self._constraints = list(constraints)
        self._max_new_tokens = max_new_tokens
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._sessions = GenerateSessions()

    def __copy__(self) -> ConstraintProcessor:
        return ConstraintProcessor(self._constraints, self._max_new_tokens)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim != 2 or scores.ndim != 2 or input_ids.shape[0] != scores.shape[0]:
            raise ValueError(
                "Expected input_ids of shape (rows, length) and scores of shape (rows, width), "
                f"got {tuple(input_ids.shape)} and {tuple(scores.shape)}."
            )
        rows, width = scores.shape
        session = self._sessions.get()
        if session is None or width != session.width or not session.follow(input_ids):
            session = self._begin(input_ids, width)
            session.start_token_copy(input_ids)
        mask = host_mask(rows, session.words, scores.device)
        session.tracker.fill_bitmasks(mask.numpy(), self._ranking(input_ids, scores))
        return apply_mask(scores, mask)

    # transformers inspects it at every step, which takes as long as making a mask.
    __call__.__signature__ = inspect.signature(__call__)  # type: ignore[attr-defined]

    def _begin(self, prompt: torch.Tensor, width: int) -> GenerateSession:
        refuse_running_drafts()
        # Beams and return sequences repeat each prompt in place.
        repeats, extra = divmod(len(prompt), len(self._constraints))
        if extra or not repeats:
            raise ConstraintError(
                f"There are {len(self._constraints)} constraints for {len(prompt)} rows. "
                "Give one per prompt, with None for a free one."
            )
        host = to_host(prompt)
        states: list[GrammarState | None] = []
        for index, constraint in enumerate(self._constraints):
            rows = host[index * repeats : (index + 1) * repeats]
            new = self._new_states(index, constraint, rows, width) if constraint else None
            states += new or [None] * repeats
        if len({one.vocabulary.words for one in self._constraints if one}) > 1:
            raise ConstraintError("Build the constraints of one batch from the same tokenizer.")
        size = max((state.bitmask_words for state in states if state), default=words(width))
        tracker = Tracker(states, self.first_row)
        return self._sessions.begin(GenerateSession(host, tracker, width, size))

    def _new_states(
        self, index: int, constraint: CompiledConstraint, prompts: Tokens, width: int
    ) -> list[GrammarState]:
        return constraint.new_states(prompts, self._max_new_tokens, width)

    def _ranking(self, input_ids: torch.Tensor, scores: torch.Tensor) -> RowRanking:
        return partial(best_allowed, scores)


def session_of(processor: ConstraintProcessor) -> GenerateSession | None:
    """The call of `generate` that it served last on this thread. No part of the public class."""
    return processor._sessions.get()


def constraints_in(hooks: Iterable[Any]) -> list[CompiledConstraint | None]:
    """Of our processors and prefix functions among `hooks`. None is a prompt that is left free."""
    found: list[CompiledConstraint | None] = []
    for hook in hooks:
        if isinstance(hook, ConstraintProcessor):
            found += hook._constraints
        elif isinstance(hook, PrefixFunction):
            found.append(hook._constraint)
    return found


def check_budget(constraints: Iterable[CompiledConstraint | None], max_new_tokens: Any) -> None:
    if not is_whole_number(max_new_tokens):
        raise TypeError(f"max_new_tokens must be a whole number, got {max_new_tokens!r}.")
    for constraint in set(filter(None, constraints)):
        constraint.check_budget(max_new_tokens)


def generate_kwargs(constraint: CompiledConstraint, max_new_tokens: int) -> dict[str, Any]:
    """The keywords for `model.generate`, with what keeps continuous batching from dropping them.

    In transformers 5, `generate_batch` and the paged cache ignore `logits_processor` silently.
    transformers 4, and a manager's `add_request`, refuse that keyword themselves.
    """
    constraint.check_source()
    is_v4 = transformers.__version__.startswith("4.")
    processor = (ConstraintProcessor if is_v4 else _MustRun)([constraint], max_new_tokens)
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

    _is_unused = False  # until `__init__` has succeeded

    def __init__(self, constraints: Sequence[CompiledConstraint], max_new_tokens: int):
        super().__init__(constraints, max_new_tokens)
        self._is_unused = True

    def _begin(self, prompt: torch.Tensor, width: int) -> GenerateSession:
        self._is_unused = False
        return super()._begin(prompt, width)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self._is_unused = False  # a copy may run instead, as under PEFT
        return ConstraintProcessor, (self._constraints, self._max_new_tokens)

    def __copy__(self) -> ConstraintProcessor:
        self._is_unused = False
        return super().__copy__()

    def __del__(self) -> None:
        if self._is_unused:
            warnings.warn(_NEVER_APPLIED, RuntimeWarning, stacklevel=2)


class PrefixFunction:
    """Returns the allowed ids as a tensor, which transformers indexes far faster than a list."""

    def __init__(self, constraint: CompiledConstraint):
        self._constraint = constraint
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._sessions = GenerateSessions()

    def __call__(self, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
        ids = torch.as_tensor(input_ids)[None]
        # The beams of a prompt share a batch id, so its one state moves between them.
        session = self._sessions.get(batch_id)
        if session is None or not session.follow(ids):
            session = self._sessions.begin(self._begin(batch_id, ids), batch_id)
        mask = np.empty((1, session.words), np.int32)
        session.tracker.fill_bitmasks(mask)
        return torch.from_numpy(unpack(mask[0]))

    def _begin(self, batch_id: int, prompt: torch.Tensor) -> GenerateSession:
        refuse_running_drafts()
        host = to_host(prompt)
        states = self._constraint.new_states(host, None, width := self._width())
        return GenerateSession(host, Tracker(states, batch_id), width, states[0].bitmask_words)

    def _width(self) -> int:
        """A prefix function never sees the scores, and added tokens may lie past the head."""
        constraint = self._constraint
        if constraint.width is not None:
            return constraint.width
        # Tags are added tokens, which only the model can vouch for.
        if constraint.is_structural and (model := running_model()):
            return head_width(model)
        return max(constraint.vocabulary.base_size, max(constraint.stops.eos) + 1)
