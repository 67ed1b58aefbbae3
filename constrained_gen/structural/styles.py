"""Ways to write a call's arguments other than as JSON, each as a grammar that translates to JSON.

A sequence of the grammar holds literal bytes, names of rules, and the items below. `arguments` runs
it over what a model writes, and `write` runs it backwards.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from constrained_gen.grammar.outputs import encoded
from constrained_gen.schema.replies import ArgumentStyle, Frame, leading_tag

NUMERALS = b"0123456789+-.eE"
_INDENT = 32
_LITERALS = {"boolean": ((b"true", b"True"), (b"false", b"False")), "null": ((b"null", b"None"),)}
_ESCAPE = re.compile(rb"\\(u[dD][89abAB]..\\u....|u....|.)")  # a surrogate pair is one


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
    """From "start", which is right behind the tool's name. The preferred ways come first."""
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
    """The first item of each takes no text."""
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
    """Each way on: the items that take its place, the JSON that is used up, and the text."""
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
    plain = _ESCAPE.sub(lambda found: b'"' if found[1] == b'"' else found[0], text)
    return plain.replace(quote, b"\\" + quote)
