"""A grammar joined with the ids that a model can emit and stop on."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from constrained_gen.engines.contract import Grammar, Row
from constrained_gen.errors import ConstraintError
from constrained_gen.masks.bits import pack, words
from constrained_gen.tracking.spelling import Speller
from constrained_gen.vocabulary import Stops, Vocabulary


class Emittable:
    """The ids below `width`, sorted into text and EOS. Masks are `words` long.

    `tags` are special ids that count as text. `midway`: the first token reads like any other.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Stops,
        width: int,
        tags: frozenset[int] = frozenset(),
        midway: bool = False,
    ):
        self.vocabulary = vocabulary
        self.as_first = {} if midway else vocabulary.openings
        self.width = width
        self.words = max(vocabulary.words, words(width))
        self.eos = frozenset(token for token in stops.eos if token < width)
        if not self.eos:
            raise ConstraintError(
                f"No EOS id {list(stops.eos)} is among the model's {width} logits, so generation "
                "could never end. Pass eos_token_id=, or use the model's own tokenizer."
            )
        self.is_text = [bool(data) for data in vocabulary.tokens[:width]]
        for token in tags | self.eos:
            if token < len(self.is_text):
                self.is_text[token] = token not in self.eos
        self.text_bits = self.bits(np.flatnonzero(self.is_text))
        self.plain_words = int(np.argmax(self.text_bits != -1))  # before any id that is no text
        self.eos_bits = self.bits(sorted(self.eos))
        self.halting_bits = self.bits(sorted(self.eos.intersection(stops.halting) or self.eos))

    def bits(self, ids: list[int] | np.ndarray) -> Row:
        return pack(np.asarray(ids, dtype=np.int64), self.words * 32)

    def spelling(self, token: int, first: bool) -> bytes:
        return self.vocabulary.spelling(token, first and bool(self.as_first))

    @cached_property
    def speller(self) -> Speller:
        tokens = self.vocabulary.tokens
        return Speller({tokens[token]: token for token, text in enumerate(self.is_text) if text})

    @cached_property
    def openings(self) -> dict[bytes, list[int]]:
        """Ids that read differently as the first token, by the first byte that they give there."""
        groups = defaultdict(list)
        for token, data in self.as_first.items():
            if token < len(self.is_text) and self.is_text[token]:
                groups[data[:1]].append(token)
        return dict(groups)


emittable = lru_cache(maxsize=12)(Emittable)


class Rules:
    """Everything that the rows under one constraint share."""

    def __init__(self, grammar: Grammar, ids: Emittable):
        self.grammar = grammar
        self.ids = ids

    @cached_property
    def first_mask(self) -> Row:
        """The text tokens that may come first, where SentencePiece drops a leading space."""
        vocabulary, matcher = self.ids.vocabulary, self.grammar.matcher()
        row = np.zeros(self.ids.words, np.int32)
        matcher.fill(row[: vocabulary.words])
        if not self.ids.as_first:
            return row & self.ids.text_bits

        def fits(data: bytes) -> bool:
            if not matcher.advance_all(vocabulary.byte_ids(data)):
                return False
            matcher.rollback(len(data))
            return True

        groups = (group for head, group in self.ids.openings.items() if fits(head))
        allowed = [t for group in groups for t in group if fits(vocabulary.openings[t])]
        row &= ~self.ids.bits(list(self.ids.as_first))
        return (row | self.ids.bits(allowed)) & self.ids.text_bits
