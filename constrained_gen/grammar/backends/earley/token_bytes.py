"""The bytes of all tokens, laid end to end, so that NumPy can step through them together."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from constrained_gen.vocabulary import Vocabulary, per_vocabulary

Offsets = NDArray[np.int32]  # into `TokenBytes.data`


class TokenBytes:
    def __init__(self, vocabulary: Vocabulary):
        lengths = np.fromiter(map(len, vocabulary.table), np.int32)
        self.width, self.longest = vocabulary.words * 32, int(lengths.max())
        self.data = np.frombuffer(b"".join(vocabulary.table), np.uint8)
        self.token = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)  # by offset
        self.start = lengths.cumsum(dtype=np.int32) - lengths  # by id
        self.starts = self.start[lengths > 0]
        self.is_last = np.zeros(len(self.data), bool)
        self.is_last[self.starts + lengths[lengths > 0] - 1] = True
        self.root = self.by_first_byte(self.starts)

    def by_first_byte(self, offsets: Offsets) -> Offsets:
        return offsets.take(self.data[offsets].argsort(kind="stable"))


token_bytes = per_vocabulary(1)(TokenBytes)


class AlikeTokens:
    """Tokens that differ only in bytes of one class. One example stands for each such group."""

    def __init__(self, vocabulary: Vocabulary, classes: tuple[bytes, ...]):
        tokens = self._tokens = token_bytes(vocabulary)
        by_byte = np.zeros(256, np.int32)
        for number, group in enumerate(classes, 1):
            by_byte[np.frombuffer(group, np.uint8)] = number
        # Zobrist hashing: a random word for each class at each place in a token.
        words = np.random.default_rng(0).integers(2**63, size=(tokens.longest, len(classes) + 1))
        places = np.arange(len(tokens.data), dtype=np.int32) - tokens.start.take(tokens.token)
        cells = places * words.shape[1] + by_byte.take(tokens.data)
        hashes = np.bitwise_xor.reduceat(words.take(cells), tokens.starts)
        order = hashes.argsort()
        self._members = tokens.starts[order]
        firsts = np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0])
        examples = self._members[firsts]
        self.examples = tokens.by_first_byte(examples)
        self._spans = np.zeros((2, len(tokens.start)), np.int32)  # by an example's id
        self._spans[:, tokens.token[examples]] = firsts, np.diff(np.r_[firsts, len(order)])

    def expand(self, offsets: Offsets) -> Offsets:
        """From places in examples to the same places in all the tokens that they stand for."""
        ids = self._tokens.token[offsets]
        firsts, counts = self._spans[:, ids]
        skipped = np.repeat(firsts - counts.cumsum() + counts, counts)
        members = self._members.take(skipped + np.arange(len(skipped)))
        found: Offsets = members + np.repeat(offsets - self._tokens.start[ids], counts)
        return found


alike_tokens = per_vocabulary(16)(AlikeTokens)
