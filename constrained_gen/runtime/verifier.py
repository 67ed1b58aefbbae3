"""Taking each row's tokens from one pass, for as long as they agree with its draft.

Every token is the one that `generate` would choose from its masked logits. A draft that agrees
only means that the logits for the next token are in the same pass.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from constrained_gen.errors import NOT_FINITE, ConstraintError
from constrained_gen.grammar import GrammarState, TokenBitmask, fill_bitmasks
from constrained_gen.kernels.placement import AsyncCopy
from constrained_gen.masks.apply import host_mask
from constrained_gen.masks.bits import has
from constrained_gen.runtime.fair_share import GrammarTimer
from constrained_gen.runtime.sampler import UNSURE, Sampler
from constrained_gen.runtime.scheduler import Row
from constrained_gen.runtime.sequence import Sequence


class DraftVerifier:
    """Queues sampling while the pass is still running; `accept` reads the tokens later.

    `stream` is for the masking that `accept` needs, which must not wait for the next pass.
    """

    def __init__(self, logits: Tensor, rows: list[Row], uses_triton: bool, stream: Any):
        self.ended: dict[Sequence, str | None] = {}  # with the error, if there was one
        self.deferred: list[Row] = []  # rows that have taken nothing yet, for the next `accept`
        self._rows, self._stream, self._device = rows, stream, logits.device
        self._sampler = sampler = Sampler(logits, rows, uses_triton)
        is_free = not any(row.sequence.grammar_state for row in rows)
        self.first_picks = sampler.masked(None, None) if is_free else sampler.unmasked()
        self._copy = AsyncCopy(self.first_picks)

    def accept(self, timer: GrammarTimer | None = None) -> None:
        """Append the tokens to their sequences, as far as the `timer` has time for them."""
        self._picks: list[int] = self._copy.numpy().tolist()
        self._timer, self._stopped = timer, set[Row]()
        rows = self.deferred or self._rows
        rows = [row for row in rows if not row.sequence.is_finished]  # or cancelled meanwhile
        if timer and self.deferred:  # one by one, so that no work is done twice again
            for row in rows:
                if timer.switch(row.sequence.constraint):
                    self._verify([row])
                else:
                    self._stopped.add(row)
        else:
            self._verify(rows)
        # A row that has a token just drops the rest of its draft.
        stopped = self._stopped
        self.deferred = [row for row in rows if row in stopped and not row.taken] if stopped else []

    def _verify(self, rows: list[Row]) -> None:
        refused = self._take(rows, is_masked=False)
        while refused:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                refused = self._take(self._pick_again(refused), is_masked=True)

    def _may_run(self, row: Row) -> bool:
        """Starts its timing. Out of time, it stops, unless it was deferred and has no token yet."""
        timer = self._timer
        if not timer or timer.switch(row.sequence.constraint) or (self.deferred and not row.taken):
            return True
        self._stopped.add(row)
        return False

    def _stop_timing(self) -> None:
        """A wait for the device is no grammar's work."""
        if self._timer:
            self._timer.switch(None)

    def _take(self, rows: list[Row], is_masked: bool) -> list[Row]:
        """Each row takes its picks. Returns those that stopped at one that needs a bitmask.

        `is_masked` says that each row's next pick was made under one.
        """
        picks, ended, refused, timer = self._picks, self.ended, [], self._timer
        for row in rows:
            sequence, draft, is_final = row.sequence, row.proposal.tokens, is_masked
            state = sequence.grammar_state
            try:
                while True:
                    is_late = timer and not timer.switch(sequence.constraint)
                    if is_late and not (is_final or self._may_run(row)):
                        break
                    token = picks[row.offset + row.taken]
                    if is_final:
                        if token == UNSURE:
                            raise ConstraintError(NOT_FINITE)
                        if state:
                            state.append(token)
                    elif token == UNSURE or (state and not state.accept_token(token)):
                        refused.append(row)
                        break
                    row.taken = taken = row.taken + 1
                    if sequence.append(token):
                        ended[sequence] = None
                        break
                    if taken == row.count or draft[taken - 1] != token:
                        sequence.was_masked = is_final
                        break
                    is_final = False
            except ConstraintError as error:
                ended[sequence] = str(error)
        self._stop_timing()
        return refused

    def _pick_again(self, rows: list[Row]) -> list[Row]:
        """Replaces each row's next pick. Ends those whose grammar fails, and returns the others."""
        self._pick([row for row in rows if row.sequence.grammar_state is None], None)
        constrained = [row for row in rows if row.sequence.grammar_state]
        try:
            self._pick_masked(constrained)
        except ConstraintError:
            for row in constrained:
                try:
                    self._pick_masked([row])
                except ConstraintError as error:
                    self.ended[row.sequence] = str(error)
        return [row for row in rows if row.sequence not in self.ended and row not in self._stopped]

    def _pick_masked(self, rows: list[Row]) -> None:
        """Under the grammar's bitmask, and once more if the budget then has to narrow that."""
        states = [state for row in rows if (state := row.sequence.grammar_state)]
        if not states:
            return
        bitmasks = host_mask(len(rows), max(state.bitmask_words for state in states), self._device)
        array = bitmasks.numpy()
        is_wanted = (lambda index: self._may_run(rows[index])) if self._timer else None
        numbers = [row.sequence.number for row in rows]
        fill_bitmasks(states, array, numbers=numbers, is_wanted=is_wanted)
        self._stop_timing()
        self._pick(rows, bitmasks)
        narrowed = [
            index
            for index, (row, state) in enumerate(zip(rows, states, strict=True))
            if self._may_run(row)
            and state.is_near_budget
            and not self._is_admitted(row, state)
            and state.restrict(array[index], partial(self._ranking, row))
        ]
        self._stop_timing()
        if narrowed:
            array[: len(narrowed)] = array[narrowed]
            self._pick([rows[index] for index in narrowed], bitmasks[: len(narrowed)])

    def _pick(self, rows: list[Row], bitmasks: Tensor | None) -> None:
        if offsets := [row.offset + row.taken for row in rows]:
            tokens = self._sampler.masked(offsets, bitmasks).tolist()
            for offset, token in zip(offsets, tokens, strict=True):
                self._picks[offset] = token

    def _is_admitted(self, row: Row, state: GrammarState) -> bool:
        """Whether its pick stands, whatever else the budget bans. That spares a lookahead."""
        pick = self._picks[row.offset + row.taken]
        if row.sequence.params.has_filters or not state.accept_token(pick):
            return False
        state.rollback(1)
        return True

    def _ranking(self, row: Row, bitmask: TokenBitmask, count: int) -> list[int]:
        pick = self._picks[row.offset + row.taken]
        if count == 1 and pick != UNSURE and has(bitmask, pick):  # spares a read from the device
            return [pick]
        return self._sampler.ranking(row, bitmask, count)
