"""Tokens that close a call's arguments and go on, such as `"}}`. No engine allows those."""

from __future__ import annotations

from functools import lru_cache

from constrained_gen.reply.automaton import Automaton, State
from constrained_gen.reply.moves import FRESH, Inside, closing, walk
from constrained_gen.vocabulary import Vocabulary

Exit = tuple[int, float]  # a token, and the tokens that are enough to finish after it
Spot = tuple[int, bool, bool]  # the depth, and whether a string and an escape are open


class Exits:
    def __init__(self, automaton: Automaton, vocabulary: Vocabulary):
        self._automaton, self._vocabulary = automaton, vocabulary
        self._by_head = lru_cache(maxsize=256)(self._group)

    def of(self, inside: Inside) -> list[Exit]:
        part, cursor, scan = inside
        if part.inner.tool is None:
            return []
        spot = scan.depth, scan.string >= 0, scan.escaped
        found = []
        for steps, exits in self._by_head(self._automaton.at(part.next), spot):
            if cursor.matcher.advance_all(steps):
                cursor.matcher.rollback(len(steps))
                found += exits
        return found

    def _group(self, state: State, spot: Spot) -> list[tuple[list[int], list[Exit]]]:
        """By the piece that belongs to the arguments, the tokens whose rest `state` takes."""
        groups: dict[bytes, list[Exit]] = {}
        for token, head, tail in _splits(self._vocabulary, spot):
            if (landing := walk(state, tail, 0)) and landing.state:
                groups.setdefault(head, []).append((token, landing.state.cost))
        return [(self._vocabulary.byte_ids(head), exits) for head, exits in groups.items()]


@lru_cache(maxsize=128)
def _splits(vocabulary: Vocabulary, spot: Spot) -> list[tuple[int, bytes, bytes]]:
    depth, quoted, escaped = spot
    scan, _ = FRESH.feed(b"[" * depth + b'"' * quoted + b"\\" * escaped)
    assert scan is not None
    ends = ((token, data, closing(scan, data)) for token, data in _braced(vocabulary))
    return [(token, data[:end], data[end:]) for token, data, end in ends if end and data[end:]]


@lru_cache(maxsize=4)
def _braced(vocabulary: Vocabulary) -> list[tuple[int, bytes]]:
    return [(token, data) for token, data in enumerate(vocabulary.tokens) if b"}" in data[:-1]]
