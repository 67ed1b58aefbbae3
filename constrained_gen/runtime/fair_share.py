"""Sharing the runtime's time between callers, so that a heavy job cannot hold up light ones.

Steps are kept short: prompts are read in chunks that take a bounded time, and a slow grammar's
rows are deferred once it has had its slice of a step. After a slow step, heavy jobs are paused for
about as long as it took. All of this changes when a row gets its tokens, never which.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain, islice
from time import perf_counter as clock

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.runtime.scheduler import MOST_PASSED_OVER, Scheduler

# In seconds.
_QUICK_STEP = 0.05  # only the time beyond this is made up for
_QUICK_ROW = 0.001  # grammar work that takes no longer is not counted
GRAMMAR_SLICE = 0.1  # of a step, for the rows of one constraint
PREFILL_SLICE = 0.25  # what a step with prompts should take
_HALF_LIFE = 5.0  # of the grammar time that counts against a job

# A job weighs as much as its rows' tokens that were not cached, and its grammar time at this rate.
_TOKENS_PER_SECOND = 1000
# Jobs are paused only beside one that is so many times lighter. Like jobs gain from one batch.
_LIGHTER, _LEAST_HEAVY = 4, 256
_LEAST_CHUNK = 4  # times `free_tokens`; with fewer, much of a pass would only read the weights


class GrammarTimer:
    """Times the grammar work of one step, by constraint."""

    def __init__(self) -> None:
        self.seconds: defaultdict[CompiledConstraint | None, float] = defaultdict(float)
        self._timed: CompiledConstraint | None = None
        self._since = 0.0

    def switch(self, constraint: CompiledConstraint | None) -> bool:
        """The time from here on is that constraint's. Returns whether it has any left."""
        now, seconds = clock(), self.seconds
        if now - self._since > _QUICK_ROW and self._timed:
            seconds[self._timed] += now - self._since
        self._timed, self._since = constraint, now
        return constraint not in seconds or seconds[constraint] < GRAMMAR_SLICE


class FairShare:
    """Call `begin` and `end` around each step."""

    def __init__(self) -> None:
        self.timer = GrammarTimer()
        self._grammar_seconds: dict[CompiledConstraint | None, float] = {}
        self._owed = 0.0  # the time that light jobs are due
        self._chunk = 0
        self._began = 0.0

    def begin(self, scheduler: Scheduler) -> None:
        """Tells the scheduler which jobs sit this step out, and how much of prompts to read."""
        self.timer, self._began, config = GrammarTimer(), clock(), scheduler.config
        scheduler.paused = self._heavy_jobs(scheduler) if self._owed > 0 else set()
        if not scheduler.paused:
            self._owed = min(self._owed, 0)
        if config.pipeline_rows is None:  # on a GPU, a full pass is quick
            scheduler.chunk = self._chunk = max(self._chunk, _LEAST_CHUNK * config.free_tokens)

    def end(self, was_light: bool, prompt_tokens: int | None) -> None:
        """`prompt_tokens` is of the pass that the step ran, and None if it had nothing to do."""
        seconds = clock() - self._began
        if prompt_tokens is None:
            self._owed = 0
        else:
            self._owed += -seconds if was_light else max(seconds - _QUICK_STEP, 0)
        if prompt_tokens and (seconds > PREFILL_SLICE or prompt_tokens == self._chunk):
            # The cost of a token grows with its position, so a chunk may only double.
            self._chunk = int(prompt_tokens * PREFILL_SLICE / max(seconds, PREFILL_SLICE / 2))
        kept, totals = 0.5 ** (seconds / _HALF_LIFE), self.timer.seconds
        for constraint, earlier in self._grammar_seconds.items():
            totals[constraint] += kept * earlier
        self._grammar_seconds = {key: one for key, one in totals.items() if one > _QUICK_STEP}

    def _heavy_jobs(self, scheduler: Scheduler) -> set[int]:
        """Empty unless there is a light one."""
        weights: defaultdict[int, float] = defaultdict(float)
        constraints = set()
        for one in chain(scheduler.running, islice(scheduler.waiting, MOST_PASSED_OVER)):
            weights[one.job] += max(len(one.tokens) - one.reused, 1)
            constraints.add((one.job, one.constraint))
        for job, constraint in constraints:
            weights[job] += _TOKENS_PER_SECOND * self._grammar_seconds.get(constraint, 0)
        most = max(weights.values(), default=0)
        heavy = {job for job, weight in weights.items() if _LIGHTER * weight > most}
        return heavy if most > _LEAST_HEAVY and len(heavy) < len(weights) else set()
