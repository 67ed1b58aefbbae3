"""From a regular expression's text to a term."""

from __future__ import annotations

import itertools
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import regex

from constrained_gen import limits
from constrained_gen.automata.regular import charsets, dialects, ecmascript
from constrained_gen.automata.regular.charsets import EVERY, Ranges
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.ecmascript import PatternError as PatternError
from constrained_gen.automata.regular.terms import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alt,
    Cat,
    Chars,
    Term,
    alt,
    both,
    cat,
    chars,
    literal,
    negate,
    rebuild,
    repeat,
)

# Python's own parser, so that a pattern means here what it means to `re`.
_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_PIECE = re.compile(
    r"\\[pP](?:\{[^}]*\}|[A-Z])|\\u\{[0-9a-fA-F]+\}|\\c[A-Za-z]|\\.|\[\^\]|\(\?<(?=\w)|.", re.S
)
_MALFORMED = (PatternError, re.error, regex.error, OverflowError)
_REFUSED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


class _Rest(NamedTuple):
    """What must follow a point in the pattern. It depends on the past only through `^`."""

    at_start: Term
    later: Term


class _Reading(NamedTuple):
    wide: bool
    dialect: Dialect

    @property
    def opposite(self) -> _Reading:
        return self._replace(wide=not self.wide)


class SchemaPattern(str):
    """A schema's regex, which keeps its terms. `dialect` is that of its classes."""

    def __new__(cls, text: str, dialect: Dialect) -> SchemaPattern:
        return super().__new__(cls, text)

    def __init__(self, text: str, dialect: Dialect):
        self._dialect = dialect
        self._terms: dict[bool, Term] = {}

    def term(self, wide: bool) -> Term:
        if wide not in self._terms:
            self._terms[wide] = parse(self, search=True, wide=wide, dialect=self.dialect)
        return self._terms[wide]

    @cached_property
    def dialect(self) -> Dialect:
        if self._dialect is Dialect.ECMASCRIPT and (self.dispute or ecmascript.is_python(self)):
            return Dialect.PYTHON
        return self._dialect

    @cached_property
    def dispute(self) -> str | None:
        """What ECMAScript would read otherwise, if this is read as Python's."""
        try:
            ecmascript.to_python(self)
        except PatternError as error:
            return str(error)
        return None

    def finds(self, text: str, wide: bool) -> bool:
        return self.term(wide).matches(text.encode(errors="surrogatepass"))


