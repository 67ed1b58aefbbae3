"""The loop: schedule a batch, run it, and accept the tokens of the one before."""

from __future__ import annotations

import gc
import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from constrained_gen.errors import ConstraintError, Failure
from constrained_gen.kernels.attention.cache import BLOCK_SIZE, CacheSize, KVCache
from constrained_gen.models.memory import (
    EXPECTED_TOKENS,
    cache_memory,
    is_out_of_memory,
    largest_cache,
)
from constrained_gen.runtime import config as sizes
from constrained_gen.runtime.block_manager import BlockManager
from constrained_gen.runtime.fair_share import FairShare
from constrained_gen.runtime.logprobs import LogprobRecorder, Scorer
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.run_ahead import RunAhead
from constrained_gen.runtime.scheduler import Batch, Row, Scheduler
from constrained_gen.runtime.sequence import Sequence
from constrained_gen.runtime.spec_decode import DraftProposer
from constrained_gen.runtime.verifier import DraftVerifier
from constrained_gen.vocabulary import Vocabulary, encoder

_FEWEST_TOKENS = 16  # that a pass is cut down to when memory runs out


class Limits(NamedTuple):
    max_memory: int | None = None  # for the cache, in bytes
    max_rows: int | None = None


class _Launched(NamedTuple):
    """A pass that the device may still be working on."""

    batch: Batch
    rows: list[Row]  # those that have yet to take their tokens or scores
    verifier: DraftVerifier | None
    scorer: Scorer | None
    recorder: LogprobRecorder | None = None


