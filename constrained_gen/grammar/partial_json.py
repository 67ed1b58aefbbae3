"""The value of a JSON text that is still being written."""

from __future__ import annotations

import json
import re
from typing import Any

_SEPARATORS = re.compile(r"[ \t\n\r,:]*")
_HEX = "[0-9a-fA-F]"
# Whole characters: the first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB]){_HEX}{{4}}|(?:\\u{_HEX}{{4}}){{2}})*'
)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_SCALAR = re.compile(r"[-+.0-9a-zE]*")
_LITERALS = {"true": True, "false": False, "null": None}
_NO_VALUE: Any = object()


class PartialJsonParser:
    """Reads each character once. As the text grows, its value only gains keys, items and digits.

    The text has passed a grammar, so it is not checked: reading stops at what is not JSON.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._text, self._position = "", 0
        self._open: list[Any] = [[]]  # arrays and objects with their finished members, under a root
        self._keys: list[str | None] = [None]  # for each, the key whose value is awaited
        self._string: str | None = None  # the one that is open
        self._value: Any = None

    def value(self, text: str) -> Any:
        """Plain data, None before any has begun. A value that was returned is never changed."""
        if not text.startswith(self._text):
            self._reset()
        if len(text) > len(self._text):
            self._text = text
            self._value = self._snapshot(self._read())
        return self._value

    def _read(self) -> Any:
        """Take all that is finished, and return the string, number or literal that is not."""
        text = self._text
        while True:
            if self._string is not None:
                self._string += json.loads(f'"{self._take(_CHARACTERS)}"', strict=False)
                if not text.startswith('"', self._position):
                    return _NO_VALUE if self._awaits_key() else self._string
                self._position += 1
                self._add(self._string)
                self._string = None
            self._take(_SEPARATORS)
            char = text[self._position : self._position + 1]
            if char == '"':
                self._string = ""
            elif not char or (self._awaits_key() and char != "}"):
                return _NO_VALUE
            elif char in "[{":
                self._open.append([] if char == "[" else {})
                self._keys.append(None)
            elif char in "]}" and len(self._open) > 1:
                self._keys.pop()
                self._add(self._open.pop())
            else:
                start = self._position
                value = _scalar(self._take(_SCALAR))
                if value is _NO_VALUE or self._position == len(text):
                    self._position = start  # more of it may come
                    return value
                self._add(value)
                continue
            self._position += 1

    def _take(self, run: re.Pattern[str]) -> str:
        found = run.match(self._text, self._position)
        assert found is not None
        self._position = found.end()
        return found[0]

    def _awaits_key(self) -> bool:
        return isinstance(self._open[-1], dict) and self._keys[-1] is None

    def _add(self, value: Any) -> None:
        if isinstance(self._open[-1], list):
            self._open[-1].append(value)
        elif self._keys[-1] is None:
            self._keys[-1] = value
        else:
            self._open[-1][self._keys[-1]] = value
            self._keys[-1] = None

    def _snapshot(self, inner: Any) -> Any:
        """Open arrays and objects are copied. Closed ones change no more, so they are shared."""
        for members, key in zip(reversed(self._open), reversed(self._keys), strict=True):
            if inner is _NO_VALUE:
                inner = members.copy()
            elif isinstance(members, list):
                inner = members + [inner]  # noqa: RUF005 - unpacking would copy it twice
            else:
                inner = members | {key: inner}
        return inner[0] if inner else None


def _scalar(text: str) -> Any:
    """A number as far as it is one, so `-12.` is -12; a literal from its first letter on."""
    if number := _NUMBER.match(text):
        try:
            return json.loads(number[0])
        except ValueError:  # more digits than Python reads
            return _NO_VALUE
    found = (value for name, value in _LITERALS.items() if text and name.startswith(text))
    return next(found, _NO_VALUE)
