"""Biases on token sequences, looked up by the end of a row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class BiasTable:
    """Each sequence biases its last token where the row ends with the others.

    The prefixes are kept reversed in a trie, so a look-up never meets one that does not match.
    The trie is flat, since pickling nested nodes recurses once per token.
    """

    def __init__(self, entries: Iterable[tuple[Sequence[int], float]]):
        self.always: dict[int, float] = {}  # the sequences of one token
        self.targets: set[int] = set()  # every last token
        self.depth = 0  # the longest prefix
        self._edges: dict[tuple[int, int], int] = {}
        self._biases = {0: self.always}
        for (*prefix, last), bias in entries:
            node = 0
            for token in reversed(prefix):
                node = self._edges.setdefault((node, token), len(self._edges) + 1)
            biases = self._biases.setdefault(node, {})
            biases[last] = biases.get(last, 0.0) + bias
            self.targets.add(last)
            self.depth = max(self.depth, len(prefix))

    def after(self, tail: Sequence[int]) -> dict[int, float]:
        """The whole bias, `always` included, of each token that completes a longer sequence."""
        found: dict[int, float] = {}
        node = 0
        for token in reversed(tail):
            node = self._edges.get((node, token), 0)
            if not node:
                break
            for last, bias in self._biases.get(node, {}).items():
                found[last] = found.get(last, self.always.get(last, 0.0)) + bias
        return found
