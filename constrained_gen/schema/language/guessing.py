"""The text that is likely to come next: keys and punctuation, laid out as the text so far is."""

from __future__ import annotations

import copy
from typing import NamedTuple

from constrained_gen.schema.language.language import Language
from constrained_gen.schema.language.machine import State
from constrained_gen.schema.regular.terms import Words

_LONGEST = 64
_QUOTE, _BACKSLASH, _COLON, _COMMA = b'"\\:,'
_SCALARS = b"0123456789-tfn"


class Style(NamedTuple):
    colon: bytes = b" "
    comma: bytes = b" "
    padding: bytes = b""  # inside the braces of an object on one line
    newline: bytes = b""  # empty until a line is broken
    indent: bytes = b""  # per level
    inline_arrays: bool = False


class Guess(NamedTuple):
    text: bytes
    sample: bytes  # a byte that might follow, and decides how the text's end is split into tokens


class Guesser:
    def __init__(self, language: Language):
        self._state: State | None = language.start().state
        self._is_json = language.whitespace is not None
        self._flexible = language.whitespace == "flexible"
        self._style = Style()
        self._open = b""  # the brackets
        self._last = 0  # the last byte outside strings that is no whitespace
        self._blank = b""  # the whitespace since
        self._quoted = self._escaped = False

    def feed(self, data: bytes) -> None:
        state = self._state
        for byte in data:
            state = state and state.after(byte)
        self._state = state
        plain = self._quoted and not self._escaped and b'"' not in data and b"\\" not in data
        if self._is_json and not plain:
            for byte in data:
                self._scan(byte)

    def guess(self) -> Guess:
        if self._state is None:
            return Guess(b"", b"")
        key = "guess", self._open, self._last, self._blank, self._style
        if key not in self._state.notes:
            self._state.notes[key] = copy.copy(self)._run_ahead()
        found: Guess = self._state.notes[key]
        return found

    def _run_ahead(self) -> Guess:
        text = b""
        while self._state and len(text) < _LONGEST:
            if self._state.terms:
                piece = _next_in_term(self._state)
                if not piece:
                    return Guess(text, b"A")
            elif not self._is_json:
                break
            elif (byte := _next_punctuation(self._state)) is not None:
                piece = self._gap(byte) + bytes([byte])
            else:
                sample = (self._state.completion or b"")[:1]
                wants_value = self._last == _COLON
                return Guess(text + (self._gap(_QUOTE) if wants_value else b""), sample)
            self.feed(piece)
            text += piece
        return Guess(text, b"")

    def _scan(self, byte: int) -> None:
        if self._quoted:
            self._quoted = self._escaped or byte != _QUOTE
            self._escaped = not self._escaped and byte == _BACKSLASH
        elif byte in b" \t\r\n":
            self._blank += bytes([byte])
        else:
            if byte not in b"]}":
                self._learn()
            self._open = self._open[:-1] if byte in b"]}" else self._open
            self._open += bytes([byte]) if byte in b"[{" else b""
            self._last, self._blank, self._quoted = byte, b"", byte == _QUOTE

    def _learn(self) -> None:
        blank, style, in_array = self._blank, self._style, self._open.endswith(b"[")
        if self._last == _COLON:
            style = style._replace(colon=blank, comma=style.comma if blank else b"")
        elif self._last in b"{[," and b"\n" in blank:
            indent = blank.lstrip(b"\r\n")
            newline = blank[: len(blank) - len(indent)]
            style = style._replace(newline=newline, indent=indent[: len(indent) // len(self._open)])
            style = style._replace(inline_arrays=False) if in_array else style
        elif self._last in b"[,":
            style = style._replace(inline_arrays=True) if in_array else style
            style = style._replace(comma=blank) if self._last == _COMMA else style
        elif self._last == ord("{"):
            style = style._replace(padding=blank)
        self._style = style

    def _gap(self, byte: int) -> bytes:
        """What is still to be written of the whitespace before `byte`."""
        style, in_array, closes = self._style, self._open.endswith(b"["), byte in b"]}"
        if not self._flexible or not self._open or byte in b":,":
            return b""
        if self._last == _COLON:
            gap = style.colon
        elif b"\n" in self._blank and not style.newline:  # the first line break: two spaces, mostly
            gap = self._blank if self._blank[-1:] != b"\n" else self._blank + b"  "
        elif style.newline and not (in_array and style.inline_arrays):
            gap = style.newline + style.indent * (len(self._open) - closes)
        else:
            gap = style.comma if self._last == _COMMA else b"" if in_array else style.padding
        return gap[len(self._blank) :] if gap.startswith(self._blank) else b""


def _next_in_term(state: State) -> bytes:
    """The rest of the first key that may come, or else a byte that has no rival."""
    first = state.terms[0]
    if any(term.nullable for term in state.terms):
        return b""
    if isinstance(first, Words) and len(first.texts) == 1:
        return next(iter(first.texts))
    mask = 0
    for term in state.terms:
        for head in term.heads:
            mask |= head
    return bytes([mask.bit_length() - 1]) if mask.bit_count() == 1 else b""


def _next_punctuation(state: State) -> int | None:
    allowed = [byte for byte in b':,"{[}]' if state.after(byte)]
    if not allowed or any(map(state.after, _SCALARS)):
        return None
    if ord("}") in allowed:
        inside = state.after(_COMMA) if _COMMA in allowed else state
        # Objects mostly go on while they have declared keys left.
        return allowed[0] if inside and _has_declared_key(inside) else ord("}")
    if _COMMA in allowed and len(allowed) > 1:
        return None
    return allowed[0] if len([byte for byte in allowed if byte != ord("]")]) < 2 else None


def _has_declared_key(state: State) -> bool:
    key = state.after(_QUOTE) or ((spaced := state.after(ord(" "))) and spaced.after(_QUOTE))
    return bool(key and key.terms and isinstance(key.terms[0], Words))
