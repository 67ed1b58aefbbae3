"""The log-probabilities of given continuations, each of which shares its prompt's cache."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np
import torch

from constrained_gen.errors import ConstraintError
from constrained_gen.runtime.driver import Job
from constrained_gen.runtime.sequence import Scoring, Sequence

_TOKENS_PER_JOB = 2**24  # every sequence holds a list of its prompt's ids

Rows = list[list[int]]


def score(
    work: list[tuple[list[int], Rows]],
    eos: list[int],
    submit: Callable[[Job], None],
    totals: list[torch.Tensor],
) -> Generator[Job | list[int], None, None]:
    """For each prompt and its rows, add to `totals` the log-probability of each row and then EOS.

    Yields the job to wait for, and the numbers of the prompts that are done.
    """
    while len(totals) < len(work):
        families, size = [], 0
        for number in range(len(totals), len(work)):
            prompt, rows = work[number]
            families.append(_sequences(number, prompt, rows, eos))
            if (size := size + len(prompt) * (len(rows) + 1)) > _TOKENS_PER_JOB:
                break
        with closing(Job([one for family in families for one in family], False)) as job:
            submit(job)
            left = {family[0].number: len(family) for family in families}
            while job.remaining:
                yield job
                for sequence in job.take_finished():
                    if sequence.error:
                        raise ConstraintError(f"Prompt {sequence.number}: {sequence.error}")
                    left[sequence.number] -= 1
                    if not left[sequence.number]:
                        yield [sequence.number]
        totals += [_totals(family, work[family[0].number][1], eos) for family in families]


def _sequences(number: int, prompt: list[int], rows: Rows, eos: list[int]) -> list[Sequence]:
    """First the prompt alone, whose last logits serve every row, and then each row with tokens."""
    length, firsts = len(prompt), [row[0] for row in rows if row]
    scorings = [(prompt, Scoring(length - 1, [firsts + eos]))]
    for row in filter(None, rows):
        scorings.append((prompt + row, Scoring(length, [*([token] for token in row[1:]), eos])))
    return [
        Sequence(tokens, scoring=scoring, shared_length=length, number=number)
        for tokens, scoring in scorings
    ]


def _totals(family: list[Sequence], rows: Rows, eos: list[int]) -> torch.Tensor:
    def total(sequence: Sequence) -> float:
        *steps, ends = (sequence.log_probs[at] for at in sorted(sequence.log_probs))
        return sum(step[0] for step in steps) + float(np.logaddexp.reduce(ends))

    (first,) = family[0].log_probs.values()
    later = (start + total(one) for start, one in zip(first, family[1:], strict=False))
    at_once = np.logaddexp.reduce(first[-len(eos) :])
    return torch.tensor([next(later) if row else at_once for row in rows], dtype=torch.float64)
