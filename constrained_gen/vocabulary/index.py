"""The one index of a vocabulary's tokens by their bytes. Its views are built on first use."""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.concurrency import cached_property
from constrained_gen.vocabulary.table import Vocabulary, per_vocabulary

Ids = NDArray[np.intp]
Offsets = NDArray[np.int32]
Steps = Callable[[Any], Iterable[tuple[NDArray[np.uint8], Hashable]]]
"""For a state of an automaton: groups of bytes, and the state that each leads to."""

_FEW_PATHS = 24  # past these, it is quicker to follow all paths of a trie at once


class Groups(NamedTuple):
    labels: NDArray[Any]  # per id; 0 for those in no group
    examples: list[int]  # an id for each label from 1 up


class TokenIndex:
    """The ids of `Vocabulary.table`. With `first`, they read as at the start of a text."""

    def __init__(self, vocabulary: Vocabulary, first: bool):
        self.vocabulary, self.width = vocabulary, vocabulary.words * 32
        self.data = list(vocabulary.table)
        for token, data in vocabulary.openings.items() if first else ():
            self.data[token] = data
        # All tokens laid end to end, so that NumPy can step through them together.
        self.flat = np.frombuffer(b"".join(self.data), np.uint8)
        self.lengths = np.fromiter(map(len, self.data), np.int32)
        self.starts = self.lengths.cumsum(dtype=np.int32) - self.lengths  # in `flat`, by id
        # By offset in `flat`, the id of the token that the byte belongs to.
        self.owners = np.repeat(np.arange(len(self.data), dtype=np.int32), self.lengths)
        self.longest = int(self.lengths.max())
        self.has_bytes = np.pad(self.lengths > 0, (0, self.width - len(self.data)))

    @cached_property
    def blank_ids(self) -> Ids:
        """Text ids that spell nothing: a lone space, which SentencePiece drops at the start."""
        return np.flatnonzero(token_index(self.vocabulary).has_bytes & ~self.has_bytes)

    @cached_property
    def is_last(self) -> NDArray[np.bool_]:
        """By offset in `flat`, whether a token ends with that byte."""
        return np.append(self.owners[1:] != self.owners[:-1], True)

    @cached_property
    def sorted_starts(self) -> Offsets:
        return self.by_first_byte(self.starts[self.lengths > 0])

    def by_first_byte(self, offsets: Offsets) -> Offsets:
        return offsets.take(self.flat[offsets].argsort(kind="stable"))

    def counts(self, wanted: bytes) -> Ids:
        """By id, how many of the token's bytes are among `wanted`."""
        owners = np.concatenate([self.owners[self.flat == byte] for byte in wanted])
        return np.bincount(owners, minlength=self.width)

    def containing(self, wanted: bytes) -> list[tuple[int, bytes]]:
        """The tokens that hold any of these bytes, each with its text."""
        return [(token, self.data[token]) for token in np.flatnonzero(self.counts(wanted)).tolist()]

    def prefixes_of(self, text: bytes) -> Iterator[int]:
        """The tokens that `text` starts with."""
        low, high = 0, len(self.data)
        for length in range(1, len(text) + 1):
            start, low, high = self.by_prefix.span(text[:length], low, high)
            yield from self.by_prefix.ids[start:low]
            if low == high:
                break

    @cached_property
    def by_prefix(self) -> PrefixIndex:
        return PrefixIndex(range(len(self.data)), self.data)

    @cached_property
    def trie(self) -> TokenTrie:
        return TokenTrie(self)

    @cached_property
    def columns(self) -> tuple[Ids, list[NDArray[np.uint8]]]:
        """The ids with bytes, longest first; and their first bytes, their second, and so on."""
        ids = np.argsort(-self.lengths, kind="stable")[: np.count_nonzero(self.lengths)]
        counts = np.searchsorted(-self.lengths[ids], -np.arange(self.longest))
        return ids, [self.flat[self.starts[ids[:count]] + at] for at, count in enumerate(counts)]

    def group_by_state(
        self, start: Hashable, steps: Steps, left_out: NDArray[np.bool_] | None = None
    ) -> Groups:
        """Step all tokens at once through an automaton, and group those that end in one state."""
        automaton = LazyDfa(steps)
        by_length, columns = self.columns
        current = automaton.row(start).take(columns[0])
        if left_out is not None:
            current[left_out[by_length]] = 0
        ranks = np.flatnonzero(current)
        current = current[ranks]
        for column in columns[1:]:
            # The longest come first, so those that still have bytes are a leading slice.
            count = np.searchsorted(ranks, len(column))
            if not current[:count].any():
                break
            current[:count] = automaton.step(current[:count] << 8 | column[ranks[:count]])
        ids = by_length[ranks]
        example = np.full(len(automaton.states), -1)
        example[current] = ids
        reached = np.flatnonzero(example[1:] >= 0) + 1
        return Groups(self.labels(ids, current, reached), example[reached].tolist())

    def labels(self, ids: Ids, values: NDArray[Any], kept: Ids) -> NDArray[Any]:
        """By id, 1 + the index in `kept` of its value; 0 for other values and other ids."""
        label = np.zeros(values.max(initial=0) + 1, np.uint16 if len(kept) < 2**16 else np.uint32)
        label[kept] = np.arange(1, len(kept) + 1)
        labels = np.zeros(self.width, label.dtype)
        labels[ids] = label.take(values)
        return labels


