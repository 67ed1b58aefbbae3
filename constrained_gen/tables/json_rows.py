"""JSON Lines, a JSON array, or indented objects one after another, read an item at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from constrained_gen.tables import source
from constrained_gen.tables.records import Record, json_value
from constrained_gen.tables.source import TextFile

_CHUNK = 2**16
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_LOOKAHEAD = 3  # a number that is cut off after "1e+" still parses


def of_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        text = line.strip().rstrip("\x1a")  # the end-of-file mark of DOS
        if not text:
            continue
        try:
            cells = json_value(json.loads(text))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Record({}, f"Line {number} is not valid JSON: {cause}.", number)
            continue
        if isinstance(cells, dict):
            yield Record(cells, file.damage(text, number), number)
        else:
            yield Record({}, f'Line {number} is not an object such as {{"prompt": "..."}}.', number)


def of_array(file: TextFile, wanted: Sequence[str]) -> Iterator[Record]:
    with file.open() as characters:
        for value, written, line in _Scanner(file, characters).items():
            if isinstance(value, str) and len(wanted) == 1:
                value = {wanted[0]: value}
            if isinstance(value, dict):
                yield Record(value, file.damage(written, line), line)
            else:
                yield Record({}, f'An item on line {line} is not like {{"prompt": "..."}}.', line)


class _Scanner:
    """The standard decoder parses the items, from a buffer that need only hold one."""

    def __init__(self, file: TextFile, characters: TextIO):
        self._file, self._characters = file, characters
        self._decode = json.JSONDecoder().raw_decode
        self._buffer, self._at, self._line = "", 0, 1

    def items(self) -> Iterator[tuple[Any, str, int]]:
        """Each with its text, and the number of its first line."""
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if (mark := self._peek()) == ",":
                    self._advance(self._at + 1)
                elif mark != "]":
                    raise self._invalid("Expecting ',' or ']'", self._at)
            self._advance(self._at + 1)

    def _value(self) -> tuple[Any, str, int]:
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
                value = json_value(value)
            except json.JSONDecodeError as error:
                is_cut_off = error.pos > len(self._buffer) - 16 or "Unterminated" in error.msg
                if is_cut_off and self._read_more():
                    continue
                raise self._invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self._at) from None
            if end + _LOOKAHEAD <= len(self._buffer) or not self._read_more():
                item = value, self._buffer[self._at : end], self._line
                self._advance(end)
                return item

    def _peek(self) -> str:
        """The next character that is not a space; at the end, none."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as there is, so that a long item is parsed only a few times."""
        held = len(self._buffer) - self._at
        if held >= source.ROW_CHARACTERS:
            raise self._file.too_long(self._line)
        if more := self._characters.read(min(max(held, _CHUNK), source.ROW_CHARACTERS - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, at: int) -> ValueError:
        line = self._line + self._buffer.count("\n", self._at, at)
        return ValueError(
            f"{self._file.path}, line {line}, is not valid JSON: {cause.removesuffix(' at')}. "
            "Correct it, since the items after it cannot be told apart."
        )
