"""Arguments that are written in a style other than JSON, such as XML or Python.

A style is a grammar that translates to JSON. Each of its alternatives is a sequence of literal
bytes, names of rules, and the items below. A `Cursor` runs it over what a model writes, while the
tool's schema checks that JSON. `write` runs it backwards.
"""

from __future__ import annotations

import json
import math
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from typing import Any, NamedTuple

from constrained_gen import limits
from constrained_gen.automata.json.graph import ArrayRule, Rule
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import OPENED, State
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular.strings import canonical, remainders
from constrained_gen.automata.regular.substrings import Substring
from constrained_gen.automata.regular.terms import Words
from constrained_gen.concurrency import cached_property
from constrained_gen.grammar.outputs import encoded
from constrained_gen.schema.replies import ArgumentStyle, Frame, leading_tag

NUMERALS = b"0123456789+-.eE"
_INDENT = 32
_LITERALS = {"boolean": ((b"true", b"True"), (b"false", b"False")), "null": ((b"null", b"None"),)}
_ESCAPE = re.compile(rb"\\(u[dD][89abAB]..\\u....|u....|.)")  # a surrogate pair is one
_AS_JSON = [
    json.dumps(chr(byte))[1:-1].encode() if byte < 32 or byte in b'"\\' else bytes([byte])
    for byte in range(256)
]
_ESCAPED = bytes([*range(32), *b'"\\'])
# The bytes of a key that the model makes up, where no quote tells its end.
_NAME = frozenset([*(string.ascii_letters + string.digits + "_-.").encode(), *range(128, 256)])
_HEX = string.hexdigits.encode()
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
ANY_BYTE = 2**256 - 1
DISTINCT_TOKENS = 3  # enough to make a key or a string unlike all earlier ones


class Emit(NamedTuple):
    """JSON that the text ahead stands for. It comes first, so that a schema can refuse it early."""

    json: bytes


class Characters(NamedTuple):
    """The rest of a string or key. Its end emits the closing quote."""

    quote: bytes = b""  # if any, it and backslashes are escaped
    stops: tuple[bytes, ...] = ()  # texts that it cannot hold, since they would end it
    margin: bytes = b""  # whitespace that ends it, which a model may leave out
    is_name: bool = False
    tail: bytes = b""  # its last bytes, as far as they begin a stop


class Copy(Enum):
    """Bytes that are the same in JSON."""

    ONE = auto()  # of a \u escape
    NUMBER = auto()  # it only checks that one may come
    NUMERALS = auto()


Item = bytes | str | Emit | Characters | Copy
Items = tuple[Item, ...]
Rules = dict[str, list[Items]]


def rules_of(style: ArgumentStyle, whitespace: str) -> Rules:
    """The rule "start" begins right after the tool's name. Preferred alternatives come first."""
    rules = _nested(style, whitespace)
    rules["start"] = [
        (Emit(b"{}"), style.empty.encode()),
        (Emit(b'{"'), style.first.encode(), "member"),
    ]
    rules["member"] = [(Characters(is_name=True), Emit(b":"), "argument")]
    rules["argument"] = []
    # Any text may be a string without quotes, so that is the last resort.
    for frame in sorted(style.frames, key=lambda one: one.kind == "string"):
        before, between, last = (text.encode() for text in (frame.before, *frame.after))
        values = _strings(style, frame) if frame.kind == "string" else []
        for head, *rest in _values(frame.kind, style.capitalized):
            values.append(((head, before, *rest), 0))
        for value, taken in values:
            name = f"after {between[taken:]!r} or {last[taken:]!r}"
            rules[name] = [(Emit(b"}"), last[taken:]), (Emit(b',"'), between[taken:], "member")]
            rules["argument"].append((*value, name))
    return rules


def _strings(style: ArgumentStyle, frame: Frame) -> list[tuple[Items, int]]:
    """Each way to write a string, and how many bytes of the text after it are part of that."""
    before = frame.before.encode()
    if style.escapes:
        quotes = dict.fromkeys([before[-1:], b'"', *([b"'"] if style.nested == "python" else [])])
        return [((Emit(b'"'), before[:-1] + one, Characters(one), one), 1) for one in quotes]
    last = frame.after[1]
    margin = last[: len(last) - len(last.lstrip())]
    margin = margin if frame.after[0].startswith(margin) and leading_tag(last.lstrip()) else ""
    ends = (text.removeprefix(margin) for text in frame.after)
    stops = tuple(dict.fromkeys((leading_tag(text) or text).encode() for text in ends))
    return [((Emit(b'"'), before, Characters(b"", stops, margin.encode())), len(margin))]


