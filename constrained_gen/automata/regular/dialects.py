"""Character classes, on which Python, ECMAScript and Rust regexes disagree.

A class holds what it holds in the dialect where it was written. Python's and Rust's engines are
asked, since each knows its own release of Unicode. A schema is also read by validators in other
languages, so for characters that no ordinary text has, ECMAScript's classes have a narrow reading,
which all dialects accept, and a wide one, which holds whatever any of them accepts. Text must
match narrowly, and where it must not match, it must not match widely.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from enum import Enum
from functools import cache, lru_cache

import numpy as np
import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

from constrained_gen.automata.regular import charsets
from constrained_gen.automata.regular.charsets import EVERY, Ranges


class Dialect(Enum):
    ECMASCRIPT = "ecmascript"
    PYTHON = "python"
    LARK = "lark"  # as Python's, but `\d` always has the digits of all scripts
    RUST = "rust"
    SHARED = "shared"  # narrow and wide wherever they disagree, as old pickles and jobs expect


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
# Python folds these onto ASCII letters, and ECMAScript does not. Rust folds the last two.
_TURKISH_I = charsets.of("\u0130\u0131")
_ODD_CASES = (*_TURKISH_I, *charsets.of("\u017f\u212a"))
_UNICODE = (Dialect.PYTHON, Dialect.LARK, Dialect.RUST)


def category(
    letter: str, wide: bool, ascii_only: bool, dialect: Dialect = Dialect.SHARED
) -> Ranges:
    r"""The characters of `\d`, `\w`, `\s`, or of their opposites."""
    if letter.isupper():
        return charsets.minus(EVERY, category(letter.lower(), not wide, ascii_only, dialect))
    # Most who write `\d` pass the digits on to something that reads only ASCII's.
    if (
        dialect in _UNICODE
        and not ascii_only
        and (wide or letter != "d" or dialect is Dialect.LARK)
    ):
        return _in_rust("\\" + letter) if dialect is Dialect.RUST else _in_python("\\" + letter)
    if ascii_only or (letter != "s" and (not wide or dialect is Dialect.ECMASCRIPT)):
        return {"d": _DIGIT, "w": _WORD, "s": _SPACE}[letter]
    if letter == "d":
        return _any_digit()
    if letter == "w":
        return charsets.union([*_WORD, *charsets.minus(((0x80, 0x10FFFF),), _NEVER_WORD)])
    disputed = charsets.of("\x1c\x1d\x1e\x1f\x85\ufeff") if wide else ()
    return charsets.union([*_SPACE, *_SHARED_SPACE, *disputed])


def dot(wide: bool, dialect: Dialect) -> Ranges:
    breaks = "\n" if wide or dialect in _UNICODE else "\n\r\u2028\u2029"
    return charsets.minus(EVERY, charsets.of(breaks))


def fold_case(ranges: Ranges, wide: bool, ascii_only: bool, dialect: Dialect) -> Ranges:
    flags = re.IGNORECASE | (re.ASCII if ascii_only else 0)
    unfolded = _TURKISH_I if dialect is Dialect.RUST else ()
    if not (folded := charsets.minus(ranges, unfolded)):
        return ranges
    variants = charsets.of(re.findall(f"[{class_body(folded)}]", _cased(), flags))
    if not wide and dialect not in _UNICODE:
        odd = charsets.common(ranges, _ODD_CASES)
        variants = () if odd else charsets.minus(variants, _ODD_CASES)
    return charsets.union([*ranges, *charsets.minus(variants, unfolded)])


@lru_cache(maxsize=256)
def unicode_property(escape: str, dialect: Dialect) -> Ranges:
    r"""The characters of an escape such as `\p{L}`, which Python's `re` lacks."""
    return _in_rust(escape) if dialect is Dialect.RUST else _runs(regex.compile(escape + "+"))


@cache
def assigned() -> Ranges:
    points = (c for c in range(0x32400) if unicodedata.category(chr(c)) != "Cn")
    return charsets.union((point, point) for point in points)


def class_body(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@cache
def _any_digit() -> Ranges:
    # Each Unicode release adds digits to the first astral plane.
    known = charsets.common(_runs(regex.compile(r"\d+")), ((0, 0xFFFF),))
    return charsets.union([*known, (0x10000, 0x1EFFF), (0x1FBF0, 0x1FBF9)])


@cache
def _cased() -> str:
    return "".join(char for char in map(chr, range(0x1F000)) if char.lower() != char.upper())


@cache
def _in_python(escape: str) -> Ranges:
    return _runs(re.compile(escape + "+"))


@lru_cache(maxsize=256)
def _in_rust(escape: str) -> Ranges:
    """pydantic only says whether a text matches, so a span is halved until it is all in or out."""
    try:
        has_member, has_other = (
            SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
            for pattern in (escape, f"[^{escape}]")
        )
    except SchemaError:
        raise re.error(f"Rust does not know {escape}") from None
    every = _every_character()

    def members(low: int, high: int) -> Iterator[tuple[int, int]]:
        if not has_member(text := every[low : high + 1]):
            return
        if not has_other(text):
            yield low, high
            return
        yield from members(low, (low + high) // 2)
        yield from members((low + high) // 2 + 1, high)

    return charsets.union(found for span in EVERY for found in members(*span))


def _runs(pattern: re.Pattern[str]) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in pattern.finditer(_every_character()))


def _every_character() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
