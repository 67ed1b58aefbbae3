"""For each allowed token, a text that would complete the output after it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from constrained_gen.engines.contract import Row
from constrained_gen.engines.token_groups import Spellings, Terms
from constrained_gen.engines.trial import Trial
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.position import Position


class Outlook:
    """Endings by token; None where no ending was found. Tokens that act alike share a label."""

    def __init__(self, spellings: Spellings):
        self._spellings = spellings
        self.single: dict[int, bytes | None] = {}
        self.inside: tuple[Terms, bool] | None = None  # what the labels were made for
        self.by_label: list[bytes | None] = []
        self.endings: frozenset[bytes | None] = frozenset()

    @cached_property
    def longest(self) -> int:
        return max((len(ending) for ending in self.endings if ending), default=0)

    def ending(self, token: int) -> bytes | None:
        if token in self.single or self.inside is None:
            return self.single.get(token)
        return self.by_label[int(self._spellings.groups(*self.inside).labels[token])]

    def endings_in(self, row: Row) -> set[bytes | None]:
        """The endings of the tokens that `row` allows."""
        allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
        found = {ending for token, ending in self.single.items() if allowed[token]}
        if self.inside is not None:
            labels = self._spellings.groups(*self.inside).labels
            found.update(
                self.by_label[label] for label in np.unique(labels[allowed[: len(labels)]])
            )
        return found

    def restrict(self, row: Row, keep: Callable[[bytes | None], bool]) -> bool:
        """Clear the bits of tokens whose ending `keep` refuses; return whether there were any."""
        refused = {ending for ending in self.endings if not keep(ending)}
        if not refused:
            return False
        banned = np.zeros(self._spellings.width, bool)
        if self.inside is not None:
            verdicts = np.array([False, *(ending in refused for ending in self.by_label[1:])])
            if verdicts.any():
                banned = verdicts[self._spellings.groups(*self.inside).labels]
        banned[list(self.single)] = [ending in refused for ending in self.single.values()]
        bits = np.packbits(banned, bitorder="little").view(np.int32)
        changed = bool((row[: len(bits)] & bits).any())
        row[: len(bits)] &= ~bits
        return changed


def look_ahead(language: Language, position: Position, spellings: Spellings, row: Row) -> Outlook:
    """The outlook for the tokens that `row` allows."""
    state, scan = position.state, position.scan
    deep = scan is not None and near_depth_limit(language, scan.depth, spellings)
    row = row[: spellings.width // 32]
    key = spellings, hash(row.tobytes())
    if not deep and key in state.notes:
        cached: Outlook = state.notes[key]
        return cached

    outlook, trial = Outlook(spellings), Trial(position, spellings, deep)
    allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
    if scan is None or scan.string >= 0:
        outlook.inside = state.terms, scan is not None
        labels, examples = spellings.groups(*outlook.inside)
        outlook.by_label = [None, *map(trial.ending, examples)]
        alone = allowed & (spellings.blank if scan is None else spellings.quoted)
        if scan is not None and state.sensitive:
            # A group's example must make the string new, as the rest of the group does.
            alike = trial.lookalikes(outlook.by_label)
            for label, example in enumerate(examples, 1):
                if example in alike:
                    others = (t for t in np.flatnonzero(labels == label).tolist() if t not in alike)
                    outlook.by_label[label] = trial.ending(next(others, example))
            alone[list(alike | trial.lookalikes(outlook.by_label))] = True
        if language.guarded:  # then the grammar also allows tokens that no term does
            alone |= allowed & spellings.real & (labels == 0)
    else:
        alone = allowed & (spellings.real | spellings.blank)
    outlook.single = {token: trial.ending(token) for token in np.flatnonzero(alone).tolist()}
    outlook.endings = frozenset([*outlook.single.values(), *outlook.by_label[1:]])
    if not trial.used_text:
        state.notes[key] = outlook
    return outlook


def near_depth_limit(language: Language, depth: int, spellings: Spellings) -> bool:
    return depth + spellings.most_brackets + language.headroom > language.depth_limit
