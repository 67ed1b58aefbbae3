"""Character classes on which Python, ECMAScript and Rust regexes disagree.

Each has a narrow reading, which all of them accept, and a wide one, which holds whatever any of
them accepts. Text must match narrowly, and where it must not match, it must not match widely.
"""

from __future__ import annotations

import re
import unicodedata
from functools import cache

import regex

from constrained_gen.schema.regular import charsets
from constrained_gen.schema.regular.charsets import EVERY, Ranges

_DIGIT: Ranges = ((0x30, 0x39),)
_WORD: Ranges = ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACE = charsets.of(" \t\n\r\f\v")
_SHARED_SPACE = (*charsets.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000"), (0x2000, 0x200A))
# Punctuation, symbols and emoji. The exact set has hundreds of ranges, which slows every mask.
_NEVER_WORD: Ranges = (
    (0x80, 0xA9), (0xAB, 0xB1), (0xB6, 0xB8), (0xBB, 0xBB), (0xBF, 0xBF), (0xD7, 0xD7),
    (0xF7, 0xF7), (0x2000, 0x200B), (0x2010, 0x203E), (0x20A0, 0x20BF), (0x2190, 0x23FF),
    (0x2500, 0x2775), (0x2794, 0x2BFF), (0x3000, 0x3004), (0x3008, 0x3020), (0x1F300, 0x1FAFF),
)  # fmt: skip
# Python folds these onto ASCII letters, and ECMAScript does not.
_ODD_CASES = charsets.of("\u0130\u0131\u017f\u212a")


def category(letter: str, wide: bool, ascii_only: bool) -> Ranges:
    r"""The characters of `\d`, `\w`, `\s`, or of their opposites."""
    if letter.isupper():
        return charsets.minus(EVERY, category(letter.lower(), not wide, ascii_only))
    if ascii_only or (not wide and letter != "s"):
        return {"d": _DIGIT, "w": _WORD, "s": _SPACE}[letter]
    if letter == "d":
        return _any_digit()
    if letter == "w":
        return charsets.union([*_WORD, *charsets.minus(((0x80, 0x10FFFF),), _NEVER_WORD)])
    disputed = charsets.of("\x1c\x1d\x1e\x1f\x85\ufeff") if wide else ()
    return charsets.union([*_SPACE, *_SHARED_SPACE, *disputed])


def dot(wide: bool) -> Ranges:
    return charsets.minus(EVERY, charsets.of("\n" if wide else "\n\r\u2028\u2029"))


def fold_case(ranges: Ranges, wide: bool, ascii_only: bool) -> Ranges:
    flags = re.IGNORECASE | (re.ASCII if ascii_only else 0)
    if not ranges:
        return ranges
    variants = charsets.of(re.findall(f"[{class_body(ranges)}]", _cased(), flags))
    if not wide:
        odd = charsets.common(ranges, _ODD_CASES)
        variants = () if odd else charsets.minus(variants, _ODD_CASES)
    return charsets.union([*ranges, *variants])


@cache
def unicode_property(escape: str) -> Ranges:
    r"""The characters of an escape such as `\p{L}`, which Python's `re` lacks."""
    return _scan(escape, 0x110000)


@cache
def assigned() -> Ranges:
    points = (c for c in range(0x20000) if unicodedata.category(chr(c)) != "Cn")
    return charsets.union((point, point) for point in points)


def class_body(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@cache
def _any_digit() -> Ranges:
    # Each Unicode release adds digits to the first astral plane.
    return charsets.union([*_scan(r"\d", 0x10000), (0x10000, 0x1EFFF), (0x1FBF0, 0x1FBF9)])


@cache
def _cased() -> str:
    return "".join(char for char in map(chr, range(0x1F000)) if char.lower() != char.upper())


def _scan(escape: str, end: int) -> Ranges:
    runs = regex.finditer(escape + "+", "".join(map(chr, range(end))))
    return tuple((run.start(), run.end() - 1) for run in runs)
