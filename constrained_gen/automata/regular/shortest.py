"""The shortest text that a term matches; for intersections, a short one."""

from __future__ import annotations

import functools
import heapq
import itertools
import string
from collections.abc import Iterable

from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.numbers import Multiple
from constrained_gen.automata.regular.terms import NOTHING, Alt, Cat, Chars, Repeat, Term, cat
from constrained_gen.limits import DIGITS

# Among equally short texts: those that look harmless, and that every tokenizer can spell.
_FILLER = (string.ascii_lowercase + string.digits + string.ascii_uppercase + "_-. ").encode()
PREFERENCE = bytes(dict.fromkeys([*_FILLER, *range(0x21, 0x7F), *b"\n\t", *range(256)]))
_RANK = bytes(PREFERENCE.index(byte) for byte in range(256))
_BITS = bytes.maketrans(b"01", b"\0\1")

_SEARCH_STEPS = 1500
_UNIT_STATES = 98
_SHORT_RUN = 4


def shortest(term: Term) -> bytes | None:
    """None if the term matches nothing, or if a bounded search finds no match."""
    if not term.was_searched:
        term.shortest_match, term.was_searched = _find(term), True
    return term.shortest_match


def shortest_after(term: Term, texts: Iterable[bytes]) -> list[bytes | None]:
    """`shortest` of what may follow each text."""
    if isinstance(term, Multiple):
        return [term.find(text) for text in texts]
    return [shortest(term.after_text(text)) for text in texts]


def without_maximum(term: Term) -> Term:
    """`term` with no limit on a run of characters at its start, if that changes no `shortest`."""
    parts = term.parts if isinstance(term, Cat) else (term,)
    run = parts[0]
    if hasattr(run, "unbounded"):
        return cat(run.unbounded(), *parts[1:]) if parts[1:] == (terms.literal('"'),) else term
    if not isinstance(run, Repeat) or run.high is None or run.high - run.low < _SHORT_RUN:
        return term
    unit, rest = run.parts[0], cat(*parts[1:])
    if isinstance(unit, Chars) and unit.ranges[-1][1] <= ord("9") and run.high <= DIGITS:
        return term  # the digits of a number have few states, which all numbers share
    # Every byte must have one reading: within a unit, or the start of what follows the run.
    if not is_prefix_free(unit) or any(a & b for a in unit.heads for b in rest.heads):
        return term
    return cat(terms.repeat(unit, run.low), rest)


def is_prefix_free(unit: Term) -> bool:
    """Whether a bounded search proves that no match is the start of another."""
    if unit.prefix_free is None:
        rests = terms.breadth_first(unit, lambda term: derivatives(term) - {NOTHING, terms.EMPTY})
        is_proven = (count < _UNIT_STATES and not rest.nullable for count, rest in enumerate(rests))
        unit.prefix_free = isinstance(unit, Chars) or all(is_proven)
    return unit.prefix_free


def derivatives(term: Term) -> set[Term]:
    """The terms that one byte leads to."""
    return {term.after(group[0]) for group in byte_classes(term.heads)}


def is_empty(term: Term) -> bool:
    """Whether the term is proven to match nothing."""
    if term.simple:
        return term is NOTHING
    if isinstance(term, Cat):
        return any(map(is_empty, term.parts))
    if isinstance(term, Alt):
        return all(map(is_empty, term.parts))
    return shortest(term) is None and term.is_exhausted


def byte_classes(heads: frozenset[int]) -> tuple[bytes, ...]:
    """The bytes in `heads`, grouped by the sets that they are in, the preferred first."""
    singles = 0  # most heads are one byte, which needs no splitting
    classes: list[int] = []  # as bit masks
    for head in heads:
        if head & (head - 1) == 0:
            singles |= head
            continue
        split: list[int] = []
        for known in classes:
            split += known & head, known & ~head
            head &= ~known
        classes = [mask for mask in (*split, head) if mask]
    groups = [_members(mask & ~singles) for mask in classes if mask & ~singles]
    groups += [bytes([byte]) for byte in _members(singles)]
    return tuple(sorted(groups, key=lambda group: _RANK[group[0]]))


def _members(mask: int) -> bytes:
    bits = f"{mask:0256b}".encode()[::-1].translate(_BITS)
    return bytes(itertools.compress(PREFERENCE, PREFERENCE.translate(bits)))


def _find(term: Term) -> bytes | None:
    if term.nullable:
        return b""
    if term is NOTHING:
        return None
    if isinstance(term, terms.Words):
        return _best(term.texts)
    if isinstance(term, terms.Byte):
        return byte_classes(term.heads)[0][:1]
    if isinstance(term, Chars):
        return shortest(term.encoded)
    if isinstance(term, Alt):
        parts = (p for p in term.parts if not term.simple or p.least == term.least)
        return _best(map(shortest, parts))
    if isinstance(term, Cat | Repeat):
        found = list(map(shortest, term.parts))  # a comprehension would add a frame at each level
        texts = [text for text in found if text is not None]
        times = term.low if isinstance(term, Repeat) else 1
        return b"".join(texts) * times if len(texts) == len(term.parts) else None
    return term.find() if hasattr(term, "find") else _search(term)


def _best(texts: Iterable[bytes | None]) -> bytes | None:
    found = (text for text in texts if text is not None)
    return min(found, key=lambda text: (len(text), text.translate(_RANK)), default=None)


def _search(start: Term) -> bytes | None:
    """Best-first over derivatives. Each term on the path keeps its part of the answer."""
    order, classes = itertools.count(), functools.cache(byte_classes)
    queue = [(0, 0, next(order), start, False)]
    came_from: dict[Term, tuple[Term, int] | None] = {start: None}
    for _ in range(_SEARCH_STEPS + 4 * start.least):
        if not queue:
            for term in came_from:
                term.was_searched = term.is_exhausted = True
            return None
        cost, depth, _, term, beyond_ascii = heapq.heappop(queue)
        text = b"" if term.nullable else term.shortest_match
        if text is not None:
            while (step := came_from[term]) is not None:
                term, byte = step
                text = bytes([byte]) + text
                # On long paths, keeping every suffix would take quadratic memory.
                if len(text) < 512 or len(text) % 64 == 0:
                    term.shortest_match, term.was_searched = text, True
            return text
        groups = classes(term.heads)
        in_ascii = [group[0] for group in groups if group[0] < 0x80]
        others = [group[0] for group in groups if group[0] >= 0x80]
        # Other characters are rarely needed and costly to step through, so they wait.
        if in_ascii and others and not beyond_ascii:
            heapq.heappush(queue, (cost + 12, depth, next(order), term, True))
        for byte in others if beyond_ascii or not in_ascii else in_ascii:
            after = term.after(byte)
            if after is not NOTHING and after not in came_from and not after.is_exhausted:
                came_from[after] = term, byte
                # Among equals the deepest goes first, hence the negative depth.
                entry = 1 - depth + _ahead(after), depth - 1, next(order), after, False
                heapq.heappush(queue, entry)
    return None


def _ahead(term: Term) -> int:
    """The bytes still needed. Summing overestimates, and so favours progress on every part."""
    if term.shortest_match is not None:
        return len(term.shortest_match)
    return sum(part.least for part in term.parts) if isinstance(term, terms.Both) else term.least
