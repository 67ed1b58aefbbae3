"""The ending after one token, with repeated keys and items taken into account."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.regular.strings import plain, remainders
from constrained_gen.grammar.backends.token_groups import Spellings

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
        self._compared: list[bytes] = []  # the tokens whose text was checked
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
        self._compared.append(data)
        kind, leaf = self._equivalence_key(data, state)
        if (state, kind) not in self._checked:
            self._checked[state, kind] = self._check(data)
        ending = self._checked[state, kind]
        # What follows, from the rest of the token on, may have picked this very string or number.
        is_picked = leaf and ending and leaf in data.partition(b'"')[2] + ending
        return self._check(data) if is_picked else ending

    def number_endings(self, head: int) -> list[tuple[NDArray[np.intp], bytes | None]]:
        """The tokens with this head of `NumberTokens`, in groups, and each group's ending."""
        numbers, state = self._spellings.numbers, self._position.state
        for byte in numbers.heads[head]:
            if (following := state.after(byte)) is None:
                return [(numbers.ids[head], None)]
            state = following
        if state.sensitive:
            groups = list(numbers.ids[head][:, None])
            return [(group, self.ending(int(group[0]))) for group in groups]
        return [
            (group, state.completion_with(rests) if has_digits else state.completion)
            for group, has_digits, rests in numbers.groups(head, state.terms)
        ]

    def strings_written(self, endings: Iterable[bytes | None]) -> tuple[bytes, ...]:
        """Every string that a token or an ending may add after the open one."""
        texts = [ending for ending in endings if ending]
        found = {piece for text in texts for piece in text.split(b'"')[1:]}
        starts = {text.partition(b'"')[0] for text in texts}
        for data in self._compared:
            if pieces := data.split(b'"')[2:]:
                found.update(pieces, (pieces[-1] + start for start in starts))
        return tuple(found)

    def colliding(self, endings: Iterable[bytes | None]) -> set[int]:
        """Tokens after which the open string could still equal another in the document."""
        # An ending may begin inside an escape, so it is read both ways.
        texts = {head + ending for ending in endings if ending for head in (b'"', b'"\\')}
        others = self._strings.union(*(_STRING.findall(text)[1:] for text in texts))
        rests = remainders(self._open, others)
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
            leaf = plain(self._open + head)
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
        found = set(map(plain, _STRING.findall(scan.text[: scan.string])))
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
