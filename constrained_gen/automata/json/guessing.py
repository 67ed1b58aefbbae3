"""The text that is likely to come next: keys and punctuation, laid out as the text so far is."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

from constrained_gen.automata.json.graph import ArrayRule, Node
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import COLON, COMMA, LEXEME, MEMBER, VALUE, State
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular.terms import Term, Words, first_bytes

_LONGEST = 64
_QUOTE, _COLON, _COMMA, _CLOSER = b'":,}'
_SCALARS = sum(1 << byte for byte in b"0123456789-tfn")
_STRING = re.compile(rb'(?:[^"\\]+|\\.)*(?:(")|(\\))?', re.DOTALL)


class Style(NamedTuple):
    """How a text has laid out its whitespace so far."""

    colon: bytes = b" "
    comma: bytes = b" "
    padding: bytes = b""  # inside the braces of an object on one line
    newline: bytes = b""  # empty until a line is broken
    indent: bytes = b""  # per level
    inline_arrays: bool = False


class Cursor(NamedTuple):
    """A point outside strings, with what decides the whitespace there."""

    open: bytes = b""  # the brackets
    last: int = 0  # the last byte that is no whitespace
    blank: bytes = b""  # the whitespace since
    style: Style = Style()

    def after(self, byte: int) -> Cursor:
        if byte in b" \t\r\n":
            return Cursor(self.open, self.last, self.blank + bytes([byte]), self.style)
        if byte in b"]}":
            return Cursor(self.open[:-1], byte, b"", self.style)
        opened = self.open + bytes([byte]) if byte in b"[{" else self.open
        style = _updated_style(self) if self.last in b"{[,:" else self.style
        return Cursor(opened, byte, b"", style)

    def gap(self, byte: int) -> bytes:
        """What is still to be written of the whitespace before `byte`."""
        style, in_array, closes = self.style, self.open.endswith(b"["), byte in b"]}"
        if not self.open or byte in b":,":
            return b""
        if self.last == _COLON:
            gap = style.colon
        elif b"\n" in self.blank and not style.newline:  # the first line break: two spaces, mostly
            gap = self.blank if self.blank[-1:] != b"\n" else self.blank + b"  "
        elif style.newline and not (in_array and style.inline_arrays):
            gap = style.newline + style.indent * (len(self.open) - closes)
        else:
            gap = style.comma if self.last == _COMMA else b"" if in_array else style.padding
        return gap[len(self.blank) :] if gap.startswith(self.blank) else b""


def _updated_style(cursor: Cursor) -> Style:
    blank, style, in_array = cursor.blank, cursor.style, cursor.open.endswith(b"[")
    if cursor.last == _COLON:
        return style._replace(colon=blank, comma=style.comma if blank else b"")
    if b"\n" in blank:
        indent = blank.lstrip(b"\r\n")
        newline = blank[: len(blank) - len(indent)]
        style = style._replace(newline=newline, indent=indent[: len(indent) // len(cursor.open)])
        return style._replace(inline_arrays=False) if in_array else style
    if cursor.last == ord("{"):
        return style._replace(padding=blank)
    style = style._replace(inline_arrays=True) if in_array else style
    return style._replace(comma=blank) if cursor.last == _COMMA else style


class Basis(Enum):
    GRAMMAR = auto()
    STRING_ENDS = auto()  # the text is what follows if the value at hand ends here
    NUMBER_ENDS = auto()

    __hash__ = object.__hash__  # several times faster than an Enum's own


class Guess(NamedTuple):
    text: bytes
    sample: bytes  # a byte that might follow, and decides how the text's end is split into tokens
    basis: Basis = Basis.GRAMMAR


class Guesser:
    def __init__(self, language: Language):
        self._state: State | None = language.start(relaxed=True).state
        self._is_json = language.whitespace is not None
        self._flexible = language.whitespace == "flexible"
        self._cursor = Cursor()
        self._quoted = False
        self._escape = b""  # a backslash that ended the last text
        self._key = b""  # an unfinished key. The state stays before it, so that few are made

    def __copy__(self) -> Guesser:
        other = object.__new__(Guesser)
        other.__dict__ = self.__dict__.copy()
        return other

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Guessers for which this is equal act alike."""
        return self._state, self._cursor, self._quoted, self._escape, self._key

    def feed(self, data: bytes) -> None:
        if not self._is_json:
            self._state = self._state and self._state.after_text(data)
            return
        data, at, self._escape = self._escape + data, 0, b""
        while at < len(data) and self._state:
            at = self._feed_string(data, at) if self._quoted else self._feed_others(data, at)

    def guess(self) -> Guess:
        state = self._state
        if state is None or self._escape:
            return Guess(b"", b"")
        here = self._cursor, self._quoted, self._key
        if (found := _guesses(state).get(here)) is None:
            found = _guesses(state)[here] = self._run_ahead()
            self._state, (self._cursor, self._quoted, self._key), self._escape = state, here, b""
        return found

    def _feed_string(self, data: bytes, at: int) -> int:
        found = _STRING.match(data, at)
        assert found and self._state
        self._quoted, self._escape = not found[1], found[2] or b""
        piece = data[at : found.end() - len(self._escape)]
        if not self._key:
            self._state = self._state.after_text(piece)
        elif self._quoted:
            self._key += piece
        else:
            state, key, self._key = self._state, self._key + piece, b""
            self._state = state.machine.after_key(state, key) or state.after_text(key)
        return found.end()

    def _feed_others(self, data: bytes, at: int) -> int:
        state, cursor = self._state, self._cursor
        while state and at < len(data) and not self._quoted:
            byte, at = data[at], at + 1
            self._quoted = byte == _QUOTE
            if self._quoted and cursor.last != _COLON and cursor.open.endswith(b"{"):
                self._key = b'"'
            elif byte != 32 or state.terms:
                state = state.after(byte)
            cursor = cursor.after(byte)
        self._state, self._cursor = state, cursor
        return at

    def _run_ahead(self) -> Guess:
        text, basis = b"", Basis.GRAMMAR
        while (state := self._state) and len(text) < _LONGEST:
            if self._key:
                piece = _rest_of_key(state, self._key)
            elif not state.terms:
                piece = self._punctuation(state)
            elif not (piece := _next_in_term(state)) and self._is_json and not text:
                basis = Basis.STRING_ENDS if self._quoted else Basis.NUMBER_ENDS
                piece = self._ending(state)
            if not piece:
                return self._ended(state, text, basis)
            self.feed(piece)
            text += piece
        return Guess(text, b"", basis)

    def _ended(self, state: State, text: bytes, basis: Basis) -> Guess:
        if self._key or state.terms:
            return Guess(text, b"A", basis)
        heads = _heads(state)
        sample = bytes(byte for byte in b']0tfn1-"' if heads >> byte & 1)[:1]
        gap = self._gap(_QUOTE) if self._cursor.last == _COLON else b""
        return Guess(text + gap, sample, basis)

    def _ending(self, state: State) -> bytes:
        """What ends the value at hand, if it may end here."""
        if self._quoted:
            return b'"' if state.after(_QUOTE) else b""
        after = (up for frame, up in state.threads if frame[0] == LEXEME and frame[1].nullable)
        parent = next(after, None)
        return self._punctuation(parent) if parent else b""

    def _punctuation(self, state: State) -> bytes:
        byte = _next_punctuation(state)
        return b"" if byte is None else self._gap(byte) + bytes([byte])

    def _gap(self, byte: int) -> bytes:
        return self._cursor.gap(byte) if self._flexible else b""


