"""From a regular expression's text to a syntax tree, and from that to a term."""

from __future__ import annotations

import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import regex

from constrained_gen import limits
from constrained_gen.automata.regular import charsets, dialects, terms
from constrained_gen.automata.regular.charsets import EVERY, Ranges
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.dialects import PatternError as PatternError
from constrained_gen.automata.regular.terms import ANY_TEXT, NOTHING, Cat, Term, alt, cat
from constrained_gen.concurrency import cached_property, checkpoint

# Python's own parser, so that a pattern means here what it means to `re`.
_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_PIECE = re.compile(
    r"\\[pP](?:\{[^}]*\}|[A-Z])|\\u\{[0-9a-fA-F]+\}|\\c[A-Za-z]|\\.|\[\^\]|\(\?<(?=\w)|.", re.S
)
_TOO_DEEP = "its groups are nested too deeply"
_MALFORMED = (PatternError, re.error, regex.error, OverflowError)
_REFUSED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


class Choice(NamedTuple):
    ways: tuple[tuple[Item, ...], ...]


class Loop(NamedTuple):
    body: tuple[Item, ...]
    low: int
    high: int | None
    greedy: bool = True

    @property
    def ways(self) -> tuple[tuple[Item, ...], ...]:
        return (self.body,)


class _Anchor(NamedTuple):
    name: str  # in Python's parser
    multiline: bool
    wide: bool


class _Lookahead(NamedTuple):
    body: tuple[Item, ...]
    negated: bool


Item = Term | Choice | Loop | _Anchor | _Lookahead  # of a regex, or of a rule in GBNF


class _Rest(NamedTuple):
    """What must follow a point in the pattern: if no text came before it, and if some did."""

    at_start: Term
    later: Term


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
        if self._dialect is Dialect.ECMASCRIPT and (self.dispute or dialects.is_python(self)):
            return Dialect.PYTHON
        return self._dialect

    @cached_property
    def dispute(self) -> str | None:
        """Why ECMAScript would not read it as Python does; None if it would."""
        try:
            dialects.to_python(self)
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
        end = ANY_TEXT if search else terms.EMPTY
        start = _sequence(_items(tree, tree.state.flags, wide, dialect), _Rest(end, end))
    except (re.error, regex.error, OverflowError) as error:
        raise PatternError(f"it is malformed: {getattr(error, 'msg', error)}") from None
    except RecursionError:
        raise PatternError(_TOO_DEEP) from None
    term = start.at_start
    if search and start.later is term:
        open_ended = term is ANY_TEXT or (isinstance(term, Cat) and term.parts[-1] is ANY_TEXT)
        term = ANY_TEXT if term.nullable and open_ended else cat(ANY_TEXT, term)
    elif search:
        term = alt(term, cat(terms.repeat(terms.ANY_CHAR, 1), start.later))
    if not wide and dialect is not Dialect.RUST and re.search(r"\\[pP]", pattern):
        term = terms.rebuild(term, _assigned)
    if term.least > limits.SHORTEST_OUTPUT:
        raise PatternError(f"its shortest match is over {limits.SHORTEST_OUTPUT:,} bytes long")
    return term


