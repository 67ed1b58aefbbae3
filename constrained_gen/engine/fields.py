"""`Result.fields`, from the log-probabilities of a finished output."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from constrained_gen.engine.encoding import EncodedRequest
from constrained_gen.engine.result import Field
from constrained_gen.grammar import GrammarState, TokenLogprobs
from constrained_gen.grammar.confidence import ValueScorer
from constrained_gen.masks.bits import has


def fields_of(
    row: EncodedRequest, prompt: Any, ids: list[int], steps: list[TokenLogprobs], was_shaped: bool
) -> dict[str, Field]:
    if (constraint := row.constraint) is None:
        return {"": Field(math.exp(sum(chosen for chosen, _, _ in steps[: len(ids)])))}
    budget = row.budget if was_shaped else None
    start = partial(constraint.new_states, [prompt], budget, ends_repetition=row.ends_repetition)
    replay = _Replay(start, ids, was_shaped)

    def is_refused(index: int) -> bool:
        _, best, _ = steps[index]
        return replay.refuses(index, best)

    scorer = ValueScorer(ids, steps, constraint.vocabulary.tokens, is_refused)
    spans, fields = Spans(row.source), {}
    for part in constraint.outputs.parts(prompt, ids):
        for pointer, text, confidence, forced in scorer.values(part):
            span = None if part.kind == "name" else spans.find(text)
            fields[pointer] = Field(confidence, forced, span)
    return fields


class Spans:
    """Finds the strings of one output in its source.

    Of several matches, whole words win, and then the first after the last string found. So a list
    that names the same thing twice points at both.
    """

    def __init__(self, source: str | None):
        self._source, self._position = source, 0

    def find(self, text: str | None) -> tuple[int, int] | None:
        source = self._source
        if source is None or text is None or text not in source:
            return None
        lows = self._position, 0
        whole = (at for low in lows if (at := _find_word(source, text, low)) >= 0)
        start = next(chain(whole, (at for low in lows if (at := source.find(text, low)) >= 0)))
        self._position = start + len(text)
        return start, self._position


def _find_word(source: str, text: str, low: int) -> int:
    while (start := source.find(text, low)) >= 0:
        edges = (at for at in (start, start + len(text)) if 0 < at < len(source))
        if not any(source[at - 1 : at + 1].isalnum() for at in edges):
            return start
        low = start + 1
    return -1


class _Replay:
    """Runs the grammar over an output again, to tell whether it refused a step's best token.

    That the best token was not taken does not show this, since sampling may take another.
    """

    def __init__(self, start: Callable[[], list[GrammarState]], ids: list[int], has_budget: bool):
        self._start, self._ids, self._has_budget = start, ids, has_budget
        self._state: GrammarState | None = None

    def refuses(self, index: int, token: int) -> bool:
        state = self._state
        if state is None or len(state.tokens) > index:
            state = self._state = self._start()[0]
        if index and not state.tokens:  # a first token may read differently
            state.append(self._ids[0])
        state.accept_steps(self._ids[len(state.tokens) : index])
        if state.accept_token(token):
            state.rollback(1)
            return False
        if not self._has_budget:
            return True
        bitmask = np.zeros(state.bitmask_words, np.int32)
        state.fill_bitmask(bitmask)
        if has(bitmask, token):  # then only a bitmask can tell whether the budget bans it
            state.restrict(bitmask, lambda *_: [token])
        return not has(bitmask, token)