def parse(
    pattern: str, *, search: bool = False, wide: bool = False, dialect: Dialect = Dialect.SHARED
) -> Term:
    """The texts that a regex of Python's matches in full.

    With `search` it is a schema's pattern, which is ECMAScript's and may match anywhere.
    Its classes are those of `dialect`, and `wide` picks their reading for text that must not match.
    """
    if len(pattern) > limits.PATTERN_LENGTH:
        raise PatternError(f"it is longer than the limit of {limits.PATTERN_LENGTH:,} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about syntax that Python may give a meaning one day
            tree = (_schema_tree if search else _python_tree)(pattern, dialect)
        end = ANY_TEXT if search else EMPTY
        start = _sequence(tree, _Rest(end, end), tree.state.flags, _Reading(wide, dialect))
    except (re.error, regex.error, OverflowError) as error:
        raise PatternError(f"it is malformed: {getattr(error, 'msg', error)}") from None
    except RecursionError:
        raise PatternError("its groups are nested too deeply") from None
    term = start.at_start
    if search and start.later is term:
        open_ended = term is ANY_TEXT or (isinstance(term, Cat) and term.parts[-1] is ANY_TEXT)
        term = ANY_TEXT if term.nullable and open_ended else cat(ANY_TEXT, term)
    elif search:
        term = alt(term, cat(repeat(ANY_CHAR, 1), start.later))
    if not wide and dialect is not Dialect.RUST and re.search(r"\\[pP]", pattern):
        term = rebuild(term, _assigned)
    if term.least > limits.SHORTEST_OUTPUT:
        raise PatternError(f"its shortest match is over {limits.SHORTEST_OUTPUT:,} bytes long")
    return term


def _python_tree(pattern: str, dialect: Dialect) -> Any:
    return _parser.parse(_to_python(pattern, dialect))


def _schema_tree(pattern: str, dialect: Dialect) -> Any:
    """As ECMAScript reads it, or else as Python does, whose validators many schemas are for."""
    if ecmascript.has_empty_class(pattern):
        with suppress(*_MALFORMED):
            return _python_tree(pattern, dialect)
    try:
        return _python_tree(ecmascript.to_python(pattern), dialect)
    except _MALFORMED:
        with suppress(*_MALFORMED):
            return _python_tree(pattern, dialect)
        raise


def _assigned(leaf: Term) -> Term:
    """Dialects know different Unicode releases, so a property holds only for older characters."""
    if isinstance(leaf, Chars) and len(leaf.ranges) > 8:
        return chars(charsets.common(leaf.ranges, dialects.assigned()))
    return leaf


def with_flags(pattern: re.Pattern[str]) -> str:
    """The text of a compiled pattern, with its flags written in."""
    flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _to_python(pattern: str, dialect: Dialect) -> str:
    """Respell the syntax that ECMAScript or Rust have and Python lacks."""
    out: list[str] = []
    opened = None  # where the current character class began
    for piece in _PIECE.findall(pattern):
        if piece[:2] in (r"\p", r"\P") and len(piece) > 2:
            body = dialects.class_body(dialects.unicode_property(piece, dialect))
            piece = body if opened is not None else f"[{body}]"
        elif piece.startswith(r"\u{"):
            piece = f"\\U{int(piece[3:-1], 16):08x}"
        elif piece.startswith(r"\c") and len(piece) == 3:
            piece = f"\\x{ord(piece[2]) % 32:02x}"
        elif opened is None:
            # `[^]` is "anything" in ECMAScript, but opens a class in Python if a `]` follows.
            if piece == "[^]" and _has_spare_bracket(pattern):
                opened = -2
            else:
                piece = {r"\z": r"\Z", "(?<": "(?P<", "[^]": "(?s:.)"}.get(piece, piece)
                opened = len(out) if piece == "[" else None
        elif piece == ":" and out[-1] == "[" and re.search(r"\[:[a-z]+:\]", pattern):
            raise PatternError("dialects disagree on classes like [:alpha:]; list the characters")
        elif piece.endswith("]") and piece != r"\]" and len(out) != opened + 1:
            opened = None
        out.append(piece)
    return "".join(out)


def _has_spare_bracket(pattern: str) -> bool:
    return any(text.count("]") > text.count("[") for text in (pattern, re.sub(r"\\.", "", pattern)))


def _sequence(items: Sequence[Any], rest: _Rest, flags: int, reading: _Reading) -> _Rest:
    run: list[Term] = []  # plain items, last first

    def flush(rest: _Rest) -> _Rest:
        term = _joined(run[::-1])
        run.clear()
        if term is EMPTY:
            return rest
        later = cat(term, rest.later)
        return _Rest(alt(later, rest.at_start) if _differs(term, rest) else later, later)

    for op, value in reversed(items):
        if _asserts(op.name, value):
            rest = _assertion(op.name, value, flush(rest), flags, reading)
        else:
            run.append(_plain(op.name, value, flags, reading))
    return flush(rest)


def _joined(parts: list[Term]) -> Term:
    term = cat(*parts)
    runs = itertools.groupby(part.nullable for part in term.parts) if isinstance(term, Cat) else ()
    if any(nullable and len(list(run)) > limits.OPTIONAL_PARTS for nullable, run in runs):
        raise PatternError(
            f"it has over {limits.OPTIONAL_PARTS} optional parts in a row; use {{m,n}}"
        )
    return term


def _differs(term: Term, rest: _Rest) -> bool:
    return term.nullable and rest.at_start is not rest.later


def _assertion(op: str, value: Any, rest: _Rest, flags: int, reading: _Reading) -> _Rest:
    """An item that holds an anchor or a lookahead, followed by `rest`."""
    if op == "SUBPATTERN":
        return _sequence(value[3], rest, (flags | value[1]) & ~value[2], reading)
    if op == "BRANCH":
        return _either([_sequence(branch, rest, flags, reading) for branch in value[1]])
    if op == "AT":
        return _anchor(value.name, rest, flags, reading)
    if op in ("ASSERT", "ASSERT_NOT"):
        if value[0] < 0:
            raise PatternError("a lookbehind cannot be enforced; rewrite the pattern without it")
        if op == "ASSERT":
            ahead = _sequence(value[1], _Rest(ANY_TEXT, ANY_TEXT), flags, reading)
            return _Rest(*map(both, rest, ahead))
        ahead = _sequence(value[1], _Rest(ANY_TEXT, ANY_TEXT), flags, reading.opposite)
        return _Rest(*map(both, rest, map(negate, ahead)))
    return _repeated(value, rest, flags, reading)


def _anchor(name: str, rest: _Rest, flags: int, reading: _Reading) -> _Rest:
    if "BOUNDARY" in name:
        raise PatternError(r"\b and \B cannot be enforced; rewrite the pattern without them")
    if flags & re.MULTILINE and "STRING" not in name:
        raise PatternError("^ and $ cannot be enforced in multiline mode; match \\n instead")
    if "BEGINNING" in name:
        return _Rest(rest.at_start, NOTHING)
    # Python's `$` also matches before a last newline.
    newline = literal("\n") if reading.wide and name == "AT_END" else NOTHING
    ends = (
        alt(EMPTY if term.nullable else NOTHING, newline if term.matches(b"\n") else NOTHING)
        for term in rest
    )
    return _Rest(*ends)


def _repeated(value: Any, rest: _Rest, flags: int, reading: _Reading) -> _Rest:
    """A repeat with anchors inside. They can only hold in its first and last rounds."""
    low, high, body = value
    once = _sequence(body, rest, flags, reading) if high else _Rest(NOTHING, NOTHING)
    ways = [rest] * (low == 0) + [once] * (low <= 1)
    if high > 1:
        if any(op.startswith("ASSERT") for op in _operations(body)):
            raise PatternError("a lookahead inside a repeat cannot be enforced; move it outside")
        middle = _sequence(body, _Rest(ANY_CHAR, ANY_CHAR), flags, reading).later
        inner = _without_last(middle)
        if inner is None or reading.wide:
            raise PatternError("an anchor inside this repeat cannot be enforced; move it outside")
        limit = None if high == _parser.MAXREPEAT else high - 2
        tail = cat(repeat(inner, max(0, low - 2), limit), once.later)
        ways.append(_sequence(body, _Rest(tail, tail), flags, reading))
    return _either(ways)


def _without_last(term: Term) -> Term | None:
    """`term` without the one character that ends each of its alternatives."""
    if term is NOTHING or term is ANY_CHAR:
        return EMPTY if term is ANY_CHAR else NOTHING
    if isinstance(term, Cat):
        last = _without_last(term.parts[-1])
        return None if last is None else cat(*term.parts[:-1], last)
    if isinstance(term, Alt):
        parts = [part for part in map(_without_last, term.parts) if part is not None]
        return alt(*parts) if len(parts) == len(term.parts) else None
    return None


def _either(ways: list[_Rest]) -> _Rest:
    return _Rest(alt(*(way.at_start for way in ways)), alt(*(way.later for way in ways)))


def _children(op: str, value: Any) -> list[Any]:
    if op == "BRANCH":
        return list(value[1])
    return [value[-1]] if op in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") else []


def _operations(items: Sequence[Any]) -> set[str]:
    found = {op.name for op, _ in items}
    return found.union(*(_operations(c) for op, value in items for c in _children(op.name, value)))


def _asserts(op: str, value: Any) -> bool:
    found = {op}.union(*map(_operations, _children(op, value)))
    return not found.isdisjoint(("AT", "ASSERT", "ASSERT_NOT"))


def _plain(op: str, value: Any, flags: int, reading: _Reading) -> Term:
    def group(items: Sequence[Any], flags: int) -> Term:
        return _joined([_plain(op.name, value, flags, reading) for op, value in items])

    if op == "SUBPATTERN":
        return group(value[3], (flags | value[1]) & ~value[2])
    if op == "BRANCH":
        return alt(*(group(branch, flags) for branch in value[1]))
    if op in ("MAX_REPEAT", "MIN_REPEAT"):
        low, high, body = value
        high = None if high == _parser.MAXREPEAT else min(high, max(low, limits.REPEAT))
        return repeat(group(body, flags), low, high)
    if op == "ANY":
        return ANY_CHAR if flags & re.DOTALL else chars(dialects.dot(*reading))
    if op == "FAILURE":
        return NOTHING
    if op in _REFUSED:
        raise PatternError(f"{_REFUSED[op]} cannot be enforced; rewrite the pattern without it")
    items = [(item.name, part) for item, part in value] if op == "IN" else [("LITERAL", value)]
    if op == "NOT_LITERAL" or items[0][0] == "NEGATE":
        return chars(charsets.minus(EVERY, _members(items, flags, reading.opposite)))
    return chars(_members(items, flags, reading))


def _members(items: list[tuple[str, Any]], flags: int, reading: _Reading) -> Ranges:
    ascii_only = bool(flags & re.ASCII)
    listed = charsets.union(
        value if op == "RANGE" else (value, value)
        for op, value in items
        if op in ("LITERAL", "RANGE")
    )
    if flags & re.IGNORECASE:
        listed = dialects.fold_case(listed, reading.wide, ascii_only, reading.dialect)
    names = [value.name for op, value in items if op == "CATEGORY"]
    letters = {name.split("_")[-1][0] if "NOT" in name else name[9].lower() for name in names}
    # `[\s\S]` is everything in every dialect, though its narrow halves leave a gap.
    if any(letter.swapcase() in letters for letter in letters):
        return EVERY
    named = (dialects.category(one, reading.wide, ascii_only, reading.dialect) for one in letters)
    return charsets.union(itertools.chain(listed, *named))
