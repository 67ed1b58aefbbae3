"""Which labelled texts go into the prompt of each text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from constrained_gen.tasks.extraction.prompts import Selection
from constrained_gen.tasks.learning import require_extra

Strategy = Literal["none", "fixed", "similar"]

# Fixed examples are read once for a whole job, so there can be more of them.
COUNTS: dict[Strategy, int] = {"none": 0, "fixed": 16, "similar": 8}
NAMES = {"none": "no examples", "fixed": "fixed examples", "similar": "similar examples"}
MOST_TOKENS = 4096  # of all examples in one prompt
_OPENING = 1000  # characters of a text, by which similar ones are found
_CHUNK = 1024  # texts whose similarities are in memory at once


class Example(NamedTuple):
    text: str
    value: Any  # as JSON data
    tokens: int


class Examples:
    """A prompt has the whole pool, or the `count` most similar that fit into `room` tokens."""

    def __init__(self, pool: Sequence[Example], strategy: Strategy, count: int, room: int):
        self.pool, self.strategy, self._limits = pool, strategy, (count, room)
        self.pairs = [(one.text, one.value) for one in pool]

    def selection(self, hides_own: bool) -> Selection:
        """With `hides_own`, no text sees its own label: leave-one-out cross-validation."""
        texts = [one.text if hides_own else None for one in self.pool]
        if self.strategy != "similar":
            return leaving_own_out(texts)

        def for_texts(given: list[str]) -> list[tuple[int, ...]]:
            # The most similar comes last, next to the text.
            return [
                fitting(self.pool, (at for at in order if texts[at] != text), *self._limits)[::-1]
                for text, order in zip(given, self._ranked(given), strict=True)
            ]

        return Selection((), for_texts)

    def _ranked(self, texts: list[str]) -> Iterable[list[int]]:
        vectorizer, vectors = self._index
        for start in range(0, len(texts), _CHUNK):
            own = vectorizer.transform(texts[start : start + _CHUNK])
            yield from np.argsort(-(own @ vectors.T).toarray(), kind="stable").tolist()

    @cached_property
    def _index(self) -> tuple[Any, Any]:
        """By characters, which need no second model and no knowledge of a language's words."""
        require_extra("A profile with similar examples")
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectorizer = TfidfVectorizer(
            preprocessor=_opening, analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True
        )
        return vectorizer, vectorizer.fit_transform(one.text for one in self.pool)


def leaving_own_out(texts: Sequence[str | None]) -> Selection:
    """Each text is shown all the examples, which have these texts, but for its own."""
    shared = (*range(len(texts)),)
    return Selection(
        shared, lambda given: [(*(at for at in shared if texts[at] != one),) for one in given]
    )


def fitting(
    pool: Sequence[Example], order: Iterable[int], count: int, room: int
) -> tuple[int, ...]:
    """The first so many that fit into so many tokens."""
    found: list[int] = []
    for at in order:
        if len(found) == count:
            break
        if pool[at].tokens <= room:
            found.append(at)
            room -= pool[at].tokens
    return tuple(found)


def _opening(text: str) -> str:
    return text.lstrip()[:_OPENING].lower()
