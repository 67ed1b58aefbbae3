"""Where a terminal ends, for the `lark` package and for llguidance.

Lark uses `re.match`: of all matches at one point, only the preferred one counts. So `".*?"` ends at
the first closing quote, and `a+` may not end before another `a`. `FirstMatch` is a Pike VM for
that: its threads are in order of preference, and a match drops those after it.

llguidance reads terminals side by side, for as long as any takes the next byte: `LongestMatch`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from constrained_gen.automata.memo import memoized_by_key
from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.patterns import Choice, Item, Loop, lark_items, term_of, walk
from constrained_gen.automata.regular.shortest import byte_classes, shortest
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term
from constrained_gen.concurrency import cached_property

_HIDDEN_STATES = 300


class _Thread:
    """An item and what follows it. Equal threads of a pattern are one object."""

    def __init__(self, item: Item, rest: _Thread | None):
        self.item, self.rest = item, rest
        self.least: int = _least([item]) + (rest.least if rest else 0)


class _Pattern:
    def __init__(self, items: Sequence[Item]):
        self.items = items
        self._threads: dict[tuple[Item, _Thread | None], _Thread] = {}
        self._states: dict[tuple[tuple[_Thread, ...], bool], FirstMatch] = {}

    def thread(self, items: Sequence[Item], rest: _Thread | None) -> _Thread | None:
        for item in reversed(items):
            if item is not EMPTY:
                key = item, rest
                rest = self._threads.get(key) or self._threads.setdefault(key, _Thread(*key))
        return rest

    def state(self, starts: Sequence[_Thread | None]) -> Term:
        """Follows branches and loops up to the next character of each thread. None is a match."""
        ready: list[_Thread] = []
        seen, stack = set(), list(reversed(starts))
        while stack and (thread := stack.pop()) is not None:
            item, rest = thread.item, thread.rest
            if thread in seen or item is NOTHING:
                continue
            seen.add(thread)
            if isinstance(item, Choice):
                stack += [self.thread(way, rest) for way in reversed(item.ways)]
            elif not isinstance(item, Loop):
                ready.append(thread)
            elif item.high == 0:
                stack.append(rest)
            else:
                high = None if item.high is None else item.high - 1
                again = Loop(item.body, max(0, item.low - 1), high, item.greedy)
                more = self.thread([*item.body, again], rest)
                stack += [more] if item.low else [rest, more] if item.greedy else [more, rest]
        return self.of(tuple(ready), matched=bool(starts) and thread is None)

    def of(self, threads: tuple[_Thread, ...], matched: bool) -> Term:
        if not threads:
            return EMPTY if matched else NOTHING
        key = threads, matched
        return self._states.get(key) or self._states.setdefault(key, FirstMatch(self, *key))


class FirstMatch(Term):
    """Where it is `nullable`, the match ends only if the text does not go on to one of `longer`."""

    simple = False

    def __init__(self, pattern: _Pattern, threads: tuple[_Thread, ...], matched: bool):
        super().__init__(tuple(one.item for one in threads if isinstance(one.item, Term)))
        self.pattern, self._threads, self.nullable = pattern, threads, matched
        self.least = 0 if matched else min(thread.least for thread in threads)

    @cached_property
    def longer(self) -> Term:
        return self.pattern.of(self._threads, matched=False)

    def within(self, length: int) -> Term:
        threads = []
        for thread in self._threads:
            items: list[Item] = []
            link: _Thread | None = thread
            while link:
                item, link = link.item, link.rest
                if isinstance(item, Loop) and (counts := _counts(item.low, item.high, length)):
                    item = item._replace(low=counts[0], high=counts[1])
                items.append(item)
            threads.append(self.pattern.thread(items, None))
        return self.pattern.of(tuple(dict.fromkeys(filter(None, threads))), self.nullable)

    @property
    def inner(self) -> Sequence[Term]:
        return [item for item in walk(self.pattern.items) if isinstance(item, Term)]

    def _derive(self, byte: int) -> Term:
        moved = zip([part.after(byte) for part in self.parts], self._threads, strict=True)
        thread = self.pattern.thread
        return self.pattern.state([thread([t], one.rest) for t, one in moved if t is not NOTHING])


def first_match(regex: str) -> Term:
    """The term for a regex of Lark's. Raises `PatternError` where `lark_items` does."""
    pattern = _Pattern(lark_items(regex))
    return pattern.state([pattern.thread(pattern.items, None)])


def hidden_match(term: Term) -> str | None:
    """A text that a later alternative would match, but for an earlier one: `ab` for `a|ab`.

    Lazy repeats hide texts on purpose, so their patterns give None. The search is bounded.
    """
    if not isinstance(term, FirstMatch):
        return None
    items = list(walk(term.pattern.items))
    is_lazy = any(isinstance(item, Loop) and not item.greedy for item in items)
    if is_lazy or not any(isinstance(item, Choice) for item in items):
        return None
    queue: list[tuple[bytes, Term, Term]] = [(b"", term_of(term.pattern.items), term)]
    seen = set[tuple[Term, Term]]()
    for text, every, first in itertools.islice(queue, _HIDDEN_STATES):
        if every.nullable and not first.nullable:
            return text.decode()
        for group in byte_classes(every.heads | first.heads):
            after = every.after(group[0]), first.after(group[0])
            if after[0] is not NOTHING and after not in seen:
                seen.add(after)
                queue.append((text + group[:1], *after))
    return None


@memoized_by_key
def within(term: Term, length: int) -> Term:
    """A term that reads the next `length` bytes alike. It counts no repeat further than that."""
    if isinstance(term, FirstMatch):
        return term.within(length)
    if isinstance(term, LongestMatch):
        return longest_match((one, within(part, length)) for one, part in term.entries)
    if isinstance(term, terms.Repeat) and (counts := _counts(term.low, term.high, length)):
        return terms.repeat(term.parts[0], *counts)
    if isinstance(term, terms.Cat | terms.Alt):
        parts = (within(part, length) for part in term.parts)
        return terms.cat(*parts) if isinstance(term, terms.Cat) else terms.alt(*parts)
    return term


def _counts(low: int, high: int | None, length: int) -> tuple[int, None] | None:
    is_long = (low if high is None else high) > length + 1
    return (min(low, length + 1), None) if is_long else None


def _least(items: Iterable[Item]) -> int:
    total = 0
    for item in items:
        if isinstance(item, Term):
            total += item.least
        elif isinstance(item, Choice):
            total += min(map(_least, item.ways))
        elif isinstance(item, Loop) and item.low:
            total += item.low * _least(item.body)
    return total


class LongestMatch(Term):
    simple = False

    def __init__(self, entries: list[tuple[int, Term]]):
        """Each terminal that fits so far, and what may follow in it."""
        super().__init__(tuple(term for _, term in entries))
        self.entries = entries
        self.matched = tuple(terminal for terminal, term in entries if term.nullable)
        self.nullable, self.least = bool(self.matched), min(term.least for term in self.parts)

    @cached_property
    def longer(self) -> Term:
        """It never backtracks, so one more byte rules out an end here."""
        return terms.one_byte(terms.first_bytes(self))

    def find(self) -> bytes | None:
        return shortest(terms.alt(*self.parts))

    def _derive(self, byte: int) -> Term:
        return longest_match((terminal, term.after(byte)) for terminal, term in self.entries)


def longest_match(entries: Iterable[tuple[int, Term]]) -> Term:
    alive = [entry for entry in entries if entry[1] is not NOTHING]
    key = "longest", *((terminal, id(term)) for terminal, term in alive)
    return terms.shared(key, LongestMatch, alive) if alive else NOTHING
