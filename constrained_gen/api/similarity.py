"""How much of its wording a label shares with a text."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


class LabelIndex:
    """Compares sets of character trigrams, which need no stemmer, weighted by their inverse
    frequency among the labels."""

    def __init__(self, labels: Sequence[str]):
        self.are_phrases = 2 * sum(len(_words(label)) > 1 for label in labels) > len(labels)
        self._labels = list(map(_trigrams, labels))
        self._counts = Counter(trigram for label in self._labels for trigram in label)
        self._totals = list(map(self._weight, self._labels))

    def similarities(self, text: str) -> list[float]:
        """The squared cosine for each label, so that a chance match counts for next to nothing."""
        trigrams = _trigrams(text)
        own = self._weight(trigrams)
        return [
            self._weight(label & trigrams) ** 2 / (total * own or 1)
            for label, total in zip(self._labels, self._totals, strict=True)
        ]

    def _weight(self, trigrams: Iterable[str]) -> float:
        return math.fsum(math.log(len(self._labels) / (self._counts[one] or 1)) for one in trigrams)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_CAMEL_CASE.sub(" ", text).casefold()))


def _trigrams(text: str) -> set[str]:
    words = (f" {word} " for word in _words(text))
    return {word[at : at + 3] for word in words for at in range(len(word) - 2)}
