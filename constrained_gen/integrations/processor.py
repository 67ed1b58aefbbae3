"""Constraints as a transformers logits processor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from transformers import LogitsProcessor

from constrained_gen.engines.contract import Row
from constrained_gen.errors import ConstraintError
from constrained_gen.integrations.call import Call, Calls, to_host
from constrained_gen.integrations.caller import assistant_tokenizer
from constrained_gen.integrations.refusals import refuse_other_tokenizer
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import unpack, words
from constrained_gen.tracking.plan import Plan
from constrained_gen.tracking.tracker import Tracker

PlanForWidth = Callable[[int], Plan]


class ConstraintProcessor(LogitsProcessor):
    """Masks scores by one constraint per prompt. It may be reused, also by several threads."""

    supports_continuous_batching = False

    def __init__(self, constraints: Sequence[PlanForWidth | None], max_new_tokens: int | None):
        self._constraints = list(constraints)
        self._max_new_tokens = max_new_tokens
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._calls = Calls()

    def __copy__(self) -> ConstraintProcessor:
        return ConstraintProcessor(self._constraints, self._max_new_tokens)

    @property
    def _call(self) -> Call | None:
        return self._calls.get()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim != 2 or scores.ndim != 2 or input_ids.shape[0] != scores.shape[0]:
            raise ValueError(
                "Expected input_ids of shape (rows, length) and scores of shape (rows, width), "
                f"got {tuple(input_ids.shape)} and {tuple(scores.shape)}."
            )
        rows, width = scores.shape
        call = self._call
        if call is None or width != call.width or not call.follow(input_ids):
            call = self._begin(input_ids, width)
            call.listen(input_ids)
        mask = host_mask(rows, call.words, scores.device)
        call.tracker.fill(mask.numpy(), partial(best_allowed, scores))
        return apply_mask(scores, mask)

    # transformers inspects it at every step, which takes as long as making a mask.
    __call__.__signature__ = inspect.signature(__call__)  # type: ignore[attr-defined]

    def _begin(self, prompt: torch.Tensor, width: int) -> Call:
        refuse_other_tokenizer(assistant_tokenizer())
        # Beams and return sequences repeat each prompt in place.
        repeats, extra = divmod(len(prompt), len(self._constraints))
        if extra or not repeats:
            raise ConstraintError(
                f"There are {len(self._constraints)} constraints for {len(prompt)} rows. "
                "Give one per prompt, with None for a free one."
            )
        host = to_host(prompt)
        rules, budgets = [], []
        for index, bind in enumerate(self._constraints):
            rows = host[index * repeats : (index + 1) * repeats]
            plans = [bind(width).for_prompt(row) if bind else None for row in rows]
            limit = self._max_new_tokens
            shared = {plan: plan.budget(limit) for plan in set(plans) if plan and limit is not None}
            rules += [plan.rules if plan else None for plan in plans]
            budgets += [shared.get(plan) if plan else None for plan in plans]
        sizes = {entry.ids.words for entry in rules if entry}
        if len({entry.ids.vocabulary.words for entry in rules if entry}) > 1:
            raise ConstraintError("Build the constraints of one batch from the same tokenizer.")
        size = max(sizes, default=words(width))
        return self._calls.begin(Call(host, Tracker(rules, budgets), width, size))

    def _shaped(self, prompt: int, tokens: Sequence[int]) -> bool:
        """Whether the budget shaped `tokens`, an output of the last call for that prompt."""
        budgets = self._call.tracker.budgets if self._call else [None]
        budget = budgets[prompt * len(budgets) // len(self._constraints)]
        return budget is not None and budget.shaped(tokens)


def best_allowed(scores: torch.Tensor, row: int, mask: Row, count: int) -> list[int]:
    ids = unpack(mask)
    values = scores[row].detach().float().cpu().numpy()[ids]
    if count == 1:
        return [int(ids[values.argmax()])]
    top = np.argpartition(-values, min(count, len(ids)) - 1)[:count]
    best: list[int] = ids[top[np.argsort(-values[top], kind="stable")]].tolist()
    return best
