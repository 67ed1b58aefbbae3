"""Where JSON may have whitespace: at most one gap between two of its tokens."""

from __future__ import annotations

from enum import Enum, auto

# Whitespace is part of the punctuation, so that two runs never meet and each one is bounded.
# Every gap takes the same runs, so that no whitespace rules out an ending.
_GAP = r"( |(\n|\r\n?)[ \t]{0,64})?"
PUNCTUATION = {  # by style: regexes for a gap, a comma and a colon
    "flexible": (_GAP, f"{_GAP},{_GAP}", f"{_GAP}:{_GAP}"),
    "single_line": ("", ", ", ": "),
    "compact": ("", ",", ":"),
}


class Spot(Enum):
    TIGHT = auto()  # no more whitespace here
    TOKEN = auto()  # a gap may begin
    RETURN = auto()  # after a carriage return
    INDENT = auto()
    STRING = auto()
    ESCAPE = auto()


_GAPS = {
    Spot.TOKEN: {" ": Spot.TIGHT, "\n": Spot.INDENT, "\r": Spot.RETURN},
    Spot.RETURN: dict.fromkeys("\n \t", Spot.INDENT),
    Spot.INDENT: dict.fromkeys(" \t", Spot.INDENT),
}


def spot_after(spot: Spot, char: str, whitespace: str) -> Spot | None:
    """None for whitespace that the style does not allow. Syntax is not checked."""
    if spot is Spot.ESCAPE:
        return Spot.STRING
    if spot is Spot.STRING:
        if char != '"':
            return Spot.ESCAPE if char == "\\" else spot
    elif char == '"':
        return Spot.STRING
    elif char in " \t\r\n":
        return _GAPS.get(spot, {}).get(char) if whitespace == "flexible" or char == " " else None
    spaced = whitespace == "flexible" or (whitespace == "single_line" and char in ",:")
    return Spot.TOKEN if spaced else Spot.TIGHT
