"""Guessing a row's next tokens, for the model to check in one pass.

Guesses depend on nothing but the call's own text, so that a call can be repeated exactly.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from constrained_gen.grammar import Basis, GrammarState, Guess
from constrained_gen.vocabulary import Vocabulary

LONGEST = 15
Source = Basis | int  # a number is how many tokens of a repeat have matched
# The chance that a draft's first token is right, until the call has shown better.
_PRIORS: dict[Source, float] = {
    Basis.GRAMMAR: 0.9,
    Basis.STRING_ENDS: 0.35,
    Basis.NUMBER_ENDS: 0.6,
    1: 0.3,
    2: 0.5,
    3: 0.7,
}
_PRIOR_WEIGHT = 6


class Draft(NamedTuple):
    tokens: Sequence[int]
    source: Source


NO_DRAFT = Draft((), Basis.GRAMMAR)


class Drafting:
    """What the rows of one call share."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], width: int):
        self._vocabulary, self._encode, self.width = vocabulary, encode, width
        self.spell = lru_cache(maxsize=4096)(self._spell)
        self._tries = dict.fromkeys(_PRIORS, _PRIOR_WEIGHT)
        self._hits = {source: prior * _PRIOR_WEIGHT for source, prior in _PRIORS.items()}

    def chance(self, source: Source) -> float:
        return self._hits[source] / self._tries[source]

    def note(self, draft: Draft, written: Sequence[int]) -> None:
        """Learn from what the model went on to write, whether or not it was shown the draft."""
        source = draft.source
        for guessed, token in zip(draft.tokens, written, strict=False):
            self._tries[source] += 1
            self._hits[source] += guessed == token
            source = _after_first(source)

    def trimmed(
        self, drafts: list[Draft], cost: Callable[[int, int], float]
    ) -> list[Sequence[int]]:
        """The drafts' likeliest tokens, as many as pay best.

        `cost` takes the most tokens in a row of a pass, and those in all.
        """
        lengths: dict[Source, list[int]] = {}
        for tokens, source in drafts:
            lengths.setdefault(source, []).append(len(tokens))
        columns = []  # the chance that it is reached, its number, its source, its tokens
        for source, sizes in lengths.items():
            first, later = self.chance(source), self.chance(_after_first(source))
            sizes.sort()
            for column in range(sizes[-1]):
                count = len(sizes) - bisect_right(sizes, column)
                columns.append((first * later**column, column + 1, source, count))
        columns.sort(key=itemgetter(0), reverse=True)

        width, total, expected = 1, len(drafts), float(len(drafts))
        best, price = expected / cost(width, total), cost(width, total)
        for chance, column, _, count in columns:
            width, total, expected = (
                max(width, column + 1),
                total + count,
                expected + chance * count,
            )
            if expected / (now := cost(width, total)) > best:
                best, price = expected / now, now
        # At that price, less likely tokens may still fill up the pass.
        width, total, kept = 1, len(drafts), dict.fromkeys(lengths, 0)
        for _, column, source, count in columns:
            if column == kept[source] + 1 and cost(max(width, column + 1), total + count) <= price:
                width, total, kept[source] = max(width, column + 1), total + count, column
        return [tokens[: kept[source]] for tokens, source in drafts]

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

    def __init__(self, shared: Drafting, prompt: Sequence[int]):
        self._shared = shared
        # As text, since searching that is far faster than searching a list.
        self._history = _as_text(prompt)
        self._start = len(prompt)

    def draft(self, tokens: list[int], state: GrammarState | None) -> Draft:
        self._history += _as_text(tokens[len(self._history) - self._start :])
        guess, shared, history = state and state.likely_text(), self._shared, self._history
        ids = shared.spell(guess) if guess and guess.text else None
        found = Draft(ids, guess.basis) if guess and ids else NO_DRAFT
        if ids and found.source is Basis.GRAMMAR:
            return found
        for size in (3, 2, 1):
            if (at := history.rfind(history[-size:], 0, -1)) >= 0:
                if ids and shared.chance(found.source) > shared.chance(size):
                    break
                return Draft(list(map(ord, history[at + size : at + size + LONGEST])), size)
        return found


def _after_first(source: Source) -> Source:
    """Once a value has ended as guessed, the rest of the draft is the grammar's."""
    return source if isinstance(source, int) else Basis.GRAMMAR


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
