"""The log-probabilities of given continuations, each of which shares its prompt's cache."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from constrained_gen.runtime.sequence import Branch, Scoring, Sequence

_TOKEN_IDS = 2**32  # more than any vocabulary has
_TOKENS_PER_JOB = 2**24  # limits host memory: a row may need its own copy of the prompt's ids
_PROMPTS_PER_SEARCH = 256  # which must stay in the cache from round to round
_FIRST_WIDTH = 3  # rows that a prompt's first round scores; each round doubles it

Rows = list[list[int]]


class Continuations(NamedTuple):
    prompt: list[int]
    rows: Rows  # the tokens of each continuation; prompts with the same list share its trie
    biases: list[float]  # one to add to each row's log-probability


def search_groups(
    work: list[Continuations], eos: list[int], margin: float | None
) -> Iterator[dict[int, Search]]:
    """A search for each prompt, by its number, in groups that are to run together.

    With a `margin`, rows are scored in rounds, best first. One whose log-probability is sure to be
    that far below the best is skipped, and gets -inf.
    """
    distinct = {id(one.rows): one.rows for one in work}
    tries = {key: _Trie(rows, eos, margin is not None) for key, rows in distinct.items()}
    group, size = {}, 0
    for number, (prompt, rows, biases) in enumerate(work):
        group[number] = Search(number, prompt, tries[id(rows)], biases, margin)
        size += len(prompt) * (len(rows) + 1)
        is_full = size > _TOKENS_PER_JOB or (margin and len(group) == _PROMPTS_PER_SEARCH)
        if is_full or number == len(work) - 1:
            yield group
            group, size = {}, 0


class _Trie:
    """A trie of the rows, which lays out the array of the log-probabilities that they need.

    That of a node's token is at the node's number, and the root's is 0. Those of EOS after each row
    come last. With `with_siblings`, scoring a row also records the other children of its nodes.
    """

    def __init__(self, rows: Rows, eos: list[int], with_siblings: bool):
        self.rows, self._eos, self._with_siblings = rows, eos, with_siblings
        # Each node by its parent and its token, in one int: a container for each of them would
        # keep the garbage collector busy.
        self._nodes: dict[int, int] = {}
        self._paths = list(map(self._insert, rows))
        self._endings: dict[int, range] = {}
        self.size = len(self._nodes) + 1
        for node in dict.fromkeys(path[-1] for path in self._paths):
            self._endings[node] = range(self.size, self.size + len(eos))
            self.size += len(eos)
        self.steps = np.fromiter(chain.from_iterable(self._paths), np.int64)
        self.starts = np.cumsum([0, *map(len, self._paths[:-1])])  # of each row in `steps`
        self.ends = np.array([self._endings[path[-1]] for path in self._paths], np.int64)
        self.lasts = self.ends[:, 0] if eos else np.array([path[-1] for path in self._paths])
        firsts = {row[0]: path[1] for row, path in zip(rows, self._paths, strict=True) if row}
        self.root = _lookups((0, *pair) for pair in (*firsts.items(), *self._eos_after(0)))
        # Without EOS, a row that begins another is scored along with that one.
        parents = {node for path in self._paths for node in path[:-1]}
        self.longest = [at for at, path in enumerate(self._paths) if eos or path[-1] not in parents]
        self._branches: dict[int, Branch] = {}

    def branch(self, number: int) -> Branch:
        """What to run to score a row. Its last token is an input only if EOS is scored after it."""
        if number not in self._branches:
            row, path = self.rows[number], self._paths[number]
            tokens = row if self._eos else row[:-1]
            nodes = path[1 : len(tokens) + 1]
            if self._with_siblings:
                found = [(at, *pair) for at, node in enumerate(nodes) for pair in self._after(node)]
            else:
                found = [*zip(range(len(row)), row[1:], path[2:], strict=False)]
                found += [(len(row) - 1, *pair) for pair in self._eos_after(path[-1]) if row]
            self._branches[number] = Branch(tokens, _lookups(found))
        return self._branches[number]

    def _insert(self, row: list[int]) -> tuple[int, ...]:
        nodes, node = self._nodes, 0
        return 0, *[
            node := nodes.setdefault(node * _TOKEN_IDS + one, len(nodes) + 1) for one in row
        ]

    @cached_property
    def _children(self) -> dict[int, list[tuple[int, int]]]:
        children: dict[int, list[tuple[int, int]]] = {}
        for key, node in self._nodes.items():
            children.setdefault(key // _TOKEN_IDS, []).append((key % _TOKEN_IDS, node))
        return children

    def _after(self, node: int) -> list[tuple[int, int]]:
        """Each token that may follow it, with the index of its value."""
        return [*self._children.get(node, ()), *self._eos_after(node)]

    def _eos_after(self, node: int) -> Iterator[tuple[int, int]]:
        return zip(self._eos, self._endings.get(node, ()), strict=False)


def _lookups(found: Iterable[tuple[int, int, int]]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(found), np.int64).reshape(-1, 3).T


class Search:
    """Scores one prompt's rows by branch and bound: no row is more probable than its prefix."""

    def __init__(
        self, number: int, prompt: list[int], trie: _Trie, biases: list[float], margin: float | None
    ):
        self._number, self._prompt, self._trie = number, prompt, trie
        self._biases, self._margin = biases, margin
        self._values, self._is_known = np.zeros(trie.size), np.arange(trie.size) == 0
        self._width = 0

    def next_round(self) -> list[Sequence]:
        """The sequences to run next; none once the search is over.

        The first round runs the prompt. With no margin, it also runs every row that fits one pass.
        """
        trie = self._trie
        width, self._width = self._width, 2 * self._width or _FIRST_WIDTH
        if not width:
            branches = map(trie.branch, trie.longest) if self._margin is None else ()
            last = Branch(self._prompt[-1:], trie.root)
            return [self._sequence(self._prompt, last, [one for one in branches if one.tokens])]
        if self._margin is None:
            numbers = [at for at in trie.longest if not self._is_known[trie.lasts[at]]]
        else:
            numbers = self._most_promising(self._margin)[:width]
        return [self._sequence(self._prompt + one.tokens, one) for one in map(trie.branch, numbers)]

    def totals(self) -> torch.Tensor:
        is_scored = self._is_known[self._trie.lasts]
        return torch.from_numpy(np.where(is_scored, self._bounds(), -math.inf))

    def _most_promising(self, margin: float) -> list[int]:
        """Unscored rows that may still win. Of those with the same known prefix, only the best."""
        trie, bounds = self._trie, self._bounds()
        is_scored = self._is_known[trie.lasts]
        is_open = ~is_scored & (bounds > bounds.max(where=is_scored, initial=-math.inf) - margin)
        known = np.add.reduceat(self._is_known[trie.steps], trie.starts, dtype=np.int64)
        nodes, best = trie.steps[trie.starts + known - 1].tolist(), dict[int, int]()
        order = np.argsort(-bounds, kind="stable")
        for number in order[is_open[order]].tolist():
            best.setdefault(nodes[number], number)
        return list(best.values())

    def _bounds(self) -> NDArray[np.float64]:
        """The log-probability of as much of each row as is known."""
        trie, values = self._trie, self._values
        with np.errstate(invalid="ignore"):  # the caller reports NaN
            bounds = np.add.reduceat(values[trie.steps], trie.starts) + self._biases
            if trie.ends.size:
                ends = np.logaddexp.reduce(values[trie.ends], axis=1)
                bounds += np.where(self._is_known[trie.lasts], ends, 0)
        return np.asarray(bounds)

    def _sequence(
        self, tokens: list[int], ending: Branch, branches: Iterable[Branch] = ()
    ) -> Sequence:
        scoring = Scoring(ending, deque(branches), self._values, self._is_known)
        length = len(self._prompt)
        return Sequence(tokens, scoring=scoring, shared_length=length, number=self._number)
