"""A batch of rows, each followed by its tokens and never by its index or a count of calls."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from constrained_gen.grammar import GrammarState, RowRanking, fill_bitmasks

Tokens = NDArray[np.int64]


class Tracker:
    """Follows one call of `generate`. None leaves a row free. Messages count from `first_row`."""

    def __init__(self, states: Sequence[GrammarState | None], first_row: int = 0):
        self.states = list(states)
        self._origins = [state and state.origin for state in states]
        self._numbers = range(first_row, first_row + len(states))
        self._tokens: Tokens = np.zeros((len(states), 0), np.int64)
        self._columns: list[list[int]] = []  # not yet in `_tokens`
        # A hash per history, to know each one that was ever given a mask.
        self._keys = [0] * len(states)
        self._seen = {0}

    @property
    def is_finished(self) -> bool:
        """Whether there are constrained rows, and all of them are past their text."""
        return any(self.states) and all(state.is_finished for state in self.states if state)

    def follow(self, tokens: Tokens) -> bool:
        """Move to these generated tokens, or return False if this call cannot have made them.

        A call extends a history by one token at a time, though it may reorder and rewind rows.
        """
        if self._columns:
            for column in self._columns:
                self._record_keys(column)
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
        self._append(last)
        self._columns.append(last)

    def _extend(self, last: list[int]) -> None:
        self._append(last)
        self._record_keys(last)

    def _append(self, last: list[int]) -> None:
        for state, token in zip(self.states, last, strict=True):
            if state:
                state.append(token)

    def _record_keys(self, last: list[int]) -> None:
        self._keys = [hash(pair) for pair in zip(self._keys, last, strict=True)]
        self._seen.update(self._keys)

    def _rearrange(self, tokens: Tokens) -> bool:
        prefixes = tokens[:, :-1]
        rows = {
            (origin, row.tobytes()): index
            for index, (origin, row) in enumerate(zip(self._origins, self._tokens, strict=True))
        }
        # Beams take over another row whole; drafts rewind their own.
        parents = [
            rows.get((origin, prefix.tobytes()))
            for origin, prefix in zip(self._origins, prefixes, strict=True)
        ]
        keys = [
            history_key(prefix.tolist()) if parent is None else self._keys[parent]
            for parent, prefix in zip(parents, prefixes, strict=True)
        ]
        if not self._seen.issuperset(keys):
            return False

        sources = [index if parent is None else parent for index, parent in enumerate(parents)]
        last_user = {source: index for index, source in enumerate(sources)}
        states = []
        for index, source in enumerate(sources):
            state = self.states[source]
            if state and last_user[source] != index:
                state = state.fork()
            if state and parents[index] is None:
                _seek(state, self._tokens[source], prefixes[index])
            states.append(state)
        self.states, self._keys = states, keys
        if tokens.shape[1]:
            self._extend(tokens[:, -1].tolist())
        return True

    def fill_bitmasks(self, bitmasks: NDArray[np.int32], ranking: RowRanking | None = None) -> None:
        """Write each row's allowed ids. Budgets need `ranking`."""
        fill_bitmasks(self.states, bitmasks, ranking, self._numbers)


def history_key(tokens: Sequence[int]) -> int:
    key = 0
    for token in tokens:
        key = hash((key, token))
    return key


def _seek(state: GrammarState, old: Tokens, new: Tokens) -> None:
    shared = min(len(old), len(new))
    differences = np.flatnonzero(old[:shared] != new[:shared])
    shared = int(differences[0]) if len(differences) else shared
    state.rollback(len(state.tokens) - shared)
    for token in new[shared:].tolist():
        state.append(token)
