"""Which tokens of which sequences go into the next pass."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from constrained_gen.errors import Failure
from constrained_gen.kernels.attention.cache import BLOCK_SIZE, Segment
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.vision import EmbeddedPrompt
from constrained_gen.runtime.block_manager import BlockManager, CacheCopies
from constrained_gen.runtime.config import RuntimeConfig
from constrained_gen.runtime.sequence import Branch, Sequence
from constrained_gen.runtime.spec_decode import NO_DRAFT, Draft, DraftProposer, Source

MOST_PASSED_OVER = 512  # waiting sequences that one step skips, at most
_MOST_OVERTAKING = 4  # rows that run ahead of one that lacks cache; more could keep it out for good
_LENGTH_STEP = 128  # tokens; sorting by less would part neighbours, which often share a prefix
_CANCELLED = Failure("cancelled", "The request was cancelled.")


@dataclass(eq=False, slots=True)
class Row:
    """A sequence that gets logits from a pass."""

    sequence: Sequence
    position: int  # in the sequence, of the token that its first logits follow
    offset: int  # of its first logits among those of the pass
    count: int  # of its positions that get logits
    proposal: Draft = NO_DRAFT  # its first `count - 1` tokens are in the pass
    taken: int = 0  # tokens that it has taken from the pass
    branch: Branch | None = None  # if it scores a continuation of the sequence


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)  # indices of the tokens that get logits
    rows: list[Row] = field(default_factory=list)
    prompts: dict[int, EmbeddedPrompt] = field(default_factory=dict)  # by segment
    copies: CacheCopies = field(default_factory=CacheCopies)
    last_job: int | None = None  # whose prompts were added last
    prompt_tokens: int = 0  # of that job
    is_light: bool = False  # whether some jobs were paused


class Scheduler:
    """First come, first served. Decoding goes first, and prompts fill up the pass in chunks.

    When the cache is full, the newest sequence is preempted, and prefilled again later.
    `FairShare` sets `paused` and `chunk`.
    """

    def __init__(
        self,
        config: RuntimeConfig,
        blocks: BlockManager,
        proposer: DraftProposer | None,
        rope_switch: int | None,
        embed: Callable[[Any], EmbeddedPrompt],
    ):
        self.config, self.blocks = config, blocks
        self.waiting: deque[Sequence] = deque()
        # The oldest first. Each reuses one row and segment to decode: new ones for every token
        # would keep the garbage collector busy.
        self.running: dict[Sequence, tuple[Row, Segment]] = {}
        self._scoring: dict[Sequence, None] = {}  # those of them that are only scored
        self._proposer, self._rope_switch, self.embed = proposer, rope_switch, embed
        self.paused: set[int] = set()  # jobs that sit the next pass out
        self.chunk = sys.maxsize  # once a job has so many prompt tokens in a pass, no more come
        self._lacks_room: Sequence | None = None  # the last one that the cache could not admit

    @property
    def may_admit(self) -> bool:
        """Whether a sequence waits, and the limit on rows leaves room for it."""
        return bool(self.waiting) and len(self.running) < self.config.max_rows

    def add(self, sequence: Sequence) -> None:
        self._set_shift(sequence)
        if sequence.scoring:
            self._keep_fitting(sequence, sequence.scoring.branches)
        self.blocks.expect(sequence)
        self.waiting.append(sequence)

    def in_order(self, job: list[Sequence]) -> list[Sequence]:
        """The order in which to add a job's sequences. On a GPU, its last ones go shortest first.

        Decoding keeps the host busy, and prompts the GPU. So the short ones decode while the GPU
        reads the long ones, and few are left for the end, when it has no prompt to read.
        """
        if self.config.pipeline_rows is None:
            return job
        last = sorted(job[-self.config.max_rows :], key=lambda one: len(one.tokens) // _LENGTH_STEP)
        return job[: len(job) - len(last)] + last

    def schedule(self, is_idle: bool, has_drafts: bool = True) -> Batch:
        """`is_idle` says that no pass is under way. Only then may a sequence be preempted."""
        batch, paused = Batch(is_light=bool(self.paused)), self.paused
        ready = [one for one in self.running if not one.in_flight]
        if paused:
            ready = [one for one in ready if one.job not in paused]
        if self._rope_switch:
            ready = [one for one in ready if not self._restart_if_long(one)]
        decoding = [one for one in ready if one.is_decoding]
        prefilling = [one for one in ready if not one.is_decoding] if decoding != ready else []
        most, pipelined = self.config.max_decoded, self.config.pipeline_rows
        if pipelined and len(self.running) >= pipelined:  # the other half takes the next pass
            most = min(most, (len(self.running) + 1) // 2)
        del decoding[most:]

        if lacking := self._reserve_next(decoding + prefilling, is_idle):
            decoding = [one for one in decoding if one not in lacking]
        has_prompts = bool(prefilling) or self.may_admit
        self._add_decoding(batch, decoding, self.config.max_decoded * has_drafts, has_prompts)
        for sequence in [one for one in self._scoring if one.in_flight and one.job not in paused]:
            self._add_branches(batch, sequence)
        batch.wanted += range(len(batch.tokens))
        for sequence in prefilling:
            if sequence not in lacking:
                self._add_prefill(batch, sequence)
        if not lacking or len(decoding) == most:
            passed_over: list[Sequence] = []
            try:
                self._admit(batch, passed_over)
            finally:
                self.waiting.extendleft(reversed(passed_over))
        batch.copies = self.blocks.end_batch()
        return batch

    def finish(self, sequence: Sequence, failure: Failure | None = None) -> None:
        self.blocks.free(sequence)
        self.running.pop(sequence, None)
        self._scoring.pop(sequence, None)
        sequence.block_keys = []
        sequence.finish(failure)

    def drop_cancelled(self) -> None:
        for sequence in [one for one in self.running if one.is_cancelled]:
            self.finish(sequence, _CANCELLED)
        cancelled = dict.fromkeys(one for one in self.waiting if one.is_cancelled)
        self.waiting = deque(one for one in self.waiting if one not in cancelled)
        for sequence in cancelled:
            self.drop_waiting(sequence, _CANCELLED)

    def drop_waiting(self, sequence: Sequence, failure: Failure) -> None:
        """Fails a sequence that the caller has taken out of `waiting`."""
        self.blocks.expect(sequence, -1)
        self.finish(sequence, failure)

    def preempt(self, sequence: Sequence) -> None:
        self.blocks.free(sequence)
        del self.running[sequence]
        self._scoring.pop(sequence, None)
        self._set_shift(sequence)
        self.blocks.expect(sequence)
        self.waiting.appendleft(sequence)

    def _reserve_next(self, sequences: list[Sequence], is_idle: bool) -> set[Sequence]:
        """Reserves room for one more token of each, preempting if need be. Returns who has none."""
        lacking = set()
        for sequence in [one for one in sequences if not one.computed % BLOCK_SIZE]:
            while sequence in self.running and not self.blocks.reserve(sequence, 1):
                if not is_idle or len(self.running) == 1:
                    lacking.add(sequence)
                    break
                lacking.add(newest := next(reversed(self.running)))
                self.preempt(newest)
        return lacking

    def _add_decoding(
        self, batch: Batch, sequences: list[Sequence], most_tokens: int, has_prompts: bool
    ) -> None:
        """Decoding comes first in a pass, and all its tokens get logits."""
        tokens, drafts, kept = batch.tokens, [NO_DRAFT] * len(sequences), dict[Source, int]()
        if self._proposer and sequences:
            drafts, kept = self._proposer.propose(sequences, most_tokens, has_prompts)
        for sequence, draft in zip(sequences, drafts, strict=True):
            row, segment = self.running[sequence]
            row.offset, row.proposal, row.taken, count = len(tokens), draft, 0, 1
            tokens.append(sequence.tokens[-1])
            if draft.tokens and (most := kept[draft.source]):
                count = self._reserve_draft(sequence, 1 + min(len(draft.tokens), most))
                tokens += draft.tokens[: count - 1]
            row.position = segment.start = sequence.computed
            row.count = segment.length = count
            batch.rows.append(row)
            batch.segments.append(segment)
            sequence.computed += 1
            sequence.in_flight = True

    def _reserve_draft(self, sequence: Sequence, count: int) -> int:
        count = min(count, sequence.tokens_left)
        if self._rope_switch and not sequence.shift:
            count = min(count, self._rope_switch - sequence.computed)
        return self.blocks.reserve(sequence, count)

    def _keep_fitting(self, sequence: Sequence, branches: deque[Branch]) -> None:
        """Drops the branches that cannot run in one pass with their prompt's RoPE frequencies."""
        most = self.config.max_decoded
        if self._rope_switch and not sequence.shift:
            most = min(most, self._rope_switch - len(sequence.tokens))
        fitting = [branch for branch in branches if len(branch.tokens) <= most]
        branches.clear()
        branches.extend(fitting)

    def _add_branches(self, batch: Batch, sequence: Sequence) -> None:
        assert sequence.scoring
        branches, tokens, start = sequence.scoring.branches, batch.tokens, sequence.computed
        most = self.config.max_decoded
        while branches and len(tokens) + (count := len(branches[0].tokens)) <= most:
            if (fork := self.blocks.fork(sequence, count)) is None:
                break
            branch = branches.popleft()
            batch.rows.append(Row(sequence, start, len(tokens), count, branch=branch))
            batch.segments.append(Segment(start, count, *fork, sequence.shift))
            tokens += branch.tokens
            sequence.unscored += 1
        # If not even one branch fits, stop: the next round scores each as a sequence of its own.
        if not (sequence.unscored or (batch.rows and batch.rows[-1].branch)):
            self.finish(sequence)

    def _add_prefill(self, batch: Batch, sequence: Sequence) -> None:
        start, first = sequence.computed, max(sequence.most_cached, sequence.computed)
        logits_left = self.config.max_logits - len(batch.wanted)
        end = min(len(sequence.tokens), first + logits_left)
        count = min(end - start, self.config.max_tokens - len(batch.tokens))
        if sequence.job != batch.last_job and batch.prompt_tokens < self.chunk:
            batch.last_job, batch.prompt_tokens = sequence.job, 0
        if not (sequence.embedded and sequence.embedded.spans):  # one may be longer than a chunk
            count = min(count, self.chunk - batch.prompt_tokens)
        if count <= 0 or not (count := self._reserve_chunk(sequence, count, not batch.tokens)):
            return
        end = start + count
        if sequence.embedded and start < sequence.prompt_length:
            batch.prompts[len(batch.segments)] = sequence.embedded
        if end > first:
            batch.rows.append(Row(sequence, first, len(batch.wanted), end - first))
            batch.wanted += range(len(batch.tokens) + first - start, len(batch.tokens) + count)
            sequence.unscored += bool(sequence.scoring)
        batch.tokens += sequence.tokens[start:end]
        batch.prompt_tokens += count
        batch.segments.append(_segment(sequence, count))
        sequence.computed, sequence.in_flight = end, end == len(sequence.tokens)
        self.blocks.note_prefill(sequence)

    def _reserve_chunk(self, sequence: Sequence, count: int, is_alone: bool) -> int:
        """The size of its next chunk. An image with bidirectional attention is never split."""
        start, spans = sequence.computed, sequence.embedded.spans if sequence.embedded else ()
        for low, high in spans:
            if is_alone and low <= start < high:
                count = max(count, high - start)
        end = start + self.blocks.reserve(sequence, count)
        return max(next((low for low, high in spans if low < end < high), end) - start, 0)

    def _admit(self, batch: Batch, passed_over: list[Sequence]) -> None:
        """Starts waiting sequences while there is room. Those that must wait go to the list."""
        config, paused, most_rows = self.config, self.paused, self.config.max_rows
        if paused and self.waiting and self.waiting[0] is self._lacks_room:
            most_rows = _MOST_OVERTAKING + sum(one.job in paused for one in self.running)
        # Once a pass is full of branches to score, further prompts would only occupy the cache.
        branches = sum(len(one.scoring.branches) for one in self._scoring if one.scoring)
        while (
            self.may_admit
            and len(self.running) < most_rows
            and not (branches > config.max_logits and self.waiting[0].scoring)
            and len(batch.tokens) < config.max_tokens
            and batch.prompt_tokens < self.chunk
            and len(batch.wanted) < config.max_logits
            and len(passed_over) < MOST_PASSED_OVER
        ):
            if self.waiting[0].job in paused or self.blocks.must_wait(self.waiting[0]):
                passed_over.append(self.waiting.popleft())
                continue
            if not self._embed_first():
                continue
            sequence = self.waiting.popleft()
            self.blocks.expect(sequence, -1)
            if not self.blocks.admit(sequence, len(self.running)):
                self.blocks.expect(sequence)
                passed_over.append(sequence)
                self._lacks_room = self._lacks_room if paused else sequence
                break
            self.running[sequence] = Row(sequence, 0, 0, 0), _segment(sequence, 0)
            if sequence.scoring:
                self._scoring[sequence] = None
                branches += len(sequence.scoring.branches)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self._add_prefill(batch, sequence)

    def _embed_first(self) -> bool:
        """Encode the images of the first waiting sequence. If that fails, it leaves the queue."""
        sequence = self.waiting[0]
        try:
            if sequence.images and sequence.embedded is None:
                sequence.embedded = self.embed(sequence.images.load())
        except (Unsupported, ValueError) as error:
            failure = Failure("bad_prompt", f"The images cannot be read: {error}")
            self.drop_waiting(self.waiting.popleft(), failure)
        return not sequence.is_finished

    def _restart_if_long(self, sequence: Sequence) -> bool:
        """Preempts it once LongRoPE changes frequencies, since its cached keys are then stale."""
        crossed = not sequence.shift and len(sequence.tokens) > (self._rope_switch or 0)
        if crossed:
            self.preempt(sequence)
        return crossed

    def _set_shift(self, sequence: Sequence) -> None:
        if self._rope_switch and len(sequence.tokens) > self._rope_switch and not sequence.shift:
            sequence.shift, sequence.block_keys = self._rope_switch, []


def _segment(sequence: Sequence, count: int) -> Segment:
    start, tables, slot = sequence.computed, sequence.tables, sequence.state_slot
    if (prompt := sequence.embedded) is None:
        return Segment(start, count, tables, slot, sequence.shift)
    return Segment(start, count, tables, slot, prompt.shift, prompt.spans)