def token_index(vocabulary: Vocabulary, first: bool = False) -> TokenIndex:
    return _token_index(vocabulary, first and bool(vocabulary.openings))


_token_index = per_vocabulary(2)(TokenIndex)


class PrefixIndex:
    """Some tokens, sorted by their text, so that those with one prefix are a slice."""

    def __init__(self, ids: Iterable[int], data: list[bytes]):
        self.ids = sorted(ids, key=data.__getitem__)
        self.texts = [data[token] for token in self.ids]
        # With this appended, a prefix sorts after every token that starts with it.
        self._highest = b"\xff" * max(map(len, self.texts), default=0)

    def span(self, prefix: bytes, low: int, high: int) -> tuple[int, int, int]:
        """In `low:high`: where tokens with `prefix` start, where longer ones start, and the end."""
        start = bisect_left(self.texts, prefix, low, high)
        end = bisect(self.texts, prefix + self._highest, start, high)
        return start, bisect(self.texts, prefix, start, end), end


class TokenTrie:
    """A trie in arrays. A node's number is 1 + the index of the edge into it; the root is 0."""

    def __init__(self, index: TokenIndex):
        by_length, columns = index.columns
        nodes, levels, count = np.zeros(len(by_length), np.int64), [], 1
        ends = nodes.copy()  # by token
        for column in columns:
            edges, nodes = np.unique(nodes[: len(column)] << 8 | column, return_inverse=True)
            nodes, count = nodes + count, count + len(edges)
            ends[: len(column)] = nodes
            levels.append(edges)
        # Each is a parent and a byte. The last is past all others, so that no search runs off.
        self._edges = np.concatenate([*levels, [count << 8]])
        self._parents = np.concatenate([[0], self._edges[:-1] >> 8]).astype(np.int32)
        order = ends.argsort(kind="stable")
        self._ids, self._nodes = by_length[order], ends[order]
        self._firsts = self._nodes.searchsorted(np.arange(count + 1))  # in those two, by node
        self._depths = np.repeat(np.arange(len(levels) + 1), [1, *map(len, levels)])

    def deepest(self, text: NDArray[np.uint8]) -> Offsets:
        """By offset, the last node that `text` leads to from there."""
        deepest = np.zeros(len(text), np.int32)
        starts, nodes, depth = np.arange(len(text)), np.zeros(len(text), np.int64), 0
        while len(starts):
            edges = nodes << 8 | text.take(starts + depth, mode="clip")
            index = self._edges.searchsorted(edges)
            found = self._edges[index] == edges
            starts, nodes, depth = starts[found], index[found] + 1, depth + 1
            deepest[starts] = nodes
        return deepest

    def tokens_above(self, nodes: Offsets, limits: Offsets, labels: Offsets) -> dict[int, int]:
        """The tokens on the path to each node, of up to its limit in bytes.

        Each comes with the label of the first path that holds it. Labels must rise.
        """
        if len(nodes) > _FEW_PATHS:
            return self._above_many(nodes, limits, labels)
        found: dict[int, int] = {}
        paths = zip(nodes.tolist(), limits.tolist(), labels.tolist(), strict=True)
        for node, limit, label in paths:
            while node:
                if self._depths.item(node) <= limit:
                    for index in range(self._firsts.item(node), self._firsts.item(node + 1)):
                        found.setdefault(self._ids.item(index), label)
                node = self._parents.item(node)
        return found

    def _above_many(self, nodes: Offsets, limits: Offsets, labels: Offsets) -> dict[int, int]:
        while len(deep := np.flatnonzero(self._depths[nodes] > limits)):
            nodes[deep] = self._parents[nodes[deep]]
        none = np.iinfo(np.int32).max
        first = np.full(len(self._parents), none, np.int32)  # the first label, by node
        np.minimum.at(first, nodes, labels)
        reached = np.flatnonzero(first != none)
        while len(reached := reached[reached > 0]):
            parents = self._parents[reached]
            np.minimum.at(first, parents, first[reached])
            reached = np.unique(parents)
        found = first[self._nodes]
        kept = np.flatnonzero(found != none)
        return dict(zip(self._ids[kept].tolist(), found[kept].tolist(), strict=True))


