"""Guessing each row's next tokens, for the model to check in one pass.

Drafts come from the grammar, or repeat the row's own text, which is known as prompt lookup. They
decide only how many tokens a pass can give, never which.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

from constrained_gen.grammar import Basis, Guess
from constrained_gen.runtime.config import BYTES_PER_ROW
from constrained_gen.runtime.sequence import Sequence
from constrained_gen.vocabulary import Vocabulary

LONGEST = 15  # tokens in a draft
_UTF32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
Source = Basis | int  # for prompt lookup, the length of the n-gram that matched
_NGRAMS = (3, 2, 1)
# The acceptance rate of a draft's first token that is assumed before any has been measured.
_PRIORS: dict[Source, float] = {
    Basis.GRAMMAR: 0.9,
    Basis.STRING_ENDS: 0.35,
    Basis.NUMBER_ENDS: 0.6,
    1: 0.3,
    2: 0.5,
    3: 0.7,
}
_MEMORY, _PRIOR_WEIGHT = 2000, 6  # in tries: when the counts are halved, and what a prior counts as
# From this many rows, the host's work on a guess costs as much as the tokens that it may save.
# Then a row gets no draft in the middle of a phrase, unless it is repeating itself. With many
# grammars no row gets one, since guesses that are cached by state would seldom be used twice.
_BUSY_ROWS, _FEW_GRAMMARS, _ROWS_PER_GRAMMAR = 24, 20, 4
# Nor does it get one after a bitmask, and only a few rows look for n-grams that mostly miss.
_LEAST_CHANCE, _PROBED_ROWS = 0.25, 4

Encoder = Callable[[str], list[int]]
Cost = Callable[[int, int, bool], float]
"""The relative time of a pass, from its rows, its tokens, and whether prompts fill it up."""


class Draft(NamedTuple):
    tokens: list[int]
    source: Source


NO_DRAFT = Draft([], Basis.GRAMMAR)


class DraftProposer:
    def __init__(
        self, vocabulary: Vocabulary, encode: Encoder, width: int, cost: Cost, weight_bytes: int
    ):
        self._tokenize = lru_cache(maxsize=4096)(partial(_tokenize, vocabulary, encode, width))
        self._cost, self._width = cost, width
        self._is_word = lru_cache(maxsize=2**16)(partial(_is_word, vocabulary))
        self._busy_rows = max(_BUSY_ROWS, weight_bytes // BYTES_PER_ROW)  # slow passes raise it
        self._tries = dict.fromkeys(_PRIORS, float(_PRIOR_WEIGHT))
        self._hits = {source: prior * _PRIOR_WEIGHT for source, prior in _PRIORS.items()}

    def propose(
        self, sequences: list[Sequence], most_tokens: int, has_prompts: bool = False
    ) -> tuple[list[Draft], dict[Source, int]]:
        """Each one's draft, and by source how many tokens of one are worth putting in the pass."""
        chances = {source: self._hits[source] / tries for source, tries in self._tries.items()}
        if len(sequences) < self._busy_rows:
            drafts = [self._draft(sequence, chances) for sequence in sequences]
        else:
            grammars = len({sequence.constraint for sequence in sequences})
            if grammars > max(_FEW_GRAMMARS, len(sequences) // _ROWS_PER_GRAMMAR):
                return [NO_DRAFT] * len(sequences), {}
            likely, is_word = (
                [one for one in _NGRAMS if chances[one] >= _LEAST_CHANCE],
                self._is_word,
            )
            drafts = [
                NO_DRAFT
                if one.was_masked or (is_word(one.tokens[-1]) and not one.is_repeating)
                else self._draft(one, chances, likely if index >= _PROBED_ROWS else _NGRAMS)
                for index, one in enumerate(sequences)
            ]

        def cost(tokens: int) -> float:
            return self._cost(len(drafts), tokens, has_prompts)

        return drafts, worthwhile(drafts, chances, cost, most_tokens)

    def note(self, sequence: Sequence, draft: Draft, written: int) -> None:
        """Learn from the tokens that it has just `written`, whether or not it was shown the draft.

        All but the last of them agreed with the draft.
        """
        (tokens, source), tries, hits = draft, self._tries, self._hits
        count = min(written, len(tokens))
        missed = tokens[count - 1] != sequence.tokens[count - 1 - written]
        is_right = count > 1 or not missed
        sequence.is_repeating = is_right and source in _NGRAMS
        tries[source] += 1
        hits[source] += is_right
        if count > 1:
            later = _after_first(source)
            tries[later] += count - 1
            hits[later] += count - 1 - missed
        if tries[source] > _MEMORY:  # the next job may be another kind
            tries[source] /= 2
            hits[source] /= 2

    def _draft(
        self, sequence: Sequence, chances: dict[Source, float], sizes: Iterable[int] = _NGRAMS
    ) -> Draft:
        """From the grammar, or after an n-gram of one of the `sizes`."""
        state = sequence.grammar_state
        guess = state.likely_text() if state else None
        found = self._tokenize(guess) if guess else NO_DRAFT
        if found.tokens and found.source is Basis.GRAMMAR:
            return found
        # As text, since searching that is far faster than searching a list.
        tokens = sequence.tokens
        for size in sizes:
            if found.tokens and chances[found.source] > chances[size]:
                break
            if len(history := sequence.history) < len(tokens):
                history = sequence.history = history + _as_text(tokens[len(history) :])
            if (at := history.rfind(history[-size:], 0, -1)) >= 0:
                repeat = tokens[at + size : at + size + LONGEST]
                # An image's placeholder may have no embedding.
                return (
                    found if sequence.images and max(repeat) >= self._width else Draft(repeat, size)
                )
        return found


def worthwhile(
    drafts: list[Draft], chances: dict[Source, float], cost: Callable[[int], float], most: int
) -> dict[Source, int]:
    """By source, the draft length that gives the most accepted tokens per `cost` of the pass."""
    if most <= len(drafts):
        return dict.fromkeys(_PRIORS, 0)
    lengths: dict[Source, list[int]] = {}
    for tokens, source in drafts:
        if tokens:
            lengths.setdefault(source, []).append(len(tokens))
    total = len(drafts)
    if (whole := total + sum(map(sum, lengths.values()))) <= most and cost(whole) <= cost(total):
        return dict.fromkeys(_PRIORS, LONGEST)  # they only replace padding
    # Per source and n: the chance that token n is accepted, n, the source, the drafts that long.
    columns = []
    for source, sizes in lengths.items():
        first, later = chances[source], chances[_after_first(source)]
        sizes.sort()
        for column in range(sizes[-1]):
            count = len(sizes) - bisect_right(sizes, column)
            columns.append((first * later**column, column + 1, source, count))
    columns.sort(key=itemgetter(0), reverse=True)
    expected, price = float(total), cost(total)
    best = expected / price
    for chance, _, _, count in columns:
        total, expected = total + count, expected + chance * count
        if total <= most and expected / (now := cost(total)) > best:
            best, price = expected / now, now
    # At that price, less likely tokens may still fill up the pass.
    total, kept = len(drafts), dict.fromkeys(_PRIORS, 0)
    for _, column, source, count in columns:
        if column == kept[source] + 1 and total + count <= most and cost(total + count) <= price:
            total, kept[source] = total + count, column
    return kept


def _tokenize(vocabulary: Vocabulary, encode: Encoder, width: int, guess: Guess) -> Draft:
    """The tokenizer's own tokens for as much of the text as they spell exactly."""
    tokens, text = vocabulary.tokens, guess.text
    # SentencePiece would put a space before the text, but not after a line break.
    anchor = "\n" if vocabulary.openings else ""
    ids = encode(anchor + (text + guess.sample).decode(errors="ignore"))
    found = []
    for token in ids[len(encode(anchor)) if anchor else 0 :][:LONGEST]:
        if token >= width or not tokens[token] or not text.startswith(tokens[token]):
            break
        found.append(token)
        text = text[len(tokens[token]) :]
    return Draft(found, guess.basis)


def _is_word(vocabulary: Vocabulary, token: int) -> bool:
    """Whether it is a space and letters: a word inside a phrase, and not a value's first."""
    piece = vocabulary.tokens[token] if token < len(vocabulary) else b""
    return piece[:1] == b" " and piece[1:].isalpha()


def _after_first(source: Source) -> Source:
    """The source of a draft's later tokens. After a guessed end of a value, the grammar's."""
    return source if isinstance(source, int) else Basis.GRAMMAR


def _as_text(tokens: list[int]) -> str:
    if len(tokens) < 32 or max(tokens) > sys.maxunicode:
        return "".join([chr(token % sys.maxunicode) for token in tokens])
    return array("I", tokens).tobytes().decode(_UTF32, "surrogatepass")
