"""The ids that a model can emit and stop on, how they spell a text, and a grammar over them."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from constrained_gen.automata.json.guessing import Guess, Guesser
from constrained_gen.automata.json.language import Language
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, TokenBitmask
from constrained_gen.masks.bits import pack, words
from constrained_gen.vocabulary import Stops, Vocabulary, per_vocabulary

# Long texts are counted in blocks from their end, so that a step recounts only the first block.
_BLOCK = 192
_CACHE_SIZE = 100_000  # suffixes
# The bytes of ordinary UTF-8 text.
_TEXT_BYTES = bytes([*b"\t\n\r", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1)])
_MOST_TRANSITIONS = 50_000  # in a `GuessTable`


class TokenCounter:
    """The fewest tokens that spell a text, and the first of them."""

    def __init__(self, tokens: dict[bytes, int]):
        self._tokens = tokens
        self._best: dict[bytes, tuple[float, int]] = {}
        self.alphabet = bytes(byte for byte in range(256) if bytes([byte]) in tokens)
        self.complete = self.has_bytes(_TEXT_BYTES)  # whether it can spell any ordinary text

    def has_bytes(self, text: bytes) -> bool:
        """Whether each byte is a token, so that the text takes at most its length."""
        return not text.translate(None, self.alphabet)

    def can_spell(self, text: bytes) -> bool:
        return self.has_bytes(text) or self.count(text) < math.inf

    def count(self, text: bytes) -> float:
        """Infinite if the tokens cannot spell it."""
        ends = range(len(text), 0, -_BLOCK)
        return sum(self._spell(text[max(0, end - _BLOCK) : end])[0] for end in ends)

    def first(self, text: bytes) -> tuple[int, bytes]:
        """The first token of the spelling that `count` counts, and the text that is left."""
        length = self._spell(text[: (len(text) - 1) % _BLOCK + 1])[1]
        return self._tokens[text[:length]], text[length:]

    def _spell(self, text: bytes) -> tuple[float, int]:
        """The fewest tokens for `text`, and the length of the first."""
        if len(self._best) > _CACHE_SIZE:
            self._best = {}
        best = self._best
        best[b""] = 0, 0
        known = next(start for start in range(len(text) + 1) if text[start:] in best)
        for start in reversed(range(known)):
            found = math.inf, 0
            longest = min(self._longest.get(text[start : start + 2], 1), len(text) - start)
            for end in range(start + longest, start, -1):
                if text[start:end] in self._tokens and best[text[end:]][0] + 1 < found[0]:
                    found = best[text[end:]][0] + 1, end - start
            best[text[start:]] = found
        return best[text]

    @cached_property
    def _longest(self) -> dict[bytes, int]:
        """By first two bytes, the length of the longest token."""
        return {data[:2]: len(data) for data in sorted(self._tokens, key=len)}


class TokenClasses:
    """The ids below `width`, sorted into text and EOS. Masks are `words` long.

    `tags` are special ids that count as text. With `mid_text`, the first token decodes like
    any other.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Stops,
        width: int,
        tags: frozenset[int] = frozenset(),
        mid_text: bool = False,
    ):
        self.vocabulary = vocabulary
        self.as_first = {} if mid_text else vocabulary.openings  # ids with other bytes at the start
        self.width = width
        self.words = max(vocabulary.words, words(width))
        self.eos = frozenset(token for token in stops.eos if token < width)
        if not self.eos:
            raise ConstraintError(
                f"No EOS id {list(stops.eos)} is among the model's {width} logits, so generation "
                "could never end. Pass eos_token_id=, or use the model's own tokenizer."
            )
        self.is_text = bytearray(map(bool, vocabulary.tokens[:width]))
        for token in tags | self.eos:
            if token < len(self.is_text):
                self.is_text[token] = token not in self.eos
        self.text_bits = self.bits(np.flatnonzero(self.is_text))
        self.text_words = int(np.argmax(self.text_bits != -1))  # before any id that is no text
        self.eos_bits = self.bits(sorted(self.eos))
        self.halting_bits = self.bits(sorted(self.eos.intersection(stops.halting) or self.eos))

    def bits(self, ids: list[int] | np.ndarray) -> TokenBitmask:
        return pack(np.asarray(ids, dtype=np.int64), self.words * 32)

    def spelling(self, token: int, first: bool) -> bytes:
        return self.vocabulary.spelling(token, first and bool(self.as_first))

    def text_of(self, tokens: list[int], start: int = 0) -> bytes:
        return b"".join([self.spelling(tokens[at], not at) for at in range(start, len(tokens))])

    @cached_property
    def counter(self) -> TokenCounter:
        tokens = self.vocabulary.tokens
        return TokenCounter(
            {tokens[token]: token for token, text in enumerate(self.is_text) if text}
        )

    @cached_property
    def openings(self) -> dict[bytes, list[int]]:
        """Ids that read differently as the first token, by the first byte that they give there."""
        groups = defaultdict(list)
        for token, data in self.as_first.items():
            if token < len(self.is_text) and self.is_text[token]:
                groups[data[:1]].append(token)
        return dict(groups)


