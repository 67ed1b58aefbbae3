"""Character classes and syntax, on which Python, ECMAScript and Rust regexes disagree.

A class holds what it holds in the dialect where it was written. Python's and Rust's engines are
asked, since each knows its own release of Unicode. A schema is also read by validators in other
languages, so for characters that no ordinary text has, ECMAScript's classes have a narrow reading,
which all dialects accept, and a wide one, which holds whatever any of them accepts. Text must
match narrowly, and where it must not match, it must not match widely.

A schema's syntax is ECMAScript's with the `u` flag, and is rewritten for Python's parser. What that
flag forbids is read as browsers read it (Annex B of the standard), unless Python gives it another
meaning: then the whole pattern is Python's.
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

_HEX = "[0-9a-fA-F]"
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = (
    rf"{_PAIR}|\\[pPN]\{{[^}}]*\}}|\\[pP][A-Z]|\\[ux]\{{{_HEX}+\}}|\\x{_HEX}{{2}}|\\u{_HEX}{{4}}"
    rf"|\\U{_HEX}{{8}}|\\c[A-Za-z]|\\[0-3][0-7]{{0,2}}|\\[4-7][0-7]?|\\."
)
_IN_CLASS = re.compile(rf"\\c[0-9_]|\\(?=c[^A-Za-z]|c$)|{_ESCAPE}|.", re.S)
_OUTSIDE = rf"\\[1-9][0-9]*|{_ESCAPE}|\(\?<[^=!>][^>]*>|\{{[0-9, ]*\}}|."
# Only in ECMAScript can a class end before its first member.
_ECMASCRIPT_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*\]|{_OUTSIDE}", re.S)
_PYTHON_TOKEN = re.compile(rf"\[\^?\]?(?:\\.|[^\]\\])*\]|{_OUTSIDE}", re.S)
_CLASS_ESCAPE = re.compile(r"\\([dDsSwW]|[pP]\{.*)", re.S)
_ECMASCRIPT_GROUP = re.compile(r"\(\?([=!<]|[ims]*(-[ims]+)?:)")
_PYTHON_OR_RUST = re.compile(r"\\[AZza]|\\[pP][A-Z]|\\[xN]\{.*|\\U.+|\{,[0-9]*\}", re.S)
# Each ends in a class, so that a hyphen after it stands for itself.
_LETTERS, _NO_LETTERS = r"\u00aa-\uffff\w", r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\xa9\s"


class PatternError(ValueError):
    """A pattern is malformed, ambiguous, too large, or not regular."""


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


def category(letter: str, wide: bool, ascii_only: bool, dialect: Dialect) -> Ranges:
    r"""The characters of `\d`, `\w`, `\s`, or of their opposites."""
    if letter.isupper():
        return charsets.minus(EVERY, category(letter.lower(), not wide, ascii_only, dialect))
    # Most who write `\d` pass the digits on to something that reads only ASCII's.
    is_narrow_digit = letter == "d" and not wide and dialect is not Dialect.LARK
    if dialect in _UNICODE and not (ascii_only or is_narrow_digit):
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


def has_empty_class(pattern: str) -> bool:
    """`[]` and `[^]` are whole classes here, while in Python they only open one."""
    return not {"[]", "[^]"}.isdisjoint(_ECMASCRIPT_TOKEN.findall(pattern))


def is_python(pattern: str) -> bool:
    return _is_python_only(_ECMASCRIPT_TOKEN.findall(pattern))


def to_python(pattern: str) -> str:
    r"""The same regex for Python's parser, but for `\p{...}`, `\u{...}` and `\cX`, which stay.

    Raises `PatternError` for an escape such as `\A`, which nobody means as literal text.
    """
    tokens = _ECMASCRIPT_TOKEN.findall(pattern)
    if _is_python_only(tokens):
        return pattern
    named = any(token.startswith("(?<") for token in tokens)
    groups = len(re.findall(r"\((?!\?)", "".join(token[0] for token in tokens)))
    if "]" in tokens and {"[]", "[^]"}.intersection(tokens):
        raise PatternError(r"ECMAScript ends a class at its first ], unlike Python; write \]")
    out = []
    for token in tokens:
        if token.startswith("[") and len(token) > 1:
            out.append(_class(token))
        elif token.startswith("(?<"):
            out.append("(")
        elif (token == r"\k" and named) or 0 < _number(token) <= groups:
            raise PatternError("a backreference cannot be enforced; rewrite the pattern without it")
        elif _number(token):  # with no such group, an octal escape or literal digits
            out += map(_atom, _IN_CLASS.findall(token))
        elif token.startswith(r"\c") and len(token) == 2:
            out.append(r"\\c")
        else:
            out.append(token if token == r"\B" else _atom(token))
    return "".join(out)


def from_python(pattern: str, rust: bool = False) -> str:
    """A regex of Python's, or of Rust's, in the syntax that `to_python` reads as they do."""
    tokens = _PYTHON_TOKEN.findall(pattern)
    # In multiline mode these differ from ^ and $, and `to_python` leaves such a pattern alone.
    kept = (r"\A", r"\Z", r"\z") if _is_python_only(tokens) else ()
    out = []
    for token in tokens:
        if token.startswith("[") and len(token) > 1:
            opening = "[^" if token.startswith("[^") else "["
            members = _IN_CLASS.findall(token[len(opening) : -1])
            inside = "".join(r"\]" if one == "]" else _portable(one) for one in members)
            token = f"{opening}{inside}]"
        elif rust and token in (r"\<", r"\>"):
            token = r"\b"  # the start or the end of a word, and refused alike
        elif token not in kept:
            token = _portable(token.replace(" ", "") if rust and token[0] == "{" else token)
        out.append(token)
    return "".join(out)


def with_all_letters(pattern: str) -> str:
    r"""For a `\w` that was meant for all scripts: it also takes whatever is beyond ASCII.

    `\p{L}` would be exact, but validators in Python, and some servers, call it malformed.
    """

    def widened(token: str) -> str:
        if not token.startswith("[") or len(token) == 1:
            return f"[{_LETTERS}]" if token == r"\w" else token
        old, new = (r"\W", _NO_LETTERS) if token.startswith("[^") else (r"\w", _LETTERS)
        return "".join(new if one == old else one for one in _IN_CLASS.findall(token))

    return "".join(map(widened, _ECMASCRIPT_TOKEN.findall(pattern)))


def _is_python_only(tokens: list[str]) -> bool:
    """Whether it has a group that ECMAScript lacks, such as `(?i)` or `(?P<name>...)`."""
    text = "".join(token if token[0] not in "[\\" else "_" for token in tokens)
    return any(not _ECMASCRIPT_GROUP.match(text, at.start()) for at in re.finditer(r"\(\?", text))


def _number(token: str) -> int:
    return int(token[1:8]) if re.fullmatch(r"\\[1-9][0-9]*", token) else 0


def _class(token: str) -> str:
    negated = token.startswith("[^")
    members = _IN_CLASS.findall(token[1 + negated : -1])
    if not members:
        return r"[\s\S]" if negated else r"[^\s\S]"
    out, index = [], 0
    while index < len(members):
        is_range = members[index + 1 : index + 2] == ["-"] and index + 2 < len(members)
        ends = members[index : index + 3 : 2] if is_range else [members[index]]
        # Beside `\w` or a like class, a hyphen stands for itself.
        hyphen = r"\-" if any(map(_CLASS_ESCAPE.match, ends)) else "-"
        out.append(hyphen.join("\\" + end if end in "-\\" else _atom(end) for end in ends))
        index += 3 if is_range else 1
    return f"[{'^' * negated}{''.join(out)}]"


def _atom(token: str) -> str:
    if _PYTHON_OR_RUST.fullmatch(token):
        remedy = _portable(token)
        raise PatternError(
            f"ECMAScript reads {token} as plain text, unlike Python or Rust; "
            + ("list the character" if remedy == token else f"write {remedy}")
        )
    if len(token) < 2 or token[0] != "\\":
        return token
    if re.fullmatch(_PAIR, token):
        high, low = int(token[2:6], 16), int(token[8:], 16)
        return chr(0x10000 + (high - 0xD800) * 0x400 + low - 0xDC00)
    if token[1] in "01234567":
        return f"\\x{int(token[1:], 8):02x}"
    if token[1] == "c" and len(token) == 3:
        return f"\\x{ord(token[2]) % 32:02x}"
    # An escaped letter or digit with no meaning of its own stands for itself.
    is_literal = len(token) == 2 and token[1].isalnum() and token[1] not in "bdDfnrsStvwW"
    return f"\\U{ord(token[1]):08x}" if is_literal else token


def _portable(token: str) -> str:
    if re.fullmatch(_PAIR, token):  # to Python they are no pair
        return f"\\u{{{token[2:6]}}}\\u{{{token[8:]}}}"
    if not _PYTHON_OR_RUST.fullmatch(token):
        return token
    if token[0] == "{":
        return "{0" + token[1:]
    if token[1] in "pP":
        return f"{token[:2]}{{{token[2]}}}"
    if token[1] not in "xUN":
        return {"A": "^", "a": r"\x07"}.get(token[1], "$")
    try:
        body = token[2:].strip("{}")
        char = unicodedata.lookup(body) if token[1] == "N" else chr(int(body, 16))
    except (KeyError, ValueError, OverflowError):
        return token
    return char if char > "\uffff" else f"\\u{ord(char):04x}"
