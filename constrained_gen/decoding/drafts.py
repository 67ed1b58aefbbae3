"""Guessing a row's next tokens, for the model to check in one pass.

Guesses depend on nothing but the call's own text, so that a call can be repeated exactly.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from constrained_gen.reply.grammar import ReplyMatcher
from constrained_gen.schema.language.guessing import Guess, Guesser
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.plan import Prompt
from constrained_gen.vocabulary import Vocabulary

LONGEST = 15
_GRAMMAR = 0  # a source; the others are how many tokens of a repeat have matched
_PRIORS = {_GRAMMAR: 0.9, 1: 0.3, 2: 0.5, 3: 0.7}  # the chance that a token is right
_PRIOR_WEIGHT = 6


class Draft(NamedTuple):
    tokens: Sequence[int]
    source: int


NO_DRAFT = Draft((), _GRAMMAR)


class Drafting:
    """What the rows of one call share."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], width: int):
        self._vocabulary, self._encode, self.width = vocabulary, encode, width
        self.spell = lru_cache(maxsize=4096)(self._spell)
        self._tries: Counter[int] = Counter()
        self._hits: Counter[int] = Counter()

    def note(self, draft: Draft, written: Sequence[int]) -> None:
        """Learn from what the model went on to write, whether or not it was shown the draft."""
        for guessed, token in zip(draft.tokens, written, strict=False):
            self._tries[draft.source] += 1
            self._hits[draft.source] += guessed == token

    def best_width(self, drafts: list[Draft], cost: Callable[[int, int], float]) -> int:
        """The most tokens per row that pay best. `cost` takes that, and the tokens in all."""
        kinds = Counter((draft.source, len(draft.tokens)) for draft in drafts)
        chances = {
            source: (self._hits[source] + prior * _PRIOR_WEIGHT)
            / (self._tries[source] + _PRIOR_WEIGHT)
            for source, prior in _PRIORS.items()
        }
        tokens, expected, rates = 0, 0.0, []
        for column in range(1 + max(length for _, length in kinds)):
            for (source, length), rows in kinds.items():
                if length >= column:
                    tokens += rows
                    expected += rows * chances[source] ** column
            rates.append(expected / cost(column + 1, tokens))
        return 1 + rates.index(max(rates))

    def _spell(self, guess: Guess) -> list[int]:
        """The tokenizer's own tokens for as much of the text as they spell exactly."""
        tokens, text = self._vocabulary.tokens, guess.text
        # SentencePiece would put a space before the text, but not behind a line break.
        anchor = "\n" if self._vocabulary.openings else ""
        ids = self._encode(anchor + (text + guess.sample).decode(errors="ignore"))
        found = []
        for token in ids[len(self._encode(anchor)) if anchor else 0 :][:LONGEST]:
            if token >= self.width or not tokens[token] or not text.startswith(tokens[token]):
                break
            found.append(token)
            text = text[len(tokens[token]) :]
        return found


class Drafter:
    """One row's guesses: from its grammar, or else a repeat of the prompt or of its own text."""

    def __init__(self, shared: Drafting, prompt: Prompt):
        self._shared = shared
        # As text, since searching that is far faster than searching a list.
        self._history = _as_text(prompt)
        self._start = len(prompt)
        self._cursor: Cursor | None = None
        self._guesser: Guesser | None = None
        self._fed = 0

    def draft(self, tokens: list[int], cursor: Cursor | None) -> Draft:
        self._history += _as_text(tokens[len(self._history) - self._start :])
        guess = self._guess(cursor)
        if guess and guess.text and (ids := self._shared.spell(guess)):
            return Draft(ids, _GRAMMAR)
        history = self._history
        for size in (3, 2, 1):
            if (at := history.rfind(history[-size:], 0, -1)) >= 0:
                return Draft(list(map(ord, history[at + size : at + size + LONGEST])), size)
        return NO_DRAFT

    def _guess(self, cursor: Cursor | None) -> Guess | None:
        if cursor and isinstance(cursor.matcher, ReplyMatcher):
            inside = cursor.matcher.inside() if cursor.matcher.here.run else None
            cursor = inside.cursor if inside else None
        if cursor is None or (language := cursor.rules.grammar.language) is None:
            return None
        if cursor is not self._cursor or self._guesser is None:
            self._cursor, self._guesser, self._fed = cursor, Guesser(language), 0
        for index in range(self._fed, len(cursor.tokens)):
            self._guesser.feed(cursor.rules.ids.spelling(cursor.tokens[index], not index))
        self._fed = len(cursor.tokens)
        return self._guesser.guess()


def _as_text(tokens: Prompt) -> str:
    points = np.minimum(tokens, sys.maxunicode).astype("<u4")
    return points.tobytes().decode("utf-32-le", "surrogatepass")