token_classes = per_vocabulary(12)(TokenClasses)


class TokenGrammar:
    """Everything that the rows under one constraint share."""

    def __init__(self, backend: Grammar, ids: TokenClasses):
        self.backend = backend
        self.ids = ids

    @cached_property
    def guesses(self) -> GuessTable | None:
        language = self.backend.language
        return None if language is None else GuessTable(language, self.ids)

    @cached_property
    def first_mask(self) -> TokenBitmask:
        """The text tokens that may come first, where SentencePiece drops a leading space."""
        vocabulary, matcher = self.ids.vocabulary, self.backend.matcher()
        row = np.zeros(self.ids.words, np.int32)
        matcher.fill_bitmask(row[: vocabulary.words])
        if not self.ids.as_first:
            return row & self.ids.text_bits

        byte_ids, openings = vocabulary.byte_ids, vocabulary.openings
        groups = (ids for head, ids in self.ids.openings.items() if matcher.allows(byte_ids(head)))
        allowed = [t for group in groups for t in group if matcher.allows(byte_ids(openings[t]))]
        row &= ~self.ids.bits(list(self.ids.as_first))
        return (row | self.ids.bits(allowed)) & self.ids.text_bits


class GuessNode:
    __slots__ = ("guess", "guesser", "transitions")

    def __init__(self, guesser: Guesser):
        self.guesser = guesser  # never changed, so threads may share it
        self.guess: Guess | None = None
        self.transitions: dict[int, GuessNode] = {}


class GuessTable:
    """The text that is likely to come next, as an automaton over tokens that is built on demand.

    Rows pass through the same states, so they share it.
    """

    def __init__(self, language: Language, ids: TokenClasses):
        self._language, self._ids = language, ids
        self._reset()

    def after(self, node: GuessNode | None, tokens: Iterable[int]) -> GuessNode:
        """None is the start of the text."""
        here = node or self._start
        for token in tokens:
            here = here.transitions.get(token) or self._add(here, token, node is None)
            node = here
        if here.guess is None:
            here.guess = copy.copy(here.guesser).guess()
        return here

    def _add(self, node: GuessNode, token: int, is_first: bool) -> GuessNode:
        guesser = copy.copy(node.guesser)
        guesser.feed(self._ids.spelling(token, is_first))
        self._size += 1
        if self._size > _MOST_TRANSITIONS:
            self._reset()
        found = node.transitions[token] = self._nodes.setdefault(
            guesser.cache_key, GuessNode(guesser)
        )
        return found

    def _reset(self) -> None:
        self._start, self._size = GuessNode(Guesser(self._language)), 0
        self._nodes: dict[Hashable, GuessNode] = {}
