"""Regular expressions with intersection and complement, stepped a UTF-8 byte at a time.

`term.after(byte)` is the Brzozowski derivative: the term for what may follow. Equal terms are one
object and remember their derivatives, so the automaton is built only where text goes.
Build terms with the functions at the end, which simplify and share them.
"""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, reduce
from operator import itemgetter, or_
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from constrained_gen.automata.regular import charsets
from constrained_gen.automata.regular.charsets import Ranges
from constrained_gen.concurrency import cached_property, checkpoint

T = TypeVar("T")
_FEW_WORDS = 64
# Code points, the high bits of their first byte, and how many bytes follow it.
_UTF8 = (
    ((0, 0x7F), 0, 0),
    ((0x80, 0x7FF), 0xC0, 1),
    ((0x800, 0xFFFF), 0xE0, 2),
    ((0x10000, 0x10FFFF), 0xF0, 3),
)


class Term:
    """A subclass with an automaton of its own may define `find()`, for its shortest match."""

    nullable = False  # whether it matches the empty text
    least = 0  # no match has fewer bytes
    simple = True  # whether it is free of intersections, so that `least` is exact
    # These are not memoized in the usual way, as work on one term also finds them for others.
    shortest_match: bytes | None = None
    was_searched = False  # whether `shortest_match` is final, even if it is None
    is_exhausted = False  # whether a search has proven that it matches nothing
    prefix_free: bool | None = None  # None until it is known
    spells_words = False  # whether it is the JSON spellings of some literal texts

    def __init__(self, parts: tuple[Term, ...] = ()):
        self.parts = parts
        self._next: dict[int, Term] = {}

    def after(self, byte: int) -> Term:
        found = self._next.get(byte)
        if found is None:
            checkpoint()
            found = self._next[byte] = self._derive(byte)
        return found

    def after_text(self, data: bytes) -> Term:
        term = self
        for byte in data:
            term = term.after(byte)
        return term

    def matches(self, data: bytes) -> bool:
        return self.after_text(data).nullable

    @cached_property
    def heads(self) -> frozenset[int]:
        """Sets of possible first bytes, as bit masks. Bytes in the same sets step alike."""
        return frozenset().union(*(part.heads for part in self.parts))

    @property
    def inner(self) -> Sequence[Term]:
        """Its `parts`, or the terms that a leaf matches its bytes with."""
        return self.parts

    def _derive(self, byte: int) -> Term:
        return NOTHING


class Byte(Term):
    least = 1

    def __init__(self, mask: int):
        super().__init__()
        self.mask = mask
        self.heads = frozenset([mask])

    def _derive(self, byte: int) -> Term:
        return EMPTY if self.mask >> byte & 1 else NOTHING


class Chars(Term):
    def __init__(self, ranges: Ranges):
        super().__init__()
        self.ranges = ranges
        self.least = len(chr(ranges[0][0]).encode())

    @cached_property
    def encoded(self) -> Term:
        return alt(*(_utf8(charsets.common(self.ranges, (span,)), a, b) for span, a, b in _UTF8))

    @cached_property
    def heads(self) -> frozenset[int]:
        return self.encoded.heads

    @property
    def inner(self) -> Sequence[Term]:
        return [self.encoded]

    def _derive(self, byte: int) -> Term:
        return self.encoded.after(byte)


class Words(Term):
    """Any of some literal texts."""

    def __init__(self, texts: frozenset[bytes]):
        super().__init__()
        self.texts = texts
        self.nullable = b"" in texts
        self.least = min(map(len, texts))

    @cached_property
    def _tails(self) -> dict[int, list[bytes]]:
        tails: dict[int, list[bytes]] = {}
        for text in self.texts - {b""}:
            tails.setdefault(text[0], []).append(text[1:])
        return tails

    @cached_property
    def heads(self) -> frozenset[int]:
        return frozenset(1 << byte for byte in self._tails)

    def _derive(self, byte: int) -> Term:
        if len(self.texts) > _FEW_WORDS:
            return self._sorted.after(byte)
        return words(self._tails.get(byte, ()))

    @cached_property
    def _sorted(self) -> Term:
        return _Tails(sorted(self.texts), 0)