@memoized
def _guesses(state: State) -> dict[tuple[Cursor, bool, bytes], Guess]:
    return {}


def _rest_of_key(state: State, start: bytes) -> bytes:
    keys = (key for _, _, (key, _, _) in state.next_keys if isinstance(key, bytes))
    return next((key[len(start) :] for key in keys if key.startswith(start)), b"")


def _next_in_term(state: State) -> bytes:
    """The rest of the only text that may come, or else the only byte that may."""
    first, mask = state.terms[0], 0
    if any(term.nullable for term in state.terms):
        return b""
    if isinstance(first, Words) and len(first.texts) == 1:
        return next(iter(first.texts))
    for term in state.terms:
        mask |= first_bytes(term)
    return bytes([mask.bit_length() - 1]) if mask.bit_count() == 1 else b""


def _next_punctuation(state: State) -> int | None:
    heads = _heads(state)
    allowed = [byte for byte in b':,"{[}]' if heads >> byte & 1]
    if not allowed or heads & _SCALARS:
        return None
    if _CLOSER in allowed:
        # Objects mostly go on while they have declared keys left.
        declared = any(isinstance(key, bytes) for _, _, (key, _, _) in state.next_keys)
        return allowed[0] if declared else _CLOSER
    if _COMMA in allowed and len(allowed) > 1:
        return None
    return allowed[0] if len([byte for byte in allowed if byte != ord("]")]) < 2 else None


def _heads(state: State) -> int:
    """The bytes that may come next outside a scalar, as bits. Trying them would make states."""
    mask = 0
    for frame, _ in state.threads:
        kind = frame[0]
        if kind == VALUE:
            mask |= _first_bytes(frame[1])
        elif kind == COLON:
            mask |= 1 << _COLON
        elif kind > COLON:
            rule, reached = frame[1:]
            if kind != MEMBER and rule.final(reached):
                mask |= 1 << rule.closer[0]
            if isinstance(rule, ArrayRule):
                for _, node, _ in rule.moves(reached):
                    mask |= 1 << _COMMA if kind == COMMA else _first_bytes(node)
            elif state.next_keys:
                mask |= 1 << (_COMMA if kind == COMMA else _QUOTE)
    return mask


def _first_bytes(node: Node) -> int:
    mask = 0
    for option in node.options:
        mask |= first_bytes(option) if isinstance(option, Term) else 1 << option.opener[0]
    return mask
