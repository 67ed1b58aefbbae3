"""For each allowed token, a text that would complete the output after it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import numpy as np

from constrained_gen.engines.contract import Row
from constrained_gen.engines.token_groups import Spellings, Terms
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.machine import State
from constrained_gen.schema.language.position import Position

_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"')


class Outlook:
    """Endings by token; None where no ending was found. Tokens that act alike share a label."""

    def __init__(self, spellings: Spellings):
        self._spellings = spellings
        self.single: dict[int, bytes | None] = {}
        self.inside: tuple[Terms, bool] | None = None  # what the labels were made for
        self.by_label: list[bytes | None] = []
        self.endings: frozenset[bytes | None] = frozenset()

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

    outlook = Outlook(spellings)
    reusable = not (deep or state.sensitive)
    checked: dict[bytes, bytes | None] = {}

    def ending(token: int) -> bytes | None:
        nonlocal reusable
        data = spellings.data[token]
        after, sensitive = _walk(state, data)
        if after is None:
            return None
        if not (sensitive or deep):
            return after.completion
        reusable = False
        # Between tokens of JSON, whitespace changes nothing.
        same = data if b'"' in data or in_string else b"".join(data.split()) + data[-1:]
        if same not in checked:
            following = position.feed(data)
            checked[same] = following.finish(careful=deep) if following else None
        return checked[same]

    allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
    in_string = scan is None or scan.string >= 0
    if in_string:
        outlook.inside = state.terms, scan is not None
        groups = spellings.groups(*outlook.inside)
        examples = groups.examples
        loners = np.flatnonzero(allowed & spellings.quoted).tolist() if scan else []
        outlook.by_label = [None, *map(ending, examples)]
        if scan is not None and state.sensitive:
            alike = set(_lookalikes(position, spellings, outlook.by_label))
            for label, example in enumerate(examples, 1):
                if example in alike:
                    others = (t for t in np.flatnonzero(groups.labels == label) if t not in alike)
                    outlook.by_label[label] = ending(int(next(others, example)))
            alike.update(_lookalikes(position, spellings, outlook.by_label))
            loners += sorted(alike)
        if language.guarded:  # then the grammar also allows tokens that no term does
            strays = allowed & spellings.real & ~spellings.quoted & (groups.labels == 0)
            outlook.single = dict.fromkeys(np.flatnonzero(strays).tolist())
    else:
        loners = np.flatnonzero(allowed & spellings.real).tolist()
    # A lone space that SentencePiece drops spells nothing.
    if scan is None or not (scan.depth or in_string):
        blank = np.flatnonzero(
            allowed[: len(spellings.data)] & ~spellings.real[: len(spellings.data)]
        )
        loners += blank.tolist()
    outlook.single.update((token, ending(token)) for token in loners)
    outlook.endings = frozenset([*outlook.single.values(), *outlook.by_label[1:]])
    if reusable:
        state.notes[key] = outlook
    return outlook


def near_depth_limit(language: Language, depth: int, spellings: Spellings) -> bool:
    return depth + spellings.most_brackets + language.headroom > language.depth_limit


def _walk(state: State, data: bytes) -> tuple[State | None, bool]:
    sensitive = state.sensitive
    for byte in data:
        following = state.after(byte)
        if following is None:
            return None, False
        state, sensitive = following, sensitive or following.sensitive
    return state, sensitive


def _lookalikes(
    position: Position, spellings: Spellings, endings: list[bytes | None]
) -> Iterator[int]:
    """Tokens after which the open string could still equal another in the document.

    Any other token makes the string new, and so does as well as the example of its group.
    """
    scan = position.scan
    assert scan is not None
    written = scan.text[scan.string + 1 :]
    others: set[bytes] = set(_STRING.findall(scan.text[: scan.string]))
    if scan.in_key and scan.inside:
        others.update(key for key in scan.inside.seen if isinstance(key, bytes))
    for ending in set(endings):
        if ending and ending.count(b'"') > 1:
            others.update(ending.split(b'"'))
    for other in others:
        if other.startswith(written):
            yield from spellings.prefixes_of(other[len(written) :])