class AlikeTokens:
    """Tokens that differ only in bytes of one class. One example stands for each such group."""

    def __init__(self, vocabulary: Vocabulary, classes: tuple[bytes, ...]):
        index = self._index = token_index(vocabulary)
        by_byte, starts = np.zeros(256, np.int32), index.starts[index.lengths > 0]
        for number, group in enumerate(classes, 1):
            by_byte[np.frombuffer(group, np.uint8)] = number
        # Zobrist hashing: a random word for each class at each depth in a token.
        words = np.random.default_rng(0).integers(2**63, size=(index.longest, len(classes) + 1))
        depths = np.arange(len(index.flat), dtype=np.int32) - index.starts.take(index.owners)
        cells = depths * words.shape[1] + by_byte.take(index.flat)
        hashes = np.bitwise_xor.reduceat(words.take(cells), starts)
        order = hashes.argsort()
        self._members = starts[order]
        firsts = np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0])
        examples = self._members[firsts]
        self.examples = index.by_first_byte(examples)
        self._spans = np.zeros((2, len(index.data)), np.int32)  # by an example's id
        self._spans[:, index.owners[examples]] = firsts, np.diff(np.r_[firsts, len(order)])

    def expand(self, offsets: Offsets) -> Offsets:
        """From offsets in examples to the same bytes of all the tokens that they stand for."""
        ids = self._index.owners[offsets]
        firsts, counts = self._spans[:, ids]
        skipped = np.repeat(firsts - counts.cumsum() + counts, counts)
        members = self._members.take(skipped + np.arange(len(skipped)))
        found: Offsets = members + np.repeat(offsets - self._index.starts[ids], counts)
        return found


alike_tokens = per_vocabulary(16)(AlikeTokens)


class LazyDfa:
    """A table of transitions on bytes that fills in as it is used. State 0 is dead."""

    def __init__(self, steps: Steps):
        self._steps = steps
        self.states: list[Any] = [None]
        self._numbers: dict[Hashable, int] = {}
        self._table = np.full((64, 256), -1, np.int32)
        self._table[0] = 0

    def row(self, state: Hashable) -> NDArray[np.int32]:
        """By byte, the number of the state that follows."""
        number = self._number(state)
        if self._table[number, 0] < 0:
            self._fill(number)
        row: NDArray[np.int32] = self._table[number]
        return row

    def step(self, cells: NDArray[Any]) -> NDArray[np.int32]:
        """Each cell is a state's number and a byte, as `number << 8 | byte`."""
        following = self._table.take(cells)
        if following.min(initial=0) < 0:
            for number in np.flatnonzero(np.bincount(cells[following < 0] >> 8)).tolist():
                self._fill(number)
            following = self._table.take(cells)
        return following

    def _fill(self, number: int) -> None:
        self._table[number] = 0
        for group, state in self._steps(self.states[number]):
            following = self._number(state)  # may replace the table
            self._table[number, group] = following

    def _number(self, state: Hashable) -> int:
        if state not in self._numbers:
            count = self._numbers[state] = len(self.states)
            self.states.append(state)
            if count == len(self._table):
                self._table = np.pad(self._table, ((0, count), (0, 0)), constant_values=-1)
        return self._numbers[state]
