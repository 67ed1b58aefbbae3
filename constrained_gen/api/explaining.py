"""One generation, watched step by step."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from constrained_gen.api import prompts as prompting
from constrained_gen.api.collecting import Collector
from constrained_gen.api.explanation import Explanation, Kind, Token
from constrained_gen.api.generation import stock_rows
from constrained_gen.api.prompts import Prompt
from constrained_gen.api.request import Request
from constrained_gen.engines.contract import Row
from constrained_gen.integrations.processor import ConstraintProcessor
from constrained_gen.masks.bits import unpack
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.tracker import history_key
from constrained_gen.vocabulary import text_tokenizer

if TYPE_CHECKING:
    from constrained_gen.api.constraint import Constraint


def explain(
    constraint: Constraint, model: Any, tokenizer: Any, prompt: Prompt, **kwargs: Any
) -> Explanation:
    """Generate as `generate` does, with its keywords, and say what decided each token."""
    if not prompting.split(prompt)[1]:
        raise TypeError("explain() takes one prompt. Call it once for each.")
    if kwargs.pop("fast", False):
        raise ValueError("explain() always runs model.generate. Leave out fast=True.")
    guard_kernels = kwargs.pop("guard_kernels", True)
    request = Request(model, tokenizer, prompt, constraint, guard_kernels, kwargs)
    if (request.settings.value("num_return_sequences") or 1) > 1:
        raise ValueError("explain() follows one output. Pass num_return_sequences=1.")
    observer = _Observer(request.processor)
    processors = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), observer])
    result = Collector(request, "explain").results(stock_rows(request, logits_processor=processors))
    tokens = _tokens(result.token_ids, observer.steps, text_tokenizer(tokenizer))
    return Explanation(result=result, tokens=tuple(tokens))


class _Step(NamedTuple):
    cursor: Cursor
    allowed: Row  # by the constraint, whatever the budget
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
        call = self._processor._call
        assert call is not None
        masks = torch.zeros((len(scores), call.words), dtype=torch.int32, device="cpu").numpy()
        call.tracker.fill(masks)  # given no ranking, it leaves the budget out
        rows = zip(call.tracker.cursors, masks, scores.cpu(), masked.cpu(), strict=True)
        for cursor, mask, before, after in rows:
            if cursor is not None and not cursor.ended:
                banned, ids = after.isneginf(), torch.from_numpy(unpack(mask))
                best = ids[before[ids].argmax()]
                mass = before.double().softmax(0)[banned].sum()  # NaN if all were banned before
                self.steps[history_key(cursor.tokens)] = _Step(
                    cursor.fork(),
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
        data, wanted = _bytes(step.cursor, token), _bytes(step.cursor, step.favourite)
        kind: Kind = "steered" if step.steered else "forced" if _forced(step, token) else "free"
        text = name(token) if data is None else decoder.decode(data, count == len(ids) - 1)
        other = name(step.favourite) if wanted is None else wanted.decode(errors="backslashreplace")
        favourite = None if step.favourite == token else other
        yield Token(id=token, text=text, kind=kind, removed=step.removed, favourite=favourite)


def _bytes(cursor: Cursor, token: int) -> bytes | None:
    """What the token adds to the text here; None for EOS, a special tag or an unknown id."""
    ids = cursor.rules.ids
    if token >= len(ids.is_text) or not ids.is_text[token] or not ids.vocabulary.tokens[token]:
        return None
    return ids.vocabulary.spelling(token, first=not cursor.tokens)


def _forced(step: _Step, token: int) -> bool:
    """Whether the constraint allowed no other text. There are mostly several ways to split it."""
    allowed, data = unpack(step.allowed).tolist(), _bytes(step.cursor, token)
    if data is None or len(allowed) == 1:
        return len(allowed) == 1
    others = (_bytes(step.cursor, other) for other in allowed)
    if not all(
        one is not None and (data.startswith(one) or one.startswith(data)) for one in others
    ):
        return False
    # A shorter token may still lead elsewhere, so each byte must be the only way on.
    vocabulary, matcher = step.cursor.rules.ids.vocabulary, step.cursor.matcher.fork()
    every_byte = vocabulary.byte_ids(bytes(range(256)))
    for byte in vocabulary.byte_ids(data):
        rivals = (other for other in every_byte if other != byte)
        if matcher.accepting or any(map(matcher.advance, rivals)) or not matcher.advance(byte):
            return False
    return True
