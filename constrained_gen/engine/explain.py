"""One generation, watched step by step."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessor

from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.encoding import EncodedCall
from constrained_gen.engine.explanation import Explanation, Kind, Token
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.output_processor import OutputProcessor
from constrained_gen.engine.request import requests_for
from constrained_gen.engine.stock_path import StockRun
from constrained_gen.grammar import CompiledConstraint, GrammarState, TokenBitmask
from constrained_gen.hf.batching import BatchPlan
from constrained_gen.hf.processor import ConstraintProcessor, session_of
from constrained_gen.hf.tracker import history_key
from constrained_gen.kernels import guard
from constrained_gen.masks.bits import unpack
from constrained_gen.vocabulary import text_tokenizer


def explain(
    constraint: CompiledConstraint, tokenizer: Any, prompt: Prompt, options: GenerationOptions
) -> Explanation:
    if not prompting.split(prompt)[1]:
        raise TypeError("explain() takes one prompt. Call it once for each.")
    if options.fast:
        raise ValueError("explain() always runs model.generate. Leave out fast=True.")
    if options.reason_first or options.settings.copies > 1:
        raise ValueError(
            "explain() follows one output. Pass num_return_sequences=1, and no reason_first."
        )
    options.refuse_schema_keywords()
    call = EncodedCall(requests_for([prompt], [constraint], options), options, tokenizer)
    if failure := call.requests[0].failure:
        raise ValueError(failure.message)
    if options.guard_kernels:
        guard(options.settings.model)
    stock = StockRun(call, OutputProcessor(call, "explain"))
    batch = stock.batch(plan := BatchPlan([0], call.requests[0].budget))
    observer = _Observer(batch.processor)
    result = (
        stock.collect(batch, plan, stock.run(batch, plan, processor=observer)).outputs[0].result
    )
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
