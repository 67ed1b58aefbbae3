"""The log-probabilities of given continuations, each of which shares its prompt's cache."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray

from constrained_gen.errors import ConstraintError
from constrained_gen.runtime.driver import Job
from constrained_gen.runtime.sequence import Branch, Scoring, Sequence

_TOKENS_PER_JOB = 2**24  # each row that needs a sequence holds a list of its prompt's ids
_PROMPTS_PER_SEARCH = 256  # which must stay in the cache from round to round
_FIRST_WIDTH = 3  # rows of a prompt in its first round; each round doubles it

Rows = list[list[int]]


def score(
    work: list[tuple[list[int], Rows, list[float]]],
    eos: list[int],
    submit: Callable[[Job], None],
    totals: list[torch.Tensor],
    margin: float | None = None,
) -> Generator[Job | list[int], None, None]:
    """For each prompt and its rows, add to `totals` the log-probability of each row and then any
    of `eos`, if there are any, plus the row's bias.

    With a `margin`, rows are read in rounds, best first. One that is sure to be that far below the
    best is not read, and gets -inf. This needs a cache that outlives a job.

    Yields the job to wait for, and the numbers of the prompts that are done.
    """
    distinct = {id(rows): rows for _, rows, _ in work}
    tries = {key: _Trie(rows, eos, margin is not None) for key, rows in distinct.items()}
    while len(totals) < len(work):
        searches, size = [], 0
        for number in range(len(totals), len(work)):
            prompt, rows, biases = work[number]
            searches.append(_Search(number, prompt, tries[id(rows)], biases, margin))
            size += len(prompt) * (len(rows) + 1)
            if size > _TOKENS_PER_JOB or (margin and len(searches) == _PROMPTS_PER_SEARCH):
                break
        first, sequences = len(totals), [one for search in searches for one in search.next_round()]
        while sequences:
            with closing(Job(sequences, False)) as job:
                submit(job)
                left, sequences = Counter(one.number for one in sequences), []
                while job.remaining:
                    yield job
                    for sequence in job.take_finished():
                        search = searches[sequence.number - first]
                        if sequence.error:
                            raise ConstraintError(f"Prompt {sequence.number}: {sequence.error}")
                        left[sequence.number] -= 1
                        if not left[sequence.number]:
                            sequences += (more := search.next_round())
                            if not more:
                                yield [sequence.number]
        totals += [search.totals() for search in searches]


class _Trie:
    """Gives a cell to each log-probability that rows need: a node's own number to its token, and
    later ones to the EOS tokens after each row. The root's cell holds 0.

    `with_siblings`: reading a row also looks up each token that another row has in its place.
    """

    def __init__(self, rows: Rows, eos: list[int], with_siblings: bool):
        self.rows, self._eos, self._with_siblings = rows, eos, with_siblings
        self._children: list[dict[int, int]] = [{}]
        self._paths = list(map(self._insert, rows))
        self._endings: dict[int, range] = {}
        self.size = len(self._children)
        for node in dict.fromkeys(path[-1] for path in self._paths):
            self._endings[node] = range(self.size, self.size + len(eos))
            self.size += len(eos)
        self.steps = np.concatenate(self._paths)
        self.starts = np.cumsum([0, *map(len, self._paths[:-1])])  # of each row in `steps`
        self.ends = np.array([self._endings[path[-1]] for path in self._paths], np.int64)
        self.lasts = self.ends[:, 0] if eos else np.array([path[-1] for path in self._paths])
        self.root = np.array([(0, *pair) for pair in self._after(0)], np.int64).reshape(-1, 3).T
        self._branches: dict[int, Branch] = {}

    def branch(self, number: int) -> Branch:
        """With no EOS to follow, a row's last token need not be read."""
        if number not in self._branches:
            row, path = self.rows[number], self._paths[number]
            tokens, lookups = row if self._eos else row[:-1], []
            for at, node in enumerate(path[1 : len(tokens) + 1]):
                if self._with_siblings:
                    pairs = self._after(node)
                elif at + 1 < len(row):
                    pairs = [(row[at + 1], path[at + 2])]
                else:
                    pairs = list(zip(self._eos, self._endings[node], strict=True))
                lookups += [(at, *pair) for pair in pairs]
            self._branches[number] = Branch(tokens, np.array(lookups, np.int64).reshape(-1, 3).T)
        return self._branches[number]

    def _insert(self, row: list[int]) -> list[int]:
        path, children = [0], self._children
        for token in row:
            path.append(children[path[-1]].setdefault(token, len(children)))
            if path[-1] == len(children):
                children.append({})
        return path

    def _after(self, node: int) -> list[tuple[int, int]]:
        """Each token that may follow it, with its cell."""
        endings = zip(self._eos, self._endings.get(node, ()), strict=False)
        return [*self._children[node].items(), *endings]


class _Search:
    """One prompt's rows. A row is no more probable than any of its prefixes."""

    def __init__(
        self, number: int, prompt: list[int], trie: _Trie, biases: list[float], margin: float | None
    ):
        self._number, self._prompt, self._trie = number, prompt, trie
        self._biases, self._margin = biases, margin
        self._values, self._is_known = np.zeros(trie.size), np.arange(trie.size) == 0
        self._width = 0

    def next_round(self) -> list[Sequence]:
        """First the prompt, whose last logits serve every row. With no margin, the rows branch off
        it, and only those that fit no pass are left for a second round."""
        trie = self._trie
        width, self._width = self._width, 2 * self._width or _FIRST_WIDTH
        if not width:
            branches = map(trie.branch, range(len(trie.rows))) if self._margin is None else ()
            last = Branch(self._prompt[-1:], trie.root)
            return [self._sequence(self._prompt, last, [one for one in branches if one.tokens])]
        if self._margin is None:
            numbers = np.flatnonzero(~self._is_known[trie.lasts]).tolist()
        else:
            numbers = self._most_promising(self._margin)[:width]
        return [self._sequence(self._prompt + one.tokens, one) for one in map(trie.branch, numbers)]

    def totals(self) -> torch.Tensor:
        is_read = self._is_known[self._trie.lasts]
        return torch.from_numpy(np.where(is_read, self._bounds(), -math.inf))

    def _most_promising(self, margin: float) -> list[int]:
        """One row for each node where the known part ends, since it tells of its siblings too."""
        trie, bounds = self._trie, self._bounds()
        is_read = self._is_known[trie.lasts]
        is_open = ~is_read & (bounds > bounds.max(where=is_read, initial=-math.inf) - margin)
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
