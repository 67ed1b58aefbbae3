"""One generation, watched step by step."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessor

from constrained_gen.api.explanation import Explanation, Kind, Token
from constrained_gen.api.output_processor import OutputProcessor
from constrained_gen.api.request import SCHEMA_KEYWORDS, Request, built_already
from constrained_gen.api.stock_run import StockRun
from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.grammar import CompiledConstraint, GrammarState, TokenBitmask
from constrained_gen.hf.batching import BatchPlan
from constrained_gen.hf.processor import ConstraintProcessor, session_of
from constrained_gen.hf.settings import Settings
from constrained_gen.hf.tracker import history_key
from constrained_gen.kernels import guard
from constrained_gen.masks.bits import unpack
from constrained_gen.vocabulary import text_tokenizer


def explain(
    constraint: CompiledConstraint, model: Any, tokenizer: Any, prompt: Prompt, **kwargs: Any
) -> Explanation:
    """Generate as `generate` does, with its keywords, and say what decided each token."""
    if not prompting.split(prompt)[1]:
        raise TypeError("explain() takes one prompt. Call it once for each.")
    if kwargs.pop("fast", False):
        raise ValueError("explain() always runs model.generate. Leave out fast=True.")
    if taken := [name for name in SCHEMA_KEYWORDS if name in kwargs]:
        raise built_already(taken)
    guard_kernels = kwargs.pop("guard_kernels", True)
    request = Request(Settings(model, kwargs), tokenizer, [prompt], [constraint])
    if request.copies > 1:
        raise ValueError("explain() follows one output. Pass num_return_sequences=1.")
    if error := request.rows[0].error:
        raise ValueError(error)
    if guard_kernels:
        guard(model)
    outputs, plan = OutputProcessor(request, "explain"), BatchPlan([0], request.rows[0].budget)
    stock = StockRun(request, outputs)
    observer = _Observer((batch := stock.batch(plan)).processor)
    stock.collect(batch, plan, stock.run(batch, plan, processor=observer))
    result = outputs.result(0)
    tokens = _tokens(result.token_ids, observer.steps, text_tokenizer(tokenizer))
    return Explanation(result=result, tokens=tuple(tokens))


class _Step(NamedTuple):
    state: GrammarState
    allowed: TokenBitmask  # by the constraint, whatever the budget
    removed: float
    favourite: int
    steered: bool


class _Observer(LogitsProcessor):
    """Runs the constraint's processor, and notes what it did to each history.

    Of a history seen twice the later look counts, since drafts come before the model's verdict.
    """

    def __init__(self, processor: ConstraintProcessor):
        self._processor = processor
        self.steps: dict[int, _Step] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masked = self._processor(input_ids, scores)
        call = session_of(self._processor)
        assert call is not None
        masks = torch.zeros((len(scores), call.words), dtype=torch.int32, device="cpu").numpy()
        call.tracker.fill_bitmasks(masks)  # given no ranking, it leaves the budget out
        rows = zip(call.tracker.states, masks, scores.cpu(), masked.cpu(), strict=True)
        for state, mask, before, after in rows:
            if state is not None and not state.is_finished:
                banned, ids = after.isneginf(), torch.from_numpy(unpack(mask))
                best = ids[before[ids].argmax()]
                mass = before.double().softmax(0)[banned].sum()  # NaN if all were banned before
                self.steps[history_key(state.tokens)] = _Step(
                    state.fork(),
                    mask,
                    removed=float(mass.nan_to_num().clamp(max=1)),
                    favourite=int(before.argmax()),
                    steered=bool(banned[best] and before[best].isfinite()),
                )
        return masked


def _tokens(ids: list[int], steps: dict[int, _Step], tokenizer: Any) -> Iterator[Token]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")

    def name(token: int) -> str:
        # A head may be wider than its tokenizer.
        known = tokenizer.convert_ids_to_tokens(token) if token < len(tokenizer) else None
        return str(known or f"<id {token}>")

    for count, token in enumerate(ids):
        step = steps[history_key(ids[:count])]
        data, wanted = step.state.token_bytes(token), step.state.token_bytes(step.favourite)
        forced = not step.steered and step.state.is_forced(token, step.allowed)
        kind: Kind = "steered" if step.steered else "forced" if forced else "free"
        text = name(token) if data is None else decoder.decode(data, count == len(ids) - 1)
        other = name(step.favourite) if wanted is None else wanted.decode(errors="backslashreplace")
        favourite = None if step.favourite == token else other
        yield Token(id=token, text=text, kind=kind, removed=step.removed, favourite=favourite)
