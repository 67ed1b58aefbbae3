"""The values of a JSON text, by JSON pointer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[\[\]{},:]|[^\s\[\]{},:]+', re.DOTALL)
_SPACE, _COMMA, _CLOSES = re.compile(rb"\s*"), re.compile(rb"\s*,\s*"), re.compile(rb"\s*[\]}]")


class Leaf(NamedTuple):
    """A scalar, or an empty array or object. Offsets count bytes."""

    pointer: str
    after: int  # the end of the colon, comma or bracket before it
    start: int
    end: int
    text: str | None  # if it is a string
    member: int = 0  # the end of the comma or bracket before it and its key


def leaves(data: bytes) -> Iterator[Leaf]:
    """The leaves of a valid JSON text, in the order in which they are written."""
    path: list[int | str | None] = []  # None while an object awaits a key
    after = member = 0
    for found in _LEXEME.finditer(data):
        lexeme = found[0]
        if lexeme in (b"[", b"{"):
            path.append(0 if lexeme == b"[" else None)
        elif lexeme in (b"]", b"}"):
            path.pop()
        elif lexeme == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = pointer_to(_string(lexeme))[1:]
        elif lexeme != b":":
            text = _string(lexeme) if lexeme.startswith(b'"') else None
            yield Leaf("".join([f"/{key}" for key in path]), after, *found.span(), text, member)
        after = found.end()
        member = after if lexeme in (b"[", b"{", b",") else member


def edited(data: bytes, edits: Mapping[Leaf | str, str | None]) -> bytes:
    """`data` with those leaves replaced by other JSON. None removes a leaf and its key.

    A `str` in place of a leaf is a key to add to the outermost object.
    """
    found = bytearray(data)
    for leaf in sorted((one for one in edits if isinstance(one, Leaf)), key=lambda one: -one.start):
        if (value := edits[leaf]) is not None:
            found[leaf.start : leaf.end] = value.encode()
        elif found[leaf.member - 1] == ord(",") and _CLOSES.match(found, leaf.end):
            del found[leaf.member - 1 : leaf.end]
        else:
            gap = _SPACE.match(found, leaf.member)
            comma = _COMMA.match(found, leaf.end)
            assert gap
            del found[gap.end() : comma.end() if comma else leaf.end]
    for key, value in edits.items():
        if isinstance(key, str):
            body = found.rstrip()[:-1].rstrip()
            member = f"{json.dumps(key, ensure_ascii=False)}: {value}}}".encode()
            found = body + b", " * (not body.endswith(b"{")) + member
    return bytes(found)


def pointer_to(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


def keys_of(pointer: str) -> list[str]:
    return [key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:]]


def _string(lexeme: bytes) -> str:
    return json.loads(lexeme) if b"\\" in lexeme else lexeme[1:-1].decode(errors="replace")