class _Tails(Term):
    """Many sorted texts, past the `depth` bytes that they share. A step copies none of them."""

    def __init__(self, texts: list[bytes], depth: int, least: int | None = None):
        super().__init__()
        self._texts, self._depth = texts, depth
        self.nullable = len(texts[0]) == depth
        self.least = min(map(len, texts)) - depth if least is None else least

    @cached_property
    def heads(self) -> frozenset[int]:
        found, index = [], int(self.nullable)
        while index < len(self._texts):
            found.append(self._texts[index][self._depth])
            index = self._range(found[-1]).stop
        return frozenset(1 << byte for byte in found)

    def find(self) -> bytes:
        return min(self._texts, key=len)[self._depth :]

    def _range(self, byte: int) -> slice:
        key, head = itemgetter(slice(self._depth, self._depth + 1)), bytes([byte])
        return slice(bisect_left(self._texts, head, key=key), bisect(self._texts, head, key=key))

    def _derive(self, byte: int) -> Term:
        texts, depth = self._texts[self._range(byte)], self._depth + 1
        if len(texts) <= _FEW_WORDS:
            return words(text[depth:] for text in texts)
        return _Tails(texts, depth, self.least - 1 if len(texts) == len(self._texts) else None)


class Cat(Term):
    def __init__(self, parts: tuple[Term, ...]):
        super().__init__(parts)
        self.nullable = all(part.nullable for part in parts)
        self.least = sum(part.least for part in parts)
        self.simple = all(part.simple for part in parts)

    @cached_property
    def _open(self) -> tuple[Term, ...]:
        """The parts that the next byte may belong to."""
        stop = next((i for i, part in enumerate(self.parts) if not part.nullable), len(self.parts))
        return self.parts[: stop + 1]

    @cached_property
    def heads(self) -> frozenset[int]:
        return frozenset().union(*(part.heads for part in self._open))

    def _derive(self, byte: int) -> Term:
        return alt(*(cat(p.after(byte), *self.parts[i + 1 :]) for i, p in enumerate(self._open)))


class Alt(Term):
    def __init__(self, parts: tuple[Term, ...]):
        super().__init__(parts)
        self.nullable = any(part.nullable for part in parts)
        self.least = min(part.least for part in parts)
        self.simple = all(part.simple for part in parts)

    def _derive(self, byte: int) -> Term:
        return alt(*(part.after(byte) for part in self.parts))


class Repeat(Term):
    def __init__(self, part: Term, low: int, high: int | None):
        super().__init__((part,))
        self.low, self.high = low, high
        self.nullable = low == 0
        self.least = low * part.least
        self.simple = part.simple

    def _derive(self, byte: int) -> Term:
        (part,) = self.parts
        if part.after(byte) is NOTHING:
            return NOTHING
        high = None if self.high is None else self.high - 1
        return cat(part.after(byte), repeat(part, max(0, self.low - 1), high))


class Both(Term):
    simple = False

    def __init__(self, parts: tuple[Term, ...]):
        super().__init__(parts)
        self.nullable = all(part.nullable for part in parts)
        self.least = max(part.least for part in parts)

    def _derive(self, byte: int) -> Term:
        return both(*(part.after(byte) for part in self.parts))


class Not(Term):
    """Any other bytes, so it is only of use inside `both`, beside a term for valid text."""

    simple = False

    def __init__(self, part: Term):
        super().__init__((part,))
        self.nullable = not part.nullable

    def _derive(self, byte: int) -> Term:
        return negate(self.parts[0].after(byte))


# Keys hold ids, not terms: a term keeps its parts alive, and the table must keep nothing alive.
_shared: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def shared(key: Hashable, kind: Callable[..., Term], *args: Any) -> Term:
    """`kind(*args)`, built once for as long as anything uses it."""
    found = _shared.get(key)
    if found is None:
        checkpoint()
        found = _shared[key] = kind(*args)
    return found


def _utf8(ranges: Ranges, mark: int, more: int) -> Term:
    """A class's UTF-8 bytes as a trie, so that a step looks at few of its hundreds of ranges."""
    ways = []
    for rest, heads in charsets.by_quotient(ranges, 64**more).items():
        mask = sum(1 << (mark | head) for head in heads)
        tail = _utf8(rest, 0x80, more - 1) if more else EMPTY
        ways.append(cat(one_byte(mask), tail))
    return alt(*ways)


