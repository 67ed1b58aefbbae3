"""How a JSON text has laid out its whitespace so far, and so how it is likely to go on."""

from __future__ import annotations

from typing import NamedTuple

_COLON, _COMMA = b":,"


class Style(NamedTuple):
    colon: bytes = b" "
    comma: bytes = b" "
    padding: bytes = b""  # inside the braces of an object on one line
    newline: bytes = b""  # empty until a line is broken
    indent: bytes = b""  # per level
    inline_arrays: bool = False


class Spot(NamedTuple):
    """A point outside strings."""

    open: bytes = b""  # the brackets
    last: int = 0  # the last byte that is no whitespace
    blank: bytes = b""  # the whitespace since
    style: Style = Style()

    def after(self, byte: int) -> Spot:
        if byte in b" \t\r\n":
            return Spot(self.open, self.last, self.blank + bytes([byte]), self.style)
        if byte in b"]}":
            return Spot(self.open[:-1], byte, b"", self.style)
        opened = self.open + bytes([byte]) if byte in b"[{" else self.open
        return Spot(opened, byte, b"", _updated_style(self) if self.last in b"{[,:" else self.style)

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


def _updated_style(spot: Spot) -> Style:
    blank, style, in_array = spot.blank, spot.style, spot.open.endswith(b"[")
    if spot.last == _COLON:
        return style._replace(colon=blank, comma=style.comma if blank else b"")
    if b"\n" in blank:
        indent = blank.lstrip(b"\r\n")
        newline = blank[: len(blank) - len(indent)]
        style = style._replace(newline=newline, indent=indent[: len(indent) // len(spot.open)])
        return style._replace(inline_arrays=False) if in_array else style
    if spot.last == ord("{"):
        return style._replace(padding=blank)
    style = style._replace(inline_arrays=True) if in_array else style
    return style._replace(comma=blank) if spot.last == _COMMA else style
