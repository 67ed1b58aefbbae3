"""Reading arguments in one of the `styles`, while the tool's schema judges their JSON."""

from __future__ import annotations

import json
import math
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from constrained_gen import limits
from constrained_gen.automata.json.graph import ArrayRule, Rule
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import OPENED, State
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.regular.strings import plain, remainders
from constrained_gen.automata.regular.substrings import Stretch
from constrained_gen.automata.regular.terms import Words
from constrained_gen.structural.styles import (
    NUMERALS,
    Characters,
    Copy,
    Emit,
    Items,
    Rules,
    respelt,
    write,
)

_AS_JSON = [
    json.dumps(chr(byte))[1:-1].encode() if byte < 32 or byte in b'"\\' else bytes([byte])
    for byte in range(256)
]
_ESCAPED = bytes([*range(32), *b'"\\'])
# Of a key that the model names, and that has no quotes to tell its end.
_NAME = frozenset([*(string.ascii_letters + string.digits + "_-.").encode(), *range(128, 256)])
_HEX = string.hexdigits.encode()
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_ANY_BYTE = 2**256 - 1
DISTINCT_TOKENS = 3  # enough to make a key or a string unlike all earlier ones


class Reading(NamedTuple):
    """One way to read the text so far."""

    items: Items  # what is still to come
    position: Position
    json: bytes | None  # what the text stands for, if that is kept


class ArgumentsReader:
    """One tool's arguments. `count` tells how many tokens a text takes."""

    def __init__(self, rules: Rules, language: Language, count: Callable[[bytes], float]):
        self.rules, self.count, self._language = rules, count, language

    def start(self, exact: bool) -> Cursor:
        """Only an `exact` one keeps the JSON and sees repeated keys and items.

        The others do not depend on earlier text, so there are few, and they can have tables.
        """
        position = self._language.start()
        position = position if exact else Position(position.state, None, math.inf)
        return Cursor(self, self.settled([Reading(("start",), position, b"" if exact else None)]))

    def settled(self, readings: Iterable[Reading]) -> tuple[Reading, ...]:
        """All that these lead to without text, the preferred first. Each awaits a byte."""
        found: dict[tuple[Items, object], Reading] = {}
        stack = list(readings)[::-1]
        while stack:
            reading = stack.pop()
            if not reading.items:
                return (reading,)
            item, rest = reading.items[0], reading.items[1:]
            ways: list[Items] = []
            if isinstance(item, str):
                ways = self.rules[item]
            elif isinstance(item, Emit):
                stack += _emitted(reading, item.json, rest)
            elif item is Copy.NUMBER:
                ways = [()] if any(map(reading.position.state.after, b"-0123456789")) else []
            elif item == b"":
                ways = [()]
            elif (key := (reading.items, reading.position.state)) not in found:
                found[key] = reading
                if isinstance(item, Characters):
                    ways = [(Emit(b'"'), item.margin)]
                    ways += [(Emit(b'"'),)] if item.margin and item.tail != item.margin else []
                elif item is Copy.NUMERALS:
                    ways = [()]
            stack += (reading._replace(items=way + rest) for way in reversed(ways))
        return tuple(found.values())


class Cursor:
    """A point in a call's arguments. Immutable."""

    def __init__(
        self, reader: ArgumentsReader, readings: tuple[Reading, ...], is_doubtful: bool = False
    ):
        self.reader, self.readings = reader, readings
        self.is_doubtful = is_doubtful  # whether the last step may have repeated a key or item
        self.is_done = bool(readings) and not readings[0].items
        self._key = readings, is_doubtful

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cursor) and self._key == other._key

    def feed(self, data: bytes) -> Cursor | None:
        """None if the text is refused. What follows the end of the arguments is left out."""
        readings, is_doubtful = self.readings, False
        for byte in data:
            if not readings or not readings[0].items:
                break
            moved = [new for old in readings for new in _step(old, byte)]
            before, readings = readings, self.reader.settled(moved)
            is_doubtful = is_doubtful or _may_repeat(before, byte, moved, readings)
        readings = tuple(one for one in readings if one.json is None or _rest(one) is not None)
        return Cursor(self.reader, readings, is_doubtful) if readings else None

    @property
    def is_sensitive(self) -> bool:
        """Whether what may follow depends on earlier keys or items."""
        return any(one.position.state.sensitive for one in self.readings)

    @property
    def json(self) -> bytes:
        """As far as all readings agree."""
        return os.path.commonprefix([one.json or b"" for one in self.readings]) or b""  # noqa: RUF071

    @property
    def literals(self) -> list[bytes]:
        """The fixed texts that may come next."""
        firsts = (one.items[0] for one in self.readings if one.items)
        return [item for item in firsts if isinstance(item, bytes)]

    @cached_property
    def heads(self) -> frozenset[int]:
        """As `Term.heads`."""
        masks, singles = set[int](), bytearray(text[0] for text in self.literals)
        for items, position, _ in self.readings:
            if items and isinstance(item := items[0], Characters):
                terms = position.state.terms
                masks.update(*(term.heads for term in terms))
                if terms and all(isinstance(term, Stretch) for term in terms):
                    singles += _ESCAPED if position.state.after(ord("\\")) else b"\\"
                    continue
                masks.add(_ANY_BYTE)
                masks.update([sum(1 << byte for byte in _NAME)] * item.is_name)
                singles += _ESCAPED + item.quote + item.margin + b"".join(item.stops)
                singles += (position.state.completion or b"")[:1]
            elif items and isinstance(item, Copy):
                singles += NUMERALS + _HEX
        return frozenset(masks.union(1 << byte for byte in singles))

    @cached_property
    def ending(self) -> bytes | None:
        """A short text that finishes the arguments."""
        rests = ((one.items, _rest(one)) for one in self.readings)
        texts = (write(self.reader.rules, items, rest) for items, rest in rests if rest is not None)
        return min((t for t in texts if t is not None), key=self.reader.count, default=None)

    @property
    def cost(self) -> float:
        """The tokens that are enough to finish. Only an exact cursor knows which keys are used."""
        is_unsure = self.is_sensitive and self.readings[0].json is None
        margin = DISTINCT_TOKENS * is_unsure
        return math.inf if self.ending is None else self.reader.count(self.ending) + margin

    def repeats(self) -> Iterator[bytes]:
        """The texts that would make the open string or key the same as an earlier one."""
        for items, (state, scan, _), text in self.readings:
            begun = scan.text[scan.string :] if scan and scan.string >= 0 else b""
            if state.sensitive and begun and text:
                quote = next((one.quote for one in items if isinstance(one, Characters)), b'"')
                # In the middle of an escape, some of what the JSON has is still to be written.
                pending = takewhile(lambda item: isinstance(item, bytes), items)
                lead = b"".join(item for item in pending if isinstance(item, bytes))
                earlier = (plain(one[1:-1]) for one in _STRING.findall(text[: -len(begun)]))
                for rest in remainders(begun[1:], earlier):
                    yield lead + (rest if Copy.ONE in items else respelt(rest, quote))