def _values(kind: str, capitalized: bool) -> list[Items]:
    """The alternatives for a value of that JSON type. The first item of each matches no text."""
    if kind in _LITERALS:
        step = -1 if capitalized else 1
        return [(Emit(names[0]), name) for names in _LITERALS[kind] for name in names[::step]]
    others: Rules = {
        "number": [(Copy.NUMBER, Copy.NUMERALS)],
        "array": [(Emit(b"["), b"[", "indent", "items")],
        "object": [(Emit(b"{"), b"{", "indent", "pairs")],
    }
    return others.get(kind, [])


def _nested(style: ArgumentStyle, whitespace: str) -> Rules:
    """Values inside arrays and objects."""
    strings: list[Items] = [
        (Emit(b'"'), quote, Characters(quote), quote)
        for quote in ([b"'", b'"'] if style.nested == "python" else [b'"'])
    ]
    keys = strings
    if style.nested not in ("json", "python"):
        mark = style.nested.encode()
        strings = [(Emit(b'"'), mark, Characters(stops=(mark,)), mark)]
        keys = [(Emit(b'"'), Characters(is_name=True)), *strings]
    kinds = ("number", "boolean", "null", "array", "object")
    python = style.nested == "python"
    lines: list[Items] = [(b"\n", "1 spaces")] if whitespace == "flexible" else []
    space: list[Items] = [] if whitespace == "single_line" else [()]
    space += [] if whitespace == "compact" else [(b" ",)]
    return {
        "value": [*(value for kind in kinds for value in _values(kind, python)), *strings],
        "items": [(Emit(b"]"), b"]"), ("value", "more items")],
        "more items": [(Emit(b"]"), "indent", b"]"), (Emit(b","), b",", "gap", "item")],
        "item": [("value", "more items")],
        "pairs": [(Emit(b"}"), b"}"), ("pair",)],
        "pair": [(*key, Emit(b":"), b":", "space", "value", "more pairs") for key in keys],
        "more pairs": [(Emit(b"}"), "indent", b"}"), (Emit(b","), b",", "gap", "pair")],
        "space": space,
        "gap": space + lines,
        "indent": [(), *lines],
        **{f"{count} spaces": [(), (b" ", f"{count + 1} spaces")] for count in range(1, _INDENT)},
        f"{_INDENT} spaces": [()],
    }


def write(rules: Rules, items: Items, document: bytes) -> bytes | None:
    """The text for `items` that stands for `document`: compact JSON, or the end of some."""
    stack = [(items, 0, b"")]
    while stack:
        items, at, text = stack.pop()
        if not items:
            if at == len(document):
                return text
            continue
        ways = _written(rules, items[0], document, at)
        stack += [(more + items[1:], end, text + new) for more, end, new in ways][::-1]
    return None


def _written(
    rules: Rules, item: Item, document: bytes, at: int
) -> Iterator[tuple[Items, int, bytes]]:
    """Each way to write `item`: the items that replace it, the new offset, and its text."""
    if isinstance(item, bytes):
        yield (), at, item
    elif isinstance(item, str):
        yield from ((items, at, b"") for items in rules[item])
    elif isinstance(item, Emit):
        if document.startswith(item.json, at):
            yield (), at + len(item.json), b""
    elif isinstance(item, Characters):
        end = at
        while end < len(document) and document[end] != ord('"'):
            end += 2 if document[end] == ord("\\") else 1
        yield (), end + 1, respelt(document[at:end], item.quote) + item.margin
    elif item is Copy.NUMBER:
        if document[at:] and document[at] in NUMERALS:
            yield (), at, b""
    else:
        end = at + 1 if item is Copy.ONE else len(document) - len(document[at:].lstrip(NUMERALS))
        yield (), end, document[at:end]