class Runtime:
    """Any thread may call `note_cancelled`. One thread at a time calls the rest.

    `job` is all the sequences that it will ever run, if they are known. Then the cache is sized for
    them, and grows with their outputs.
    """

    def __init__(
        self, runner: ModelRunner, tokenizer: Any, limits: Limits, job: list[Sequence] | None = None
    ):
        self.runner, self._tokenizer, self._limits = runner, tokenizer, limits
        config = replace(runner.config, max_rows=limits.max_rows or runner.config.max_rows)
        is_bound_by_memory = limits.max_memory and any(runner.layout.block_bytes)
        tokens = self._most_tokens = 2**40 if is_bound_by_memory else config.cache_tokens
        rows, self._keeps_prefixes = config.max_rows, job is None
        if job is not None:
            lengths = [len(one.tokens) + min(one.max_new_tokens, EXPECTED_TOKENS) for one in job]
            forks = (fork for one in job[:rows] if one.scoring for fork in one.scoring.branches)
            lengths = sorted([*lengths, *(len(fork.tokens) + BLOCK_SIZE for fork in forks)])[-rows:]
            tokens, rows = min(tokens, sum(lengths)), len(lengths)
        memory = cache_memory(runner.device, limits.max_memory)
        self._size_for = partial(sizes.cache_size, runner.layout, memory, rows=rows)
        self._tokens, size = tokens, self._size_for(tokens)
        with runner.running():
            self.cache = KVCache(runner.layout, size, runner.device)
        self._proposer = self._new_proposer()
        self.scheduler = self._new_scheduler(config, b"")
        on_gpu = runner.device.type == "cuda"
        self._stream: Any = torch.cuda.Stream(runner.device, priority=-1) if on_gpu else None
        self._has_cancelled = False
        self._launched: _Launched | None = None
        self._deferred: list[_Launched] = []  # passes from which some rows have yet to take tokens
        self._share: FairShare | None = None
        self._ahead = RunAhead()
        self._unreported: list[Callable[[], None]] = []  # each tells a caller of a finished row

    @property
    def is_idle(self) -> bool:
        scheduler, passes = self.scheduler, self._launched or self._deferred
        return not (scheduler.waiting or scheduler.running or passes or self._unreported)

    def can_switch(self, runner: ModelRunner) -> bool:
        ours, theirs = (
            (one.layout, one.device, one.width, one.adapter.rope) for one in (self.runner, runner)
        )
        return ours == theirs

    def switch(self, runner: ModelRunner, salt: bytes) -> None:
        """While idle, change the adapter or the weights. A new `salt` hides the old prefixes."""
        self.runner, self.scheduler.embed, self.scheduler.blocks.salt = runner, runner.embed, salt

    def add(self, sequences: list[Sequence], expects_others: bool = False) -> None:
        """One job. Time is shared out from when two overlap, or at once if it `expects_others`."""
        if expects_others or not self.is_idle:
            self._share = self._share or FairShare()
        else:
            self._share, self.scheduler.paused, self.scheduler.chunk = None, set(), sys.maxsize
        self._enqueue(sequences)
        if sequences:
            first = sequences[0]
            # Like calls count as one job, since the server makes one for each choice.
            job = hash((*first.tokens, first.constraint, first.max_new_tokens, len(sequences)))
            reused = self.scheduler.blocks.cached_length(first) if self._share else 0
            for sequence in sequences:
                sequence.job, sequence.reused = job, reused

    def _enqueue(self, sequences: list[Sequence]) -> None:
        for sequence in self.scheduler.in_order(sequences):
            self.scheduler.add(sequence)
            self._has_cancelled |= sequence.is_cancelled

    def note_cancelled(self) -> None:
        """Sequences that have been marked as cancelled end at the next step."""
        self._has_cancelled = True

    def step(self) -> None:
        """A failure that is not one row's ends every sequence, with `exception` set."""
        try:
            with self.runner.running():
                self._step()
            return
        except Exception as error:
            if not is_out_of_memory(error) or self.scheduler.config.max_tokens <= _FEWEST_TOKENS:
                self.fail(error)
                return
        gc.collect()  # the traceback's frames held the pass's tensors
        self._shrink()

    def _step(self) -> None:
        scheduler = self.scheduler
        if self._has_cancelled:
            self._has_cancelled = False
            scheduler.drop_cancelled()
        if self._tokens < self._most_tokens:
            self._grow_if_full()
        if (share := self._share) is None:
            self._run_pass()
        else:
            share.begin(scheduler)
            # A GPU's pass takes its time in the step after its launch.
            is_light = self._launched.batch.is_light if self._launched else bool(scheduler.paused)
            share.end(is_light, 0 if self._resume() else self._run_pass())
        if not (scheduler.running and scheduler.config.pipeline_rows):
            self._report()

    def _resume(self) -> bool:
        """Goes on with the oldest deferred rows that are not paused, if there are any."""
        for index, launched in enumerate(self._deferred):
            if any(row.sequence.job not in self.scheduler.paused for row in launched.rows):
                self._accept(self._deferred.pop(index))
                return True
        return False

    def _run_pass(self) -> int | None:
        """Returns the `prompt_tokens` of its batch; None if there was nothing to do."""
        scheduler = self.scheduler
        before, runs_ahead = self._launched, self._ahead.is_due(scheduler, self.runner)
        batch = scheduler.schedule(
            not (before or self._deferred), has_drafts=not (runs_ahead or self._ahead.has_pass)
        )
        self._launched = self._launch(batch) if batch.tokens else None
        if before:
            self._accept(before)
        elif not batch.tokens:
            if (scheduler.running or scheduler.waiting) and not scheduler.paused:
                self._make_room()
            return None
        if self._launched and not self._can_overlap():
            before, self._launched = self._launched, None
            if before.verifier and runs_ahead:
                picks = before.verifier.first_picks
                self._ahead.launch(self.runner, self.cache, scheduler, before.batch, picks)
            self._accept(before)
        return batch.prompt_tokens

    def _put_off(self, report: Callable[[Sequence], None], sequence: Sequence) -> None:
        """Its caller will take the GIL to parse it, so a GPU should get its next pass first."""
        self._unreported.append(partial(report, sequence))

    def _report(self) -> None:
        while self._unreported:
            self._unreported.pop(0)()

    def _grow_if_full(self) -> None:
        if sum(len(one.tokens) for one in self.scheduler.running) > self._tokens:
            self._tokens = min(2 * self._tokens, self._most_tokens)
            blocks = tuple(map(max, self._size_for(self._tokens).blocks, self.cache.size.blocks))
            self.cache.grow(blocks)
            self.scheduler.blocks.grow(blocks)

    def _can_overlap(self) -> bool:
        """Whether it pays to launch the next pass before this one is over."""
        config, running = self.scheduler.config, self.scheduler.running
        if config.pipeline_rows is None:
            return False
        if len(running) >= config.pipeline_rows:
            return True
        is_prefilling = any(
            one.is_branching or not (one.in_flight or one.is_decoding) for one in running
        )
        return is_prefilling or self.scheduler.may_admit

    def _launch(self, batch: Batch) -> _Launched:
        cache, copies = self.cache, batch.copies
        for group, pairs in copies.blocks.items():
            cache.copy_blocks(group, pairs)
        if copies.states:
            cache.copy_states(copies.states)
        if (logits := self._ahead.logits_for(batch)) is None:
            logits = self.runner.forward(
                cache, batch.tokens, batch.segments, batch.wanted, batch.prompts
            )
        if copies.snapshots:
            cache.copy_states(copies.snapshots)
        if logits is None:
            return _Launched(batch, batch.rows, None, None)
        scoring = [row for row in batch.rows if row.sequence.scoring]
        scorer = Scorer(logits, scoring) if scoring else None
        # Grammar states are made here, while the device works on the prompts.
        rows = [
            row for row in batch.rows if row.sequence.grammar_state or self._start(row.sequence)
        ]
        if not rows:
            return _Launched(batch, batch.rows, None, scorer)
        if len(rows) < len(batch.rows):
            logits = logits[[row.offset + at for row in rows for at in range(row.count)]]
            offset = 0
            for row in rows:
                row.offset, offset = offset, offset + row.count
        verifier = DraftVerifier(logits, rows, self.runner.uses_triton, self._stream)
        recorder = None
        if recording := [row for row in rows if row.sequence.top_logprobs]:
            picks, uses_triton = verifier.first_picks, self.runner.uses_triton
            recorder = LogprobRecorder(logits, recording, picks, uses_triton, self._stream)
        return _Launched(batch, batch.rows, verifier, scorer, recorder)

    def _start(self, sequence: Sequence) -> bool:
        """Prepares it for its first token. False if it is only scored, or has failed."""
        if sequence.scoring:
            return False
        try:
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.start()
        except ConstraintError as error:
            self.scheduler.finish(sequence, Failure("decoding", str(error)))
        return not sequence.is_finished

    def _accept(self, launched: _Launched) -> None:
        _, rows, verifier, scorer, recorder = launched
        self._report()
        try:
            if verifier:
                verifier.accept(self._share.timer if self._share else None)
        finally:  # rows that run out of memory here go on with the tokens that they have taken
            deferred = [row for row in verifier.deferred if not row.taken] if verifier else []
            if recorder:
                recorder.accept(deferred)
        if scorer:
            scorer.accept()
        ended = verifier.ended if verifier else {}
        if deferred:
            self._deferred.append(launched._replace(rows=deferred, scorer=None))
            rows = [row for row in rows if row not in deferred]
        for row in rows:
            sequence = row.sequence
            if sequence.is_finished:
                continue
            if sequence.scoring:
                sequence.unscored -= 1
                if sequence.in_flight and not (sequence.unscored or sequence.is_branching):
                    self.scheduler.finish(sequence)
                continue
            sequence.in_flight, sequence.computed = False, row.position + (row.taken or 1)
            if self._proposer and row.proposal.tokens and row.taken:
                self._proposer.note(sequence, row.proposal, row.taken)
            if sequence in ended:
                if report := sequence.on_progress:
                    sequence.on_progress = partial(self._put_off, report)
                error = ended[sequence]
                self.scheduler.finish(sequence, Failure("decoding", error) if error else None)
            elif sequence.is_streamed and sequence.on_progress:
                sequence.on_progress(sequence)
        self._ahead.note(rows, self.scheduler.config.run_ahead_after or 0)

    def _make_room(self) -> None:
        """The first sequence does not fit the cache even alone: enlarge the cache, or fail it."""
        scheduler, layout = self.scheduler, self.runner.layout
        if len(scheduler.running) > 1:
            return
        sequence = next(iter(scheduler.running or scheduler.waiting))
        size, length = self.cache.size, len(sequence.tokens)
        room = largest_cache(self.runner.device, size.bytes(layout))
        remedy = "free some memory"
        if (limit := self._limits.max_memory) and limit <= room:
            room, remedy = limit, "raise max_memory"
        # Room for its output to double, and not for its budget, which may be the whole context.
        more = min(sequence.tokens_left, max(length - sequence.prompt_length, EXPECTED_TOKENS))
        row_size = partial(sizes.size_for_row, layout)
        lengths = range(length, length + more + 1)
        fitting = bisect_right(lengths, room, key=lambda count: row_size(count).bytes(layout))
        needed = row_size(lengths[max(fitting - 1, 0)])
        resized = sizes.resized(layout, size, needed, room)
        if resized not in (None, size):
            self._enqueue(self._restart(scheduler.config, resized))
            return
        failure = Failure(
            "out_of_memory",
            f"The row needs more than the {room:,} bytes of cache that there are, at {length:,} "
            f"tokens. Shorten it, or {remedy}.",
        )
        if scheduler.running:
            scheduler.finish(sequence, failure)
        else:
            scheduler.drop_waiting(scheduler.waiting.popleft(), failure)

    def _shrink(self) -> None:
        """After running out of memory: halve the passes, and prefill every sequence again."""
        config = self.scheduler.config
        tokens, logits = config.max_tokens // 2, max(config.max_logits // 2, 1)
        for sequence in self._restart(replace(config, max_tokens=tokens, max_logits=logits)):
            if sequence.has_ended:  # in the pass that failed
                sequence.finish()
            else:
                self.scheduler.add(sequence)

    def fail(self, error: Exception) -> None:
        for sequence in self._restart(self.scheduler.config):
            sequence.fail(error)
        self._report()

    def _restart(
        self, config: sizes.RuntimeConfig, size: CacheSize | None = None
    ) -> list[Sequence]:
        """Empties the cache, which may be half written, and returns the unfinished sequences."""
        old, self._launched, self._ahead = self.scheduler, None, RunAhead()
        self._deferred = []
        if size:
            layout, device = self.cache.layout, self.cache.device
            self.cache = KVCache(layout, CacheSize((1,) * len(size.blocks), 0), device)  # frees it
            self.cache = KVCache(layout, size, device)
        self.scheduler = self._new_scheduler(config, old.blocks.salt)
        unfinished = [one for one in (*old.running, *old.waiting) if not one.is_finished]
        for sequence in unfinished:
            sequence.leave_cache()
        return unfinished

    def _new_scheduler(self, config: sizes.RuntimeConfig, salt: bytes) -> Scheduler:
        runner = self.runner
        blocks = BlockManager(runner.layout, self.cache.size, self._keeps_prefixes)
        blocks.salt = salt
        return Scheduler(config, blocks, self._proposer, runner.adapter.rope.switch, runner.embed)

    def _new_proposer(self) -> DraftProposer | None:
        runner, tokenizer = self.runner, self._tokenizer
        if runner.layout.states:  # a recurrent state cannot be rolled back past a rejected token
            return None
        vocabulary, encode = Vocabulary.of(tokenizer), encoder(tokenizer)
        return DraftProposer(vocabulary, encode, runner.width, runner.cost, runner.weight_bytes)
