"""Taking each row's tokens from one pass, for as long as they agree with its draft.

Every token is the one that `generate` would choose from its masked logits. A draft that agrees
only means that the logits for the next token are in the same pass.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import fill_bitmasks
from constrained_gen.masks.apply import host_mask
from constrained_gen.runtime.sampler import UNSURE, NoiseSource, Sampler
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import Sequence

# A model that has just wanted a forbidden token will likely do so again. On a GPU, its next
# bitmasks are made during the pass, which saves a round trip.
_EARLY_BITMASKS = 8
_NOT_FINITE = (
    "The model's logits hold NaN or infinity, so there is nothing to sample from. Load it in "
    "bfloat16 or float32, or run doctor(model, tokenizer)."
)


class AsyncCopy:
    """A tensor on its way to the host. Reading it does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor):
        self._host = tensor.to("cpu", non_blocking=True)
        self._done: Any = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def numpy(self) -> NDArray[Any]:
        if self._done:
            self._done.synchronize()
        return self._host.numpy()


class DraftVerifier:
    """Queues sampling while the pass is still running; `accept` reads the tokens later.

    `stream` is for the masking that `accept` needs, which must not wait for the next pass.
    """

    def __init__(self, logits: Tensor, rows: list[Row], noise: NoiseSource, stream: Any):
        self.ended: dict[Sequence, str | None] = {}  # with the error, if there was one
        self._rows, self._stream, self._device = rows, stream, logits.device
        self._sampler = sampler = Sampler(logits, rows, noise)
        early = [
            row for row in rows if row.sequence.early_bitmasks and self._is_far_from_budget(row)
        ]
        early, bitmasks = self._bitmasks(early)
        free = [row for row in rows if row.sequence.grammar_state is None]
        unconstrained = [row.offset + at for row in free for at in range(row.count)]
        # The offsets whose picks need no check by a grammar: they were masked, or have none.
        self._final = {*unconstrained, *(row.offset for row in early)}
        unsure = list(filterfalse(self._final.__contains__, range(len(logits))))
        self._order: list[int] = []
        picks = []
        for offsets, pick in (
            ([row.offset for row in early], partial(sampler.masked, bitmasks=bitmasks)),
            (unconstrained, partial(sampler.masked, bitmasks=None)),
            (unsure, sampler.unmasked),
        ):
            if offsets:
                picks.append(pick(None if len(offsets) == len(logits) else offsets))
                self._order += offsets if len(offsets) < len(logits) else ()
        self._picks = AsyncCopy(picks[0] if len(picks) == 1 else torch.cat(picks))

    def accept(self) -> None:
        """Append the tokens to their sequences."""
        picks = self._picks.numpy().tolist()
        if self._order:
            picks = [token for _, token in sorted(zip(self._order, picks, strict=True))]
        waiting = [row for row in self._rows if not self._take_at_once(row, picks)]
        while waiting := [row for row in waiting if self._needs_bitmask(row, picks)]:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                waiting, bitmasks = self._bitmasks(waiting)
                offsets = [row.offset + row.taken for row in waiting]
                if offsets:
                    tokens = self._sampler.masked(offsets, bitmasks).tolist()
                    for offset, token in zip(offsets, tokens, strict=True):
                        picks[offset] = token
            self._final.update(offsets)

    def _take_at_once(self, row: Row, picks: list[int]) -> bool:
        """The fast path: the grammar takes all its picks in one call. True if the row is done."""
        sequence, draft, offset = row.sequence, row.draft, row.offset
        state = sequence.grammar_state
        if state is None or sequence.stop_strings or offset in self._final:
            return sequence.is_finished
        agreed = 0
        while agreed < len(draft) and draft[agreed] == picks[offset + agreed]:
            agreed += 1
        tokens = picks[offset : offset + agreed + 1]
        try:
            if tokens[-1] == UNSURE or not state.accept_tokens(tokens):
                return False
        except ConstraintError as error:
            self.ended[sequence] = str(error)
            return True
        row.taken = agreed + 1
        if sequence.extend(tokens):
            self.ended[sequence] = None
        return True

    def _is_far_from_budget(self, row: Row) -> bool:
        """Whether its bitmask can be made without the scores, which a budget may ask for."""
        row.sequence.early_bitmasks -= 1
        state = row.sequence.grammar_state
        try:
            return state is not None and not state.is_near_budget
        except ConstraintError:  # it is raised again, and reported, when the row takes its token
            return False

    def _needs_bitmask(self, row: Row, picks: list[int]) -> bool:
        try:
            return row.sequence not in self.ended and self._take_allowed(row, picks)
        except ConstraintError as error:
            self.ended[row.sequence] = str(error)
            return False

    def _take_allowed(self, row: Row, picks: list[int]) -> bool:
        """Takes the row's picks one by one. True if it stopped at one that needs a bitmask."""
        sequence, draft = row.sequence, row.draft
        state = sequence.grammar_state
        while True:
            offset = row.offset + row.taken
            token = picks[offset]
            if offset in self._final:
                if token == UNSURE:
                    raise ConstraintError(_NOT_FINITE)
                if state:
                    state.append(token)
            elif state is None or state.needs_bitmask:
                return True
            elif token == UNSURE or not state.accept_token(token):
                sequence.early_bitmasks = _EARLY_BITMASKS if self._stream else 0
                return True
            row.taken += 1
            if sequence.extend([token]):
                self.ended[sequence] = None
                return False
            if row.taken > len(draft) or draft[row.taken - 1] != token:
                return False

    def _bitmasks(self, rows: list[Row]) -> tuple[list[Row], Tensor | None]:
        """Ends the rows whose grammar fails, and returns the others with their bitmasks."""
        if not rows:
            return rows, None
        try:
            return rows, self._filled(rows)
        except ConstraintError:
            for row in rows:
                try:
                    self._filled([row])
                except ConstraintError as error:
                    self.ended[row.sequence] = str(error)
        rows = [row for row in rows if row.sequence not in self.ended]
        return rows, self._filled(rows) if rows else None

    def _filled(self, rows: list[Row]) -> Tensor:
        states = [row.sequence.grammar_state for row in rows]
        words = max(state.bitmask_words for state in states if state)
        bitmasks = host_mask(len(rows), words, self._device)

        def ranking(index: int, bitmask: Any, count: int) -> list[int]:
            return self._sampler.ranking(rows[index], bitmask, count)

        fill_bitmasks(states, bitmasks.numpy(), ranking, [row.sequence.number for row in rows])
        return bitmasks
