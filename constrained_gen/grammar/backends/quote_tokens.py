"""The tokens that go on with a quote, found from the source's side and not the vocabulary's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.substrings import Offsets, Source, Stretch, after
from constrained_gen.automata.regular.terms import EMPTY
from constrained_gen.grammar.backends.token_groups import Groups, Spellings, Terms, spellings
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

Ids = NDArray[np.intp]
_FEW_PLACES = 24  # past these, it pays to step them all at once
_MARK = ord('"')


class QuoteTokens:
    """The vocabulary as a trie in arrays. A node's number is 1 + the index of the edge into it."""

    def __init__(self, vocabulary: Vocabulary):
        self._spellings = spellings(vocabulary)
        by_length, columns = self._spellings.columns
        nodes, levels, count = np.zeros(len(columns[0]), np.int64), [], 1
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
        self._ids, self._nodes = by_length[: len(ends)][order], ends[order]
        self._firsts = self._nodes.searchsorted(np.arange(count + 1))  # in those two, by node
        self._depths = np.repeat(np.arange(len(levels) + 1), [1, *map(len, levels)])
        self._closing: dict[int, Any] = {}  # a trie of the tokens' texts up to and with a mark
        for token in self._spellings.quoted_ids.tolist():
            node, data = self._closing, self._spellings.data[token]
            for byte in data[: data.rindex(_MARK) + 1]:
                node = node.setdefault(byte, {})
                if byte == _MARK:
                    node.setdefault(-1, []).append(token)

    def inside(self, stretch: Stretch) -> dict[int, int]:
        """The tokens after which the quote is still open, each with the first place that it has."""
        places, live = stretch.places, stretch.live
        offsets = places.starts[live] + stretch.length
        nodes = self._deepest(places.source)[offsets]
        lengths = np.minimum(self._depths[nodes], places.lasts[live] - offsets)
        if len(live) > _FEW_PLACES:
            return self._inside_many(live, nodes, lengths)
        found: dict[int, int] = {}
        for place, node, size in zip(live.tolist(), nodes.tolist(), lengths.tolist(), strict=True):
            while node:
                if self._depths.item(node) <= size:
                    for index in range(self._firsts.item(node), self._firsts.item(node + 1)):
                        found.setdefault(self._ids.item(index), place)
                node = self._parents.item(node)
        return found

    def _inside_many(self, live: Offsets, nodes: Offsets, lengths: Ids) -> dict[int, int]:
        while len(deep := np.flatnonzero(self._depths[nodes] > lengths)):
            nodes[deep] = self._parents[nodes[deep]]
        none = np.iinfo(np.int32).max
        first = np.full(len(self._parents), none, np.int32)  # the first place, by node
        np.minimum.at(first, nodes, live)
        reached = np.flatnonzero(first != none)
        while len(reached := reached[reached > 0]):
            parents = self._parents[reached]
            np.minimum.at(first, parents, first[reached])
            reached = np.unique(parents)
        places = first[self._nodes]
        kept = np.flatnonzero(places != none)
        return dict(zip(self._ids[kept].tolist(), places[kept].tolist(), strict=True))

    def closing(self, stretch: Stretch) -> Iterator[int]:
        """The tokens that end the quote, whatever they hold behind it."""
        stack = [(stretch, self._closing)]
        while stack:
            term, node = stack.pop()
            for byte in term.next_bytes & node.keys():
                following = term.after(byte)
                if following is EMPTY:
                    yield from node[byte][-1]
                elif isinstance(following, Stretch):
                    stack.append((following, node[byte]))

    def endings(self, stretch: Stretch) -> dict[int, bytes]:
        """For each token of `inside`, the shortest rest of the quote after it."""
        data, pattern, ending = self._spellings.data, stretch.pattern, stretch.places.ending
        return {
            token: ending(
                place, stretch.length + len(data[token]), pattern and after(pattern, data[token])
            )
            for token, place in self.inside(stretch).items()
        }

    def _deepest(self, source: Source) -> NDArray[np.int32]:
        """By offset, the last node that the source leads to from there."""
        if self not in source.notes:
            deepest = np.zeros(len(source.bytes), np.int32)
            starts, nodes = np.arange(len(deepest)), np.zeros(len(deepest), np.int64)
            depth = 0
            while len(starts):
                edges = nodes << 8 | source.bytes.take(starts + depth, mode="clip")
                index = self._edges.searchsorted(edges)
                found = self._edges[index] == edges
                starts, nodes, depth = starts[found], index[found] + 1, depth + 1
                deepest[starts] = nodes
            source.notes[self] = deepest
        known: NDArray[np.int32] = source.notes[self]
        return known


quote_tokens = per_vocabulary(1)(QuoteTokens)


class QuoteGroups:
    """As `Spellings.groups`, for terms that have a quote among them.

    No two tokens lead to the same term there, so those that have the same ending are a group.
    """

    def __init__(self, terms: Terms, spelt: Spellings):
        self._spellings = spelt
        self._others = tuple(term for term in terms if not isinstance(term, Stretch))
        tokens = quote_tokens(spelt.vocabulary)
        endings = [tokens.endings(term) for term in terms if isinstance(term, Stretch)]
        ids = [token for token in set().union(*endings) if not spelt.quoted[token]]
        others = self._other_groups().labels[ids].tolist()
        numbers: dict[Hashable, int] = {}
        self.rests: list[tuple[bytes | None, ...]] = []  # of each quote, by group
        self._examples: list[int] = []
        found = []
        for token, other in zip(ids, others, strict=True):
            rests = tuple([one.get(token) for one in endings])
            found.append(numbers.setdefault((other, rests), len(numbers)))
            if found[-1] == len(self.rests):
                self.rests.append(rests)
                self._examples.append(token)
        self._ids, self._numbers = np.array(ids, np.intp), np.array(found, np.uint32)

    def __call__(self) -> Groups:
        """Made anew each time, since a label for every id is too much to keep for every state."""
        labels, examples = self._other_groups()
        if examples:  # what is left of those groups needs examples that go on with no quote
            labels = labels.astype(np.uint32)
            labels[self._ids] = 0
            left = np.full(len(examples) + 1, -1)
            left[labels] = np.arange(len(labels))
            kept = np.flatnonzero(left[1:] >= 0) + 1
            renumbered = np.zeros(len(left), np.uint32)
            renumbered[kept] = np.arange(1, len(kept) + 1)
            labels, examples = renumbered[labels], left[kept].tolist()
        labels[self._ids] = self._numbers + (len(examples) + 1)
        return Groups(labels, examples + self._examples)

    def _other_groups(self) -> Groups:
        found = self._spellings.groups(self._others, True) if self._others else None
        if found and found.examples:
            return found
        return Groups(np.zeros(self._spellings.width, np.uint32), [])