def respelt(text: bytes, quote: bytes) -> bytes:
    """The inside of a JSON string, for other quotes or none."""
    if not quote:
        return _ESCAPE.sub(lambda found: encoded(json.loads(b'"%s"' % found[0])), text)
    if quote == b'"':
        return text
    unescaped = _ESCAPE.sub(lambda found: b'"' if found[1] == b'"' else found[0], text)
    return unescaped.replace(quote, b"\\" + quote)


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
        """Expands rules until each reading needs a byte of text. The preferred come first."""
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


@dataclass(frozen=True)
class Cursor:
    """A point in a call's arguments."""

    reader: ArgumentsReader = field(compare=False)
    readings: tuple[Reading, ...]
    may_have_repeated: bool = False  # whether the last step may have repeated a key or an item

    @property
    def is_done(self) -> bool:
        return bool(self.readings) and not self.readings[0].items

    def feed(self, data: bytes) -> Cursor | None:
        """None if the text is refused. What follows the end of the arguments is left out."""
        readings, may_have_repeated = self.readings, False
        for byte in data:
            if not readings or not readings[0].items:
                break
            moved = [new for old in readings for new in _step(old, byte)]
            before, readings = readings, self.reader.settled(moved)
            may_have_repeated = may_have_repeated or _may_repeat(before, byte, moved, readings)
        readings = tuple(one for one in readings if one.json is None or _rest(one) is not None)
        return Cursor(self.reader, readings, may_have_repeated) if readings else None

    @property
    def is_sensitive(self) -> bool:
        """Whether what may follow depends on earlier keys or items."""
        return any(one.position.state.sensitive for one in self.readings)

    @property
    def json(self) -> bytes:
        """The JSON of the text so far, as far as all readings agree on it."""
        return os.path.commonprefix([one.json or b"" for one in self.readings]) or b""  # noqa: RUF071

    @property
    def literals(self) -> list[bytes]:
        """The fixed texts that may come next."""
        firsts = (one.items[0] for one in self.readings if one.items)
        return [item for item in firsts if isinstance(item, bytes)]

    @cached_property
    def heads(self) -> frozenset[int]:
        """Bitmasks of bytes. Bytes that are in the same masks lead to the same cursor."""
        masks, singles = set[int](), bytearray(text[0] for text in self.literals)
        for items, position, _ in self.readings:
            if items and isinstance(item := items[0], Characters):
                terms = position.state.terms
                masks.update(*(term.heads for term in terms))
                if terms and all(isinstance(term, Substring) for term in terms):
                    singles += _ESCAPED if position.state.after(ord("\\")) else b"\\"
                    continue
                masks.add(ANY_BYTE)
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
                earlier = (canonical(one[1:-1]) for one in _STRING.findall(text[: -len(begun)]))
                for rest in remainders(begun[1:], earlier):
                    yield lead + (rest if Copy.ONE in items else respelt(rest, quote))


def _rest(reading: Reading) -> bytes | None:
    position = reading.position
    return position.finish() if position.scan else position.state.completion


def _may_repeat(
    before: tuple[Reading, ...], byte: int, moved: list[Reading], after: tuple[Reading, ...]
) -> bool:
    """Whether the byte may complete a key or an item that must differ from earlier ones."""
    texts = _in_text(before)
    # Whitespace between a comma and a key without quotes decides nothing.
    if texts and (_in_text(moved) or (byte in b" \n" and _in_text(after))):
        return False
    if any(one.position.state.sensitive for one in texts):
        return True
    return any(_counts_distinct(one.position.state) for one in before + after)


def _in_text(readings: Iterable[Reading]) -> list[Reading]:
    return [one for one in readings if one.items and isinstance(one.items[0], Characters)]


@memoized
def _counts_distinct(state: State) -> bool:
    """Whether it is inside an array of unique items, or an object that needs more keys."""
    return state.sensitive and any(
        (point[0] >= OPENED and _needs_distinct(*point[1:]))
        or (parent is not None and _counts_distinct(parent))
        for point, parent in state.threads
    )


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
        needs_escape = char == item.quote or byte < 32
        return [] if needs_escape else _emitted(reading, _AS_JSON[byte], items)
    tail = item.tail + char
    if tail.endswith(item.stops) or (item.is_name and byte not in _NAME):
        # A key or a constant of the schema may hold such text, and must stay possible.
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
