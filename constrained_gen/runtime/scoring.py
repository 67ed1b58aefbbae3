"""The log-probabilities of given continuations, each of which shares its prompt's cache."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np
import torch

from constrained_gen.errors import ConstraintError
from constrained_gen.runtime.driver import Job
from constrained_gen.runtime.sequence import Scoring, Sequence

_TOKENS_PER_JOB = 2**24  # every sequence holds a list of its prompt's ids
_PROMPTS_PER_SEARCH = 256  # which must stay in the cache from round to round
_FIRST_WIDTH = 3  # rows of a prompt in its first round; each round doubles it

Rows = list[list[int]]
Prefix = tuple[int, ...]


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
    tries = {id(rows): _Trie(rows) for rows in {id(rows): rows for _, rows, _ in work}.values()}
    while len(totals) < len(work):
        searches, size = [], 0
        for number in range(len(totals), len(work)):
            prompt, rows, biases = work[number]
            searches.append(_Search(number, prompt, tries[id(rows)], biases, eos, margin))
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
                        search.note(sequence)
                        left[sequence.number] -= 1
                        if not left[sequence.number]:
                            sequences += (more := search.next_round())
                            if not more:
                                yield [sequence.number]
        totals += [search.totals() for search in searches]


class _Trie:
    def __init__(self, rows: Rows):
        self.rows = list(map(tuple, rows))
        following: dict[Prefix, dict[int, None]] = {row: {} for row in self.rows}
        for row in self.rows:
            for length, token in enumerate(row):
                following.setdefault(row[:length], {})[token] = None
        self.children = {prefix: list(tokens) for prefix, tokens in following.items()}


class _Search:
    """One prompt's rows. A row is no more probable than any of its prefixes."""

    def __init__(
        self,
        number: int,
        prompt: list[int],
        trie: _Trie,
        biases: list[float],
        eos: list[int],
        margin: float | None,
    ):
        self._number, self._prompt, self._trie = number, prompt, trie
        self._eos, self._margin = eos, margin
        self._biases = dict(zip(trie.rows, biases, strict=True))
        self._steps: dict[Prefix, float] = {}  # of a prefix's last token, given those before it
        self._ends: dict[Prefix, list[float]] = {}  # of each EOS, given the prefix
        self._width = 0

    def next_round(self) -> list[Sequence]:
        """First the prompt alone, whose last logits serve every row."""
        width, self._width = self._width, 2 * self._width or _FIRST_WIDTH
        if self._margin is None:
            return [] if width else list(map(self._sequence, [(), *filter(None, self._trie.rows)]))
        if not width:
            return [self._sequence(())]
        bounds = [(*self._bound(row), row) for row in self._trie.rows]
        best = max((bound for bound, _, row in bounds if row in self._ends), default=-math.inf)
        # One row for each branch, since reading it tells of its siblings too.
        branches = {
            row[:known]: (bound, row)
            for bound, known, row in bounds
            if row not in self._ends and bound > best - self._margin
        }
        return [self._sequence(row) for _, row in sorted(branches.values(), reverse=True)[:width]]

    def note(self, sequence: Sequence) -> None:
        if sequence.error:
            raise ConstraintError(f"Prompt {sequence.number}: {sequence.error}")
        start = len(self._prompt)
        for position, values in sequence.log_probs.items():
            prefix = tuple(sequence.tokens[start : position + 1])
            for token, value in zip(self._trie.children[prefix], values, strict=False):
                self._steps[(*prefix, token)] = value
            self._ends[prefix] = values[len(values) - len(self._eos) :]

    def totals(self) -> torch.Tensor:
        found = [self._bound(row)[0] if row in self._ends else -math.inf for row in self._trie.rows]
        return torch.tensor(found, dtype=torch.float64)

    def _bound(self, row: Prefix) -> tuple[float, int]:
        """The log-probability of as much of the row as is known, and the length of that."""
        total = self._biases[row]
        for length in range(len(row)):
            if (step := self._steps.get(row[: length + 1])) is None:
                return total, length
            total += step
        ends = self._ends.get(row)
        with np.errstate(invalid="ignore"):  # the caller reports NaN
            return total + (float(np.logaddexp.reduce(ends)) if ends else 0), len(row)

    def _sequence(self, row: Prefix) -> Sequence:
        length, children = len(self._prompt), self._trie.children
        targets = [children[row[:end]] + self._eos for end in range(bool(row), len(row) + 1)]
        scoring = Scoring(length if row else length - 1, targets)
        tokens = self._prompt + list(row)
        return Sequence(tokens, scoring=scoring, shared_length=length, number=self._number)