def one_byte(mask: int) -> Term:
    return shared(("byte", mask), Byte, mask) if mask else NOTHING


def chars(ranges: Ranges) -> Term:
    ranges = charsets.common(ranges, charsets.EVERY)
    return shared(("chars", ranges), Chars, ranges) if ranges else NOTHING


def words(texts: Iterable[bytes]) -> Term:
    texts = frozenset(texts)
    return shared(texts, Words, texts) if texts else NOTHING


def literal(text: str) -> Term:
    return words([text.encode()])


def cat(*terms: Term) -> Term:
    parts: list[Term] = []
    for term in terms:
        if term is NOTHING:
            return NOTHING
        if term is not EMPTY:
            parts += term.parts if isinstance(term, Cat) else (term,)
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    return shared(("cat", *map(id, parts)), Cat, tuple(parts))


def alt(*terms: Term) -> Term:
    parts = _distinct(terms, Alt, NOTHING)
    literals = [part for part in parts if isinstance(part, Words)]
    if len(literals) > 1:
        merged = words(text for part in literals for text in part.texts)
        parts = (merged, *(part for part in parts if not isinstance(part, Words)))
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    return shared(("alt", frozenset(map(id, parts))), Alt, parts)


def repeat(term: Term, low: int = 0, high: int | None = None) -> Term:
    if high is not None and high < low:
        return NOTHING
    low = 0 if term.nullable else low
    if high == 0 or term is EMPTY or term is NOTHING:
        return NOTHING if low else EMPTY
    if high == 1 and (low == 1 or term.nullable):
        return term
    return shared(("repeat", id(term), low, high), Repeat, term, low, high)


def optional(term: Term) -> Term:
    return repeat(term, 0, 1)


def both(*terms: Term) -> Term:
    parts = _distinct(terms, Both, _ANY_BYTES)
    if NOTHING in parts:
        return NOTHING
    if EMPTY in parts:
        return EMPTY if all(part.nullable for part in parts) else NOTHING
    if len(parts) < 2:
        return parts[0] if parts else _ANY_BYTES
    return shared(("both", frozenset(map(id, parts))), Both, parts)


def negate(term: Term) -> Term:
    return term.parts[0] if isinstance(term, Not) else shared(("not", id(term)), Not, term)


def _distinct(terms: Iterable[Term], kind: type[Term], neutral: Term) -> tuple[Term, ...]:
    flat = (part for term in terms for part in (term.parts if isinstance(term, kind) else (term,)))
    return tuple(part for part in dict.fromkeys(flat) if part is not neutral)


def first_bytes(term: Term) -> int:
    return reduce(or_, term.heads, 0)


def breadth_first(start: T, following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`start` and all that can be reached from it, each as soon as it is found."""
    queue, seen = [start], {start}
    yield start
    for one in queue:
        for other in following(one):
            if other not in seen:
                seen.add(other)
                queue.append(other)
                yield other


def byte_sets(term: Term) -> frozenset[int]:
    """As `Term.heads`, but for every byte of a match and not only the first."""
    terms = list(breadth_first(term, lambda one: one.inner))
    text = b"".join(text for one in terms if isinstance(one, Words) for text in one.texts)
    masks = (one.mask for one in terms if isinstance(one, Byte))
    return frozenset([*masks, *(1 << byte for byte in set(text))])


def rebuild(term: Term, leaf: Callable[[Term], Term]) -> Term:
    """`term` with each of its `Chars` and `Words` replaced."""

    @cache
    def visit(node: Term) -> Term:
        parts = [visit(part) for part in node.parts]
        if isinstance(node, Repeat):
            return repeat(parts[0], node.low, node.high)
        if parts:
            return _BUILDERS[type(node)](*parts)
        return node if node is NOTHING else leaf(node)

    return visit(term)


_BUILDERS: dict[type, Callable[..., Term]] = {Cat: cat, Alt: alt, Both: both, Not: negate}

NOTHING = Term()
EMPTY = words([b""])
_ANY_BYTES = negate(NOTHING)
ANY_CHAR = chars(charsets.EVERY)
ANY_TEXT = repeat(ANY_CHAR)
