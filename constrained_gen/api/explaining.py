"""One generation, watched step by step."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from constrained_gen.api import prompts as prompting
from constrained_gen.api.explanation import Explanation, Kind, Token
from constrained_gen.api.generation import generate
from constrained_gen.api.prompts import Prompt
from constrained_gen.api.settings import Settings
from constrained_gen.engines.contract import Row
from constrained_gen.integrations.processor import ConstraintProcessor
from constrained_gen.kernels import guard
from constrained_gen.masks.bits import to_flags, unpack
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
    if (Settings(model, kwargs).value("num_return_sequences") or 1) > 1:
        raise ValueError("explain() follows one output. Pass num_return_sequences=1.")
    if kwargs.pop("guard_kernels", True):
        guard(model)
    observer = _Observer()
    kwargs["logits_processor"] = [*(kwargs.get("logits_processor") or ()), observer]
    watched = _Watched(model, observer)
    result = generate(watched, tokenizer, prompt, constraint, guard_kernels=False, **kwargs)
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

    processor: ConstraintProcessor

    def __init__(self) -> None:
        self.steps: dict[int, _Step] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masked = self.processor(input_ids, scores)
        call = self.processor._call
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


class _Watched:
    """The model, except that the observer takes over the processor that `generate` made.

    So the masks that are explained are the very ones that were applied.
    """

    def __init__(self, model: Any, observer: _Observer):
        self._model, self._observer = model, observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, *, logits_processor: list[Any], **kwargs: Any) -> Any:
        *others, self._observer.processor = logits_processor
        return self._model.generate(logits_processor=LogitsProcessorList(others), **kwargs)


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
    return ids.spelling(token, first=not cursor.tokens)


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
    row = step.allowed[: vocabulary.words].copy()
    for byte in vocabulary.byte_ids(data):
        matcher.fill(row)
        ways = to_flags(row)[len(vocabulary) : len(vocabulary.table)].sum()
        if ways > 1 or matcher.accepting or not matcher.advance(byte):
            return False
    return True
