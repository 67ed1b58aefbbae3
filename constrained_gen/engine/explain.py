"""`Constraint.explain`: one generation, watched step by step, for a terminal or a notebook."""

from __future__ import annotations

import codecs
import html
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from transformers import LogitsProcessor

from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.encoding import EncodedCall
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.output_processor import OutputProcessor
from constrained_gen.engine.request import requests_for
from constrained_gen.engine.result import Result
from constrained_gen.engine.stock_path import StockRun
from constrained_gen.grammar import CompiledConstraint, GrammarState, TokenBitmask
from constrained_gen.hf.batching import BatchPlan
from constrained_gen.hf.fallback import StockBatch
from constrained_gen.hf.session import history_key
from constrained_gen.kernels import guard
from constrained_gen.masks.bits import unpack
from constrained_gen.vocabulary import text_tokenizer

Kind = Literal["free", "forced", "steered"]

_ANSI = {"free": "32", "forced": "34", "steered": "33"}
# Translucent, to suit light and dark themes. The line tells kinds apart without colour.
_CSS = {
    "free": "background:#009e7333",
    "forced": "background:#0072b244;border-bottom:2px solid #0072b2",
    "steered": "background:#e69f0055;border-bottom:2px dashed #d55e00",
}
_COLUMNS = ("kind", "removed", "token", "favourite")


@dataclass(frozen=True, kw_only=True)
class Token:
    id: int
    text: str
    """A special token has its name. A character split over tokens belongs to the last of them."""
    kind: Kind
    """"forced": no other text was allowed. "steered": the budget banned the best allowed token."""
    removed: float
    """The probability of all banned tokens, before temperature, top-k and top-p."""
    favourite: str | None
    """The text of the model's most likely token, if that is another one."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    result: Result
    tokens: tuple[Token, ...]

    def to_text(self, *, color: bool = False) -> str:
        """A table with a line per token."""
        rows = [_COLUMNS, *map(_cells, self.tokens)]
        width = max(len(row[2]) for row in rows)
        lines = []
        for kind, removed, text, favourite in rows:
            line = f"{kind:7}  {removed:>7}  {text:{width}}  {favourite}".rstrip()
            lines.append(f"\x1b[{_ANSI[kind]}m{line}\x1b[0m" if color and kind in _ANSI else line)
        counts = ", ".join(self._counts().values())
        return "\n".join([*lines, f"{self.result.finish}: {counts}"])

    def __repr__(self) -> str:
        is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
        return self.to_text(color=is_terminal and not os.environ.get("NO_COLOR"))

    def _repr_html_(self) -> str:
        text = "".join(
            _span(token.kind, _visible(token.text), _tooltip(token)) for token in self.tokens
        )
        legend = " ".join(_span(kind, count, kind) for kind, count in self._counts().items())
        head = "".join(f"<th>{column}</th>" for column in _COLUMNS)
        body = "".join(
            f'<tr style="{_CSS[token.kind]}">{_row(token)}</tr>' for token in self.tokens
        )
        # The classes keep MathJax from reading the model's dollar signs as formulas.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<pre style="white-space:pre-wrap;line-height:1.8">{text}</pre>'
            f"<p>{self.result.finish}: {legend}</p>"
            f"<details><summary>Each token</summary><table><tr>{head}</tr>{body}</table></details>"
            "</div>"
        )

    def _counts(self) -> dict[str, str]:
        counts: Counter[str] = Counter(token.kind for token in self.tokens)
        return {kind: f"{counts[kind]} {kind}" for kind in _CSS}


def _cells(token: Token) -> tuple[str, str, str, str]:
    # `repr` spells out control characters, so the model's text cannot drive the terminal.
    favourite = "" if token.favourite is None else repr(token.favourite)
    return token.kind, f"{token.removed:.1%}", repr(token.text), favourite


def _row(token: Token) -> str:
    return "".join(
        f'<td style="white-space:pre">{html.escape(cell)}</td>' for cell in _cells(token)
    )


def _tooltip(token: Token) -> str:
    kind, removed, _, favourite = _cells(token)
    return f"{kind}, {removed} removed" + (f", favourite {favourite}" if favourite else "")


def _span(kind: str, text: str, title: str) -> str:
    style = f"{_CSS[kind]};margin-right:1px"
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def explain(
    constraint: CompiledConstraint, tokenizer: Any, prompt: Prompt, options: GenerationOptions
) -> Explanation:
    if not prompting.split(prompt)[1]:
        raise TypeError("explain() takes one prompt. Call it once for each.")
    if options.fast:
        raise ValueError("explain() always runs model.generate. Leave out fast=True.")
    if options.reason_first:
        raise ValueError("explain() follows one generation. Leave reason_first out.")
    if options.settings.copies > 1:
        raise ValueError("explain() follows one output. Pass num_return_sequences=1.")
    options.refuse_schema_keywords()
    call = EncodedCall(requests_for([prompt], [constraint], options), options, tokenizer)
    if failure := call.requests[0].failure:
        raise ValueError(failure.message)
    if options.guard_kernels:
        guard(options.settings.model)
    stock = StockRun(call, OutputProcessor(call, "explain"))
    batch = stock.batch(plan := BatchPlan([0], call.requests[0].budget))
    observer = _Observer(batch)
    rows = stock.run(batch, plan, processor=observer)
    result = stock.collect(batch, plan, rows).outputs[0].result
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

    def __init__(self, batch: StockBatch):
        self._processor, self._session = batch.processor, batch.session
        self.steps: dict[int, _Step] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masked = self._processor(input_ids, scores)
        call = self._session()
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
