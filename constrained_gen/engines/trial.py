"""Trying tokens at one position, with as few full checks as can be."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from functools import cached_property

from constrained_gen.engines.token_groups import Spellings
from constrained_gen.schema.language.machine import State
from constrained_gen.schema.language.position import Position

_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"')
_NUMBER = re.compile(rb"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_OPEN_NUMBER = re.compile(rb"(?<![\d.eE+])(?<![eE]-)(\d+\.?\d*)?\Z")


class Trial:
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
        kind, leaf = self._likeness(data, state)
        if (state, kind) not in self._checked:
            self._checked[state, kind] = self._check(data)
        ending = self._checked[state, kind]
        # The ending may itself have picked this very string or number.
        return self._check(data) if leaf and ending and leaf in ending else ending

    def lookalikes(self, endings: Iterable[bytes | None]) -> set[int]:
        """Tokens after which the open string could still equal another in the document."""
        others = self._strings.union(*(ending.split(b'"')[2:] for ending in set(endings) if ending))
        rests = (other[len(self._open) :] for other in others if other.startswith(self._open))
        return {token for rest in rests for token in self._spellings.prefixes_of(rest)}

    def _check(self, data: bytes) -> bytes | None:
        following = self._position.feed(data)
        return following.finish(careful=self._deep) if following else None

    def _likeness(self, data: bytes, after: State) -> tuple[Hashable, bytes | None]:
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