def lark_items(pattern: str) -> tuple[Item, ...]:
    """A Lark regex's tree. Raises `PatternError` if it is not regular, or differs in Rust."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python warns of Rust's nested classes
            tree = _parser.parse(pattern)
    except (re.error, FutureWarning, DeprecationWarning, OverflowError) as error:
        raise PatternError(str(error)) from None
    items = _items(tree, tree.state.flags, True, Dialect.LARK)
    if _has_assertion(items):
        raise PatternError("it has an anchor or a lookahead")
    return items


def _python_tree(pattern: str, dialect: Dialect) -> Any:
    return _parser.parse(_to_python(pattern, dialect))


def _schema_tree(pattern: str, dialect: Dialect) -> Any:
    """As ECMAScript reads it, or else as Python does, whose validators many schemas are for."""
    if dialects.has_empty_class(pattern):
        with suppress(*_MALFORMED):
            return _python_tree(pattern, dialect)
    try:
        return _python_tree(dialects.to_python(pattern), dialect)
    except _MALFORMED:
        with suppress(*_MALFORMED):
            return _python_tree(pattern, dialect)
        raise


def _assigned(leaf: Term) -> Term:
    """Dialects know different Unicode releases, so a property holds only for older characters."""
    if isinstance(leaf, terms.Chars) and len(leaf.ranges) > 8:
        return terms.chars(charsets.common(leaf.ranges, dialects.assigned()))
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


def _items(tree: Any, flags: int, wide: bool, dialect: Dialect, depth: int = 0) -> tuple[Item, ...]:
    """Python's parse tree, with its flags applied and its groups dissolved.

    `depth` counts the sequences, alternations and repeats around it, since code that reads a term
    recurses through those. A terminal of Lark becomes a flat `FirstMatch`, and needs no limit.
    """
    depth += len(tree) > 1
    if depth > limits.PATTERN_DEPTH and dialect is not Dialect.LARK:
        raise PatternError(_TOO_DEEP)
    items: list[Item] = []
    for code, value in tree:
        if (op := code.name) == "SUBPATTERN":
            items += _items(value[3], (flags | value[1]) & ~value[2], wide, dialect, depth)
        elif op == "BRANCH":
            ways = [_items(way, flags, wide, dialect, depth + 1) for way in value[1]]
            items.append(Choice(tuple(ways)))
        elif op in ("MAX_REPEAT", "MIN_REPEAT"):
            low, high = value[0], None if value[1] == _parser.MAXREPEAT else value[1]
            # Under `{0}` the body never runs, so nothing in it needs to be refused.
            body = () if high == 0 else _items(value[2], flags, wide, dialect, depth + 1)
            items.append(Loop(body, low, high, greedy=op == "MAX_REPEAT"))
        elif op == "AT":
            items.append(_Anchor(value.name, bool(flags & re.MULTILINE), wide))
        elif op in ("ASSERT", "ASSERT_NOT"):
            if value[0] < 0:
                raise _refusal("a lookbehind")
            negated = op == "ASSERT_NOT"
            body = _items(value[1], flags, wide != negated, dialect, depth)
            items.append(_Lookahead(body, negated))
        else:
            items.append(_character(op, value, flags, wide, dialect))
    return tuple(items)


def _refusal(construct: str) -> PatternError:
    return PatternError(f"{construct} cannot be enforced; rewrite the pattern without it")


def _character(op: str, value: Any, flags: int, wide: bool, dialect: Dialect) -> Term:
    checkpoint()
    if op == "ANY":
        return terms.ANY_CHAR if flags & re.DOTALL else terms.chars(dialects.dot(wide, dialect))
    if op == "FAILURE":
        return NOTHING
    if op in _REFUSED:
        raise _refusal(_REFUSED[op])
    items = [(item.name, part) for item, part in value] if op == "IN" else [("LITERAL", value)]
    if op == "NOT_LITERAL" or items[0][0] == "NEGATE":
        return terms.chars(charsets.minus(EVERY, _members(items, flags, not wide, dialect)))
    return terms.chars(_members(items, flags, wide, dialect))


def _members(items: list[tuple[str, Any]], flags: int, wide: bool, dialect: Dialect) -> Ranges:
    ascii_only = bool(flags & re.ASCII)
    listed = charsets.union(
        value if op == "RANGE" else (value, value)
        for op, value in items
        if op in ("LITERAL", "RANGE")
    )
    if flags & re.IGNORECASE:
        listed = dialects.fold_case(listed, wide, ascii_only, dialect)
    names = [value.name for op, value in items if op == "CATEGORY"]
    letters = {name.split("_")[-1][0] if "NOT" in name else name[9].lower() for name in names}
    # `[\s\S]` is everything in every dialect, though its narrow halves leave a gap.
    if any(letter.swapcase() in letters for letter in letters):
        return EVERY
    named = (dialects.category(one, wide, ascii_only, dialect) for one in letters)
    return charsets.union(itertools.chain(listed, *named))


def walk(items: Iterable[Item]) -> Iterator[Item]:
    """The items, and those inside their choices and loops."""
    for item in items:
        yield item
        if isinstance(item, Choice | Loop):
            yield from walk(itertools.chain(*item.ways))


def _has_assertion(items: Iterable[Item]) -> bool:
    return any(isinstance(item, _Anchor | _Lookahead) for item in walk(items))


def term_of(items: Iterable[Item], join: Callable[..., Term] = cat) -> Term:
    """All matches of items that hold no anchor or lookahead. `join` concatenates terms."""
    parts = []
    for item in items:
        if isinstance(item, Choice):
            item = alt(*(term_of(way, join) for way in item.ways))
        elif isinstance(item, Loop):
            high = item.high and min(item.high, max(item.low, limits.REPEAT))
            item = terms.repeat(term_of(item.body, join), item.low, high)
        parts.append(item)
    return join(*parts)


def _limited_cat(*parts: Term) -> Term:
    term = cat(*parts)
    runs = itertools.groupby(part.nullable for part in term.parts) if isinstance(term, Cat) else ()
    if any(nullable and len(list(run)) > limits.OPTIONAL_PARTS for nullable, run in runs):
        raise PatternError(
            f"it has over {limits.OPTIONAL_PARTS} optional parts in a row; use {{m,n}}"
        )
    return term


def _sequence(items: Sequence[Item], rest: _Rest) -> _Rest:
    """The items, followed by `rest`. It works backwards, as assertions narrow what follows."""
    for asserts, run in itertools.groupby(reversed(items), lambda item: _has_assertion([item])):
        if asserts:
            for item in run:
                rest = _assertion(item, rest)
        elif (term := term_of([*run][::-1], _limited_cat)) is not terms.EMPTY:
            later = cat(term, rest.later)
            may_stay_at_start = term.nullable and rest.at_start is not rest.later
            rest = _Rest(alt(later, rest.at_start) if may_stay_at_start else later, later)
    return rest


def _assertion(item: Item, rest: _Rest) -> _Rest:
    """An item that is or holds an anchor or a lookahead, followed by `rest`."""
    if isinstance(item, Choice):
        return _either([_sequence(way, rest) for way in item.ways])
    if isinstance(item, _Lookahead):
        ahead = _sequence(item.body, _Rest(ANY_TEXT, ANY_TEXT))
        return _Rest(*map(terms.both, rest, map(terms.negate, ahead) if item.negated else ahead))
    assert not isinstance(item, Term)
    return _repeated(item, rest) if isinstance(item, Loop) else _anchored(item, rest)


def _anchored(anchor: _Anchor, rest: _Rest) -> _Rest:
    if "BOUNDARY" in anchor.name:
        raise PatternError(r"\b and \B cannot be enforced; rewrite the pattern without them")
    if anchor.multiline and "STRING" not in anchor.name:
        raise PatternError("^ and $ cannot be enforced in multiline mode; match \\n instead")
    if "BEGINNING" in anchor.name:
        return _Rest(rest.at_start, NOTHING)
    # Python's `$` also matches before a last newline.
    endings = [b"", b"\n"] if anchor.wide and anchor.name == "AT_END" else [b""]
    return _Rest(*(terms.words(filter(term.matches, endings)) for term in rest))


def _repeated(loop: Loop, rest: _Rest) -> _Rest:
    """A repeat with anchors inside. They can only hold in its first and last rounds."""
    body, low, high, _ = loop
    once = _sequence(body, rest)
    ways = [rest] * (low == 0) + [once] * (low <= 1)
    if high is None or high > 1:
        if any(isinstance(item, _Lookahead) for item in walk(body)):
            raise PatternError("a lookahead inside a repeat cannot be enforced; move it outside")
        inner = _without_last(_sequence(body, _Rest(terms.ANY_CHAR, terms.ANY_CHAR)).later)
        if inner is None or any(isinstance(item, _Anchor) and item.wide for item in walk(body)):
            raise PatternError("an anchor inside this repeat cannot be enforced; move it outside")
        tail = cat(terms.repeat(inner, max(0, low - 2), high and high - 2), once.later)
        ways.append(_sequence(body, _Rest(tail, tail)))
    return _either(ways)


def _without_last(term: Term) -> Term | None:
    """`term` without the one character that ends each of its alternatives."""
    if term is NOTHING or term is terms.ANY_CHAR:
        return terms.EMPTY if term is terms.ANY_CHAR else NOTHING
    if isinstance(term, Cat):
        last = _without_last(term.parts[-1])
        return None if last is None else cat(*term.parts[:-1], last)
    if isinstance(term, terms.Alt):
        parts = [part for part in map(_without_last, term.parts) if part is not None]
        return alt(*parts) if len(parts) == len(term.parts) else None
    return None


def _either(ways: list[_Rest]) -> _Rest:
    return _Rest(alt(*(way.at_start for way in ways)), alt(*(way.later for way in ways)))
