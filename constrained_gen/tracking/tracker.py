"""A batch of rows, each followed by its tokens and never by its index or a count of calls."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from constrained_gen.tracking.budget import Budget
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.masking import Masker, RowRanking
from constrained_gen.tracking.rules import Rules

Tokens = NDArray[np.int64]


class Tracker:
    """Follows one call of `generate`. `rules` has an entry per row; None leaves a row free."""

    def __init__(
        self,
        rules: Sequence[Rules | None],
        budgets: Sequence[Budget | None] = (),
        first_row: int = 0,
    ):
        self._rules = list(rules)
        self.budgets = list(budgets) or [None] * len(rules)
        self.cursors = [Cursor(entry) if entry else None for entry in rules]
        self._masker = Masker(self.cursors, self.budgets, range(first_row, first_row + len(rules)))
        self._tokens: Tokens = np.zeros((len(rules), 0), np.int64)
        self._columns: list[list[int]] = []  # not yet in `_tokens`
        # A hash per history, to know each one that was ever given a mask.
        self._keys = [0] * len(rules)
        self._seen = {0}

    @property
    def ended(self) -> bool:
        """Whether there are constrained rows, and all of them are past their text."""
        return any(self._rules) and all(cursor.ended for cursor in self.cursors if cursor)

    def follow(self, tokens: Tokens) -> bool:
        """Move to these generated tokens, or return False if this call cannot have made them.

        A call extends a history by one token at a time, though it may reorder and rewind rows.
        """
        if self._columns:
            for column in self._columns:
                self._remember(column)
            self._tokens = np.hstack([self._tokens, np.array(self._columns, np.int64).T])
            self._columns = []
        before = self._tokens
        if tokens.shape[1] == before.shape[1] + 1 and np.array_equal(tokens[:, :-1], before):
            self._extend(tokens[:, -1].tolist())
        elif not self._rearrange(tokens):
            return False
        self._tokens = tokens
        return True

    def extend(self, last: list[int]) -> None:
        """Add a token to each row. What only `follow` needs is left for it to work out."""
        self._push(last)
        self._columns.append(last)

    def _extend(self, last: list[int]) -> None:
        self._push(last)
        self._remember(last)

    def _push(self, last: list[int]) -> None:
        for cursor, token in zip(self.cursors, last, strict=True):
            if cursor:
                cursor.push(token)

    def _remember(self, last: list[int]) -> None:
        self._keys = [hash(pair) for pair in zip(self._keys, last, strict=True)]
        self._seen.update(self._keys)

    def _rearrange(self, tokens: Tokens) -> bool:
        stems = tokens[:, :-1]
        rows = {
            (id(rules), row.tobytes()): index
            for index, (rules, row) in enumerate(zip(self._rules, self._tokens, strict=True))
        }
        # Beams take over another row whole; drafts rewind their own.
        parents = [
            rows.get((id(rules), stem.tobytes()))
            for rules, stem in zip(self._rules, stems, strict=True)
        ]
        keys = [
            history_key(stem.tolist()) if parent is None else self._keys[parent]
            for parent, stem in zip(parents, stems, strict=True)
        ]
        if not self._seen.issuperset(keys):
            return False

        sources = [index if parent is None else parent for index, parent in enumerate(parents)]
        last_user = {source: index for index, source in enumerate(sources)}
        cursors = []
        for index, source in enumerate(sources):
            cursor = self.cursors[source]
            if cursor and last_user[source] != index:
                cursor = cursor.fork()
            if cursor and parents[index] is None:
                _seek(cursor, self._tokens[source], stems[index])
            cursors.append(cursor)
        self.cursors, self._keys = cursors, keys
        if tokens.shape[1]:
            self._extend(tokens[:, -1].tolist())
        return True

    def fill(self, mask: NDArray[np.int32], ranking: RowRanking | None = None) -> None:
        """Write each row's allowed ids. Budgets need `ranking`."""
        self._masker.fill(self.cursors, self._tokens.shape[1] + len(self._columns), mask, ranking)


def history_key(tokens: Sequence[int]) -> int:
    key = 0
    for token in tokens:
        key = hash((key, token))
    return key


def _seek(cursor: Cursor, old: Tokens, new: Tokens) -> None:
    shared = min(len(old), len(new))
    differences = np.flatnonzero(old[:shared] != new[:shared])
    shared = int(differences[0]) if len(differences) else shared
    cursor.truncate(shared)
    for token in new[shared:].tolist():
        cursor.push(token)
