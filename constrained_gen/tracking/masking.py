"""From rows' positions to their masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from constrained_gen.engines.contract import Row
from constrained_gen.engines.parallel import FEWEST_ROWS, work_ahead
from constrained_gen.errors import DeadEnd
from constrained_gen.tracking.budget import Budget
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.rules import Emittable

Cursors = Sequence[Cursor | None]  # None leaves a row free
RowRanking = Callable[[int, Row, int], list[int]]  # a row's index, then as `budget.Ranking`


class Masker:
    """Serves rows whose cursors may be replaced, but keep their rules. Messages use `numbers`."""

    def __init__(self, cursors: Cursors, budgets: Sequence[Budget | None], numbers: Sequence[int]):
        self._budgets, self._numbers = budgets, numbers
        self._idle_until = min((one.idle_until for one in budgets if one), default=math.inf)
        self._free = [index for index, cursor in enumerate(cursors) if cursor is None]
        self._groups: dict[Emittable, list[int]] = {}
        for index, cursor in enumerate(cursors):
            if cursor:
                self._groups.setdefault(cursor.rules.ids, []).append(index)

    def fill(
        self, cursors: Cursors, longest: int, mask: NDArray[np.int32], ranking: RowRanking | None
    ) -> None:
        """Write each row's allowed ids. None has over `longest` tokens. Budgets need `ranking`."""
        for ids, rows in self._groups.items():
            _fill(cursors, mask, ids, rows)
        if self._free:
            mask[self._free] = -1
        allowed = np.bitwise_or.reduce(mask, axis=1).tolist()
        if 0 in allowed:
            index = allowed.index(0)
            raise _dead_end(cursors[index], self._numbers[index])
        if longest <= self._idle_until:
            return
        for index, (cursor, budget) in enumerate(zip(cursors, self._budgets, strict=True)):
            if cursor and budget and ranking and budget.is_near(cursor):
                budget.restrict(cursor, mask[index], partial(ranking, index))


def _fill(cursors: Cursors, mask: NDArray[np.int32], ids: Emittable, rows: list[int]) -> None:
    # NumPy's overhead per call rivals the engine's work, so rows share the calls.
    engine_rows = mask[:, : ids.vocabulary.words]
    accepting, ended = [], []
    if len(rows) >= FEWEST_ROWS:
        running = (cursors[index] for index in rows)
        matchers = (one.matcher for one in running if one and one.tokens and not one.ended)
        work_ahead(matchers, ids.vocabulary.words)
    for index in rows:
        cursor = cursors[index]
        assert cursor is not None
        if cursor.ended:
            ended.append(index)
            continue
        if cursor.tokens:
            cursor.matcher.fill(engine_rows[index])
        else:
            mask[index] = cursor.rules.first_mask
        if cursor.matcher.accepting:
            accepting.append(index)
    own = slice(None) if len(rows) == len(mask) else rows
    mask[own, ids.plain_words :] &= ids.text_bits[ids.plain_words :]
    for index in accepting:
        mask[index] |= ids.eos_bits
    if ended:
        mask[ended] = ids.halting_bits


def _dead_end(cursor: Cursor | None, number: int) -> DeadEnd:
    assert cursor is not None
    ids = cursor.rules.ids
    text = ids.vocabulary.decode(cursor.tokens).decode(errors="replace")
    return DeadEnd(
        f"Row {number}: none of the model's {ids.width} tokens can continue "
        f"{text[-80:]!r}. The tokenizer cannot spell what the constraint needs next, or "
        "nothing can follow."
    )
