"""What a JSON text holds so far that no grammar can remember: its keys, items and depth."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from constrained_gen.automata.regular.strings import canonical

_MARK = re.compile(rb'["\\{}\[\],]')
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


class Container(NamedTuple):
    outer: Container | None
    depth: int
    is_object: bool
    seen: frozenset[Hashable]  # its keys, in canonical spelling, or its items' values
    start: int  # where the current member begins
    wants_key: bool


class Scan(NamedTuple):
    """Immutable. It checks no syntax, which the grammar has done."""

    items: bool  # whether to compare items too; then `text` is the whole document
    inside: Container | None = None
    string: int = -1  # where the open string's quote is, if one is open
    escaped: bool = False
    text: bytes = b""

    @property
    def depth(self) -> int:
        return self.inside.depth if self.inside else 0

    @property
    def in_key(self) -> bool:
        return self.string >= 0 and self.inside is not None and self.inside.wants_key

    def feed(self, data: bytes) -> tuple[Scan | None, tuple[int, ...]]:
        """The next scan, or None for a repeated key; and where in `data` repeated items end."""
        items, inside, string, escaped, text = self
        if not (items or escaped or self.in_key or _MARK.search(data)):
            return self, ()
        offset, text = len(text), text + data
        skip = offset if escaped else -1
        repeats: tuple[int, ...] = ()
        for mark in _MARK.finditer(text, offset):
            at = mark.start()
            byte = text[at]
            if at == skip:
                continue
            if string >= 0:
                if byte == _BACKSLASH:
                    skip = at + 1
                elif byte == _QUOTE:
                    if inside and inside.wants_key:
                        key = canonical(text[string + 1 : at])
                        if key in inside.seen:
                            return None, ()
                        inside = inside._replace(seen=inside.seen | {key}, wants_key=False)
                    string = -1
            elif byte == _QUOTE:
                string = at
            elif byte in b"{[":
                is_object = byte == ord("{")
                depth = inside.depth + 1 if inside else 1
                inside = Container(inside, depth, is_object, frozenset(), at + 1, is_object)
            elif inside:
                seen = inside.seen
                if items and not inside.is_object:
                    value = value_of(text[inside.start : at])
                    repeats += (at - offset,) if value in seen else ()
                    seen |= {value}
                outer, depth, is_object = inside[:3]
                more = byte == _COMMA
                inside = (
                    Container(outer, depth, is_object, seen, at + 1, is_object) if more else outer
                )
        escaped = skip == len(text)
        if not items:
            keep = string >= 0 and inside is not None and inside.wants_key
            text, string = (text[string:], 0) if keep else (b"", min(string, 0))
        return Scan(items, inside, string, escaped, text), repeats


def value_of(text: bytes) -> Hashable:
    if text.isdigit():
        return int(text)
    try:
        return _frozen(json.loads(text))
    except ValueError:  # an empty array, or a token that the grammar refuses anyway
        return text


def _frozen(value: Any) -> Hashable:
    """Equal just when JSON Schema says so: 1 is 1.0, but is not true."""
    if isinstance(value, list):
        return ("array", *map(_frozen, value))
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return ("boolean", value) if isinstance(value, bool) else value