def _rest(reading: Reading) -> bytes | None:
    position = reading.position
    return position.finish() if position.scan else position.state.completion


def _may_repeat(
    before: tuple[Reading, ...], byte: int, moved: list[Reading], after: tuple[Reading, ...]
) -> bool:
    """Whether the byte may end a key, or is outside the text of a string among distinct members."""
    texts = _in_text(before)
    # Whitespace between a comma and a key without quotes decides nothing.
    if texts and (_in_text(moved) or (byte in b" \n" and _in_text(after))):
        return False
    if any(one.position.state.sensitive for one in texts):
        return True
    return any(_counts_distinct(one.position.state) for one in before + after)


def _in_text(readings: Iterable[Reading]) -> list[Reading]:
    return [one for one in readings if one.items and isinstance(one.items[0], Characters)]


def _counts_distinct(state: State) -> bool:
    """Whether it is inside an array of unique items, or an object that needs more keys."""
    if state.sensitive and "distinct" not in state.notes:
        state.notes["distinct"] = any(
            (place[0] >= OPENED and _needs_distinct(*place[1:]))
            or (parent is not None and _counts_distinct(parent))
            for place, parent in state.threads
        )
    return state.sensitive and bool(state.notes["distinct"])


def _needs_distinct(rule: Rule, members: Any) -> bool:
    return rule.unique if isinstance(rule, ArrayRule) else bool(members[1] < rule.low)


def _emitted(reading: Reading, data: bytes, items: Items) -> list[Reading]:
    """The reading past that JSON, unless the schema refuses it."""
    before = reading.position
    # Each level of nesting adds an item. Only what the schema requires may go deeper.
    is_deep = len(items) > limits.OUTPUT_DEPTH and data in (b"[", b"{")
    if is_deep and not (before.state.completion or b"").startswith(data):
        return []
    position = before.feed(data)
    if position is None or position.state.completion is None:
        return []
    return [Reading(items, position, None if reading.json is None else reading.json + data)]


def _step(reading: Reading, byte: int) -> list[Reading]:
    item, rest = reading.items[0], reading.items[1:]
    if isinstance(item, bytes):
        return [reading._replace(items=(item[1:], *rest))] if item[0] == byte else []
    if isinstance(item, Characters):
        return _character(reading, item, byte)
    if byte not in (_HEX if item is Copy.ONE else NUMERALS):
        return []
    return _emitted(reading, bytes([byte]), rest if item is Copy.ONE else reading.items)


def _character(reading: Reading, item: Characters, byte: int) -> list[Reading]:
    items, char = reading.items, bytes([byte])
    if item.quote and char == b"\\":
        ways: list[tuple[bytes, Items]] = [(b"\\u", (b"u", *[Copy.ONE] * 4))]
        ways += [(b"\\%c" % code, (b"%c" % code,)) for code in b'"\\bfnrt']
        ways += [(b"/", (b"/",))] if item.quote == b'"' else [(b"'", (b"'",))]
        return [new for data, way in ways for new in _emitted(reading, data, way + items)]
    if item.quote:
        is_plain = char != item.quote and byte >= 32
        return _emitted(reading, _AS_JSON[byte], items) if is_plain else []
    tail = item.tail + char
    if tail.endswith(item.stops) or (item.is_name and byte not in _NAME):
        # What the schema itself spells out must stay possible.
        state = reading.position.state
        following = state.after(_AS_JSON[byte][0])
        is_listed = following and any(isinstance(term, Words) for term in following.terms)
        is_needed = char != b'"' and (state.completion or b"").startswith(_AS_JSON[byte])
        if not (is_listed or is_needed):
            return []
    while tail and not any((item.margin + one).startswith(tail) for one in item.stops):
        if any(one.startswith(tail) for one in item.stops):
            break
        tail = tail[1:]
    return _emitted(reading, _AS_JSON[byte], (item._replace(tail=tail), *items[1:]))
