"""Between ECMAScript's regex syntax, which is a schema's, and Python's, which we parse.

A pattern is read as with the `u` flag. What that flag forbids is read as browsers read it (Annex B
of the standard), unless Python gives it another meaning: then the whole pattern is Python's.
"""

from __future__ import annotations

import re
import unicodedata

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
            token = (
                opening + "".join(r"\]" if one == "]" else _portable(one) for one in members) + "]"
            )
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
