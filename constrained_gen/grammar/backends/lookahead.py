"""For each allowed token, a text that would complete the output after it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.token_groups import Spellings, Terms
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.machine import State
from constrained_gen.schema.language.position import Position


class Lookahead:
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

    def endings_in(self, row: TokenBitmask) -> set[bytes | None]:
        """The endings of the tokens that `row` allows."""
        allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
        found = {ending for token, ending in self.single.items() if allowed[token]}
        if self.inside is not None:
            labels = self._spellings.groups(*self.inside).labels
            found.update(
                self.by_label[label] for label in np.unique(labels[allowed[: len(labels)]])
            )
        return found

    def restrict(self, row: TokenBitmask, keep: Callable[[bytes | None], bool]) -> bool:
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


def look_ahead(
    language: Language, position: Position, spellings: Spellings, row: TokenBitmask
) -> Lookahead:
    """The lookahead for the tokens that `row` allows."""
    state, scan = position.state, position.scan
    deep = scan is not None and near_depth_limit(language, scan.depth, spellings)
    row = row[: spellings.width // 32]
    key = spellings, hash(row.tobytes())
    if not deep and key in state.notes:
        cached: Lookahead = state.notes[key]
        return cached

    lookahead, checker = Lookahead(spellings), EndingChecker(position, spellings, deep)
    allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
    if scan is None or scan.string >= 0:
        lookahead.inside = state.terms, scan is not None
        labels, examples = spellings.groups(*lookahead.inside)
        lookahead.by_label = [None, *map(checker.ending, examples)]
        alone = allowed & (spellings.blank if scan is None else spellings.quoted)
        if scan is not None and state.sensitive:
            # A group's example must make the string new, as the rest of the group does.
            alike = checker.colliding(lookahead.by_label)
            for label, example in enumerate(examples, 1):
                if example in alike:
                    others = (t for t in np.flatnonzero(labels == label).tolist() if t not in alike)
                    lookahead.by_label[label] = checker.ending(next(others, example))
            alone[list(alike | checker.colliding(lookahead.by_label))] = True
        if language.needs_check:  # then the grammar also allows tokens that no term does
            alone |= allowed & spellings.real & (labels == 0)
    else:
        alone = allowed & (spellings.real | spellings.blank)
    lookahead.single = {token: checker.ending(token) for token in np.flatnonzero(alone).tolist()}
    lookahead.endings = frozenset([*lookahead.single.values(), *lookahead.by_label[1:]])
    if not checker.used_text:
        state.notes[key] = lookahead
    return lookahead


def near_depth_limit(language: Language, depth: int, spellings: Spellings) -> bool:
    return depth + spellings.most_brackets + language.headroom > language.depth_limit


_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"')
_NUMBER = re.compile(rb"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_OPEN_NUMBER = re.compile(rb"(?<![\d.eE+])(?<![eE]-)(\d+\.?\d*)?\Z")


class EndingChecker:
    """Most endings follow from the state. Where keys or items could repeat, the text is checked.

    Then one check serves all tokens that differ only in a string or number that is new anyway.
    """

    def __init__(self, position: Position, spellings: Spellings, deep: bool):
        self._position, self._spellings, self._deep = position, spellings, deep
        self._checked: dict[Hashable, bytes | None] = {}
        self.used_text = deep or position.state.sensitive  # if not, results hold for the state

    def ending(self, token: int) -> bytes | None:
        data = self._spellings.data[token]
        state, compared = self._position.state, self._deep or self._position.state.sensitive
        for byte in data:
            following = state.after(byte)
            if following is None:
                return None
            state, compared = following, compared or following.sensitive
        if not compared:
            return state.completion
        self.used_text = True
        kind, leaf = self._equivalence_key(data, state)
        if (state, kind) not in self._checked:
            self._checked[state, kind] = self._check(data)
        ending = self._checked[state, kind]
        # The ending may itself have picked this very string or number.
        return self._check(data) if leaf and ending and leaf in ending else ending

    def colliding(self, endings: Iterable[bytes | None]) -> set[int]:
        """Tokens after which the open string could still equal another in the document."""
        others = self._strings.union(*(ending.split(b'"')[2:] for ending in set(endings) if ending))
        rests = (other[len(self._open) :] for other in others if other.startswith(self._open))
        return {token for rest in rests for token in self._spellings.prefixes_of(rest)}

    def _check(self, data: bytes) -> bytes | None:
        following = self._position.feed(data)
        return following.finish(careful=self._deep) if following else None

    def _equivalence_key(self, data: bytes, after: State) -> tuple[Hashable, bytes | None]:
        """What matters about a token, and the new leaf that it writes, if that is all it adds."""
        scan = self._position.scan
        assert scan is not None
        if scan.string >= 0:
            head, quote, tail = data.partition(b'"')
            leaf = self._open + head
            if not quote or b"\\" in head or scan.escaped or leaf in self._strings:
                return data, None
            return ("closes", _bare(tail)), b'"%s"' % leaf
        whole = (after.completion or b"")[:1] in b",]}"
        if whole and data.isdigit() and scan.items and (number := self._number) is not None:
            value = float(number + data)
            if value not in self._numbers:
                return "digits", b"%d" % value
        return _bare(data), None

    @cached_property
    def _open(self) -> bytes:
        scan = self._position.scan
        return scan.text[scan.string + 1 :] if scan else b""

    @cached_property
    def _strings(self) -> set[bytes]:
        scan = self._position.scan
        assert scan is not None
        keys = scan.inside.seen if scan.inside and scan.in_key else ()
        found = set(_STRING.findall(scan.text[: scan.string]))
        return found | {key for key in keys if isinstance(key, bytes)}

    @cached_property
    def _number(self) -> bytes | None:
        """The digits of the number being written; None in an exponent."""
        scan = self._position.scan
        match = _OPEN_NUMBER.search(scan.text[-250:]) if scan else None
        return match[0] if match else None

    @cached_property
    def _numbers(self) -> set[float]:
        scan = self._position.scan
        return set(map(float, _NUMBER.findall(scan.text))) if scan else set()


def _bare(data: bytes) -> bytes:
    """Between tokens of JSON, whitespace changes nothing."""
    before, quote, after = data.partition(b'"')
    return b"".join(before.split()) + quote + after
