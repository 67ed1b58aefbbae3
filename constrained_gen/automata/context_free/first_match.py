"""A regex as `re.match` reads it: of all its matches at one point, only the preferred one counts.

So `".*?"` ends at the first closing quote, and `a+` may not end before another `a`. The automaton
is a Pike VM: its threads are in order of preference, and a match drops those after it.
"""

from __future__ import annotations

import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from constrained_gen.automata.context_free.longest_match import LongestMatch, longest_match
from constrained_gen.automata.regular import charsets, dialects
from constrained_gen.automata.regular.charsets import EVERY, Ranges
from constrained_gen.automata.regular.patterns import PatternError
from constrained_gen.automata.regular.shortest import byte_classes
from constrained_gen.automata.regular.terms import (
    EMPTY,
    NOTHING,
    Alt,
    Cat,
    Repeat,
    Term,
    alt,
    cat,
    chars,
    repeat,
)

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_HIDDEN_STATES = 300


class _Branch(NamedTuple):
    ways: tuple[tuple[_Item, ...], ...]


class _Loop(NamedTuple):
    body: tuple[_Item, ...]
    low: int
    high: int | None
    greedy: bool


_Item = Term | _Branch | _Loop  # a term is one character, or the rest of one


class _Thread:
    """An item and what follows it. Equal threads of a pattern are one object."""

    def __init__(self, item: _Item, rest: _Thread | None):
        self.item, self.rest = item, rest
        self.least: int = _least([item]) + (rest.least if rest else 0)


class _Pattern:
    def __init__(self, items: Sequence[_Item]):
        self.items = items
        self._threads: dict[tuple[_Item, _Thread | None], _Thread] = {}
        self._states: dict[tuple[tuple[_Thread, ...], bool], FirstMatch] = {}

    def thread(self, items: Sequence[_Item], rest: _Thread | None) -> _Thread | None:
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
            if isinstance(item, Term):
                ready.append(thread)
            elif isinstance(item, _Branch):
                stack += [self.thread(way, rest) for way in reversed(item.ways)]
            elif item.high == 0:
                stack.append(rest)
            else:
                high = None if item.high is None else item.high - 1
                again = _Loop(item.body, max(0, item.low - 1), high, item.greedy)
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
        super().__init__()
        self.pattern, self._threads, self.nullable = pattern, threads, matched
        self.least = 0 if matched else min(thread.least for thread in threads)

    @cached_property
    def longer(self) -> Term:
        return self.pattern.of(self._threads, matched=False)

    @cached_property
    def heads(self) -> frozenset[int]:
        return frozenset().union(*(term.heads for term, _ in self._steps))

    @cached_property
    def _steps(self) -> list[tuple[Term, _Thread | None]]:
        return [(one.item, one.rest) for one in self._threads if isinstance(one.item, Term)]

    def within(self, length: int) -> Term:
        threads = []
        for thread in self._threads:
            items: list[_Item] = []
            link: _Thread | None = thread
            while link:
                item, link = link.item, link.rest
                if isinstance(item, _Loop) and (counts := _counts(item.low, item.high, length)):
                    item = item._replace(low=counts[0], high=counts[1])
                items.append(item)
            threads.append(self.pattern.thread(items, None))
        return self.pattern.of(tuple(dict.fromkeys(filter(None, threads))), self.nullable)

    @property
    def inner(self) -> Sequence[Term]:
        return [item for item in self.items if isinstance(item, Term)]

    @property
    def items(self) -> list[_Item]:
        """All of its pattern's, at any depth."""
        items = list(self.pattern.items)
        for item in items:
            if not isinstance(item, Term):
                items += item.body if isinstance(item, _Loop) else itertools.chain(*item.ways)
        return items

    def _derive(self, byte: int) -> Term:
        moved = ((term.after(byte), rest) for term, rest in self._steps)
        thread = self.pattern.thread
        return self.pattern.state([thread([t], rest) for t, rest in moved if t is not NOTHING])


def longer_matches(term: Term) -> Term:
    """What must not follow, if a terminal ends in this state."""
    return term.longer if isinstance(term, FirstMatch | LongestMatch) else NOTHING


def hidden_match(term: Term) -> str | None:
    """A text that a later alternative would match, but for an earlier one: `ab` for `a|ab`.

    Lazy repeats hide texts on purpose, so their patterns give None. The search is bounded.
    """
    if not isinstance(term, FirstMatch):
        return None
    items = term.items
    if not any(isinstance(item, _Branch) for item in items) or any(
        isinstance(item, _Loop) and not item.greedy for item in items
    ):
        return None
    queue: list[tuple[bytes, Term, Term]] = [(b"", _any_match(term.pattern.items), term)]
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


def _any_match(items: Iterable[_Item]) -> Term:
    parts = []
    for item in items:
        if isinstance(item, _Branch):
            item = alt(*map(_any_match, item.ways))
        elif isinstance(item, _Loop):
            item = repeat(_any_match(item.body), item.low, item.high)
        parts.append(item)
    return cat(*parts)


def within(term: Term, length: int) -> Term:
    """A term that reads the next `length` bytes alike. It counts no repeat further than that."""
    if (key := f"within {length}") not in term.notes:
        found = term
        if isinstance(term, FirstMatch):
            found = term.within(length)
        elif isinstance(term, LongestMatch):
            found = longest_match((one, within(part, length)) for one, part in term.entries)
        elif isinstance(term, Repeat) and (counts := _counts(term.low, term.high, length)):
            found = repeat(term.parts[0], *counts)
        elif isinstance(term, Cat | Alt):
            found = (cat if isinstance(term, Cat) else alt)(
                *(within(p, length) for p in term.parts)
            )
        term.notes[key] = found
    result: Term = term.notes[key]
    return result


def _counts(low: int, high: int | None, length: int) -> tuple[int, None] | None:
    is_long = (low if high is None else high) > length + 1
    return (min(low, length + 1), None) if is_long else None


class RegexReader:
    """Reads the regexes of one grammar. Classes such as `\\w` hold what they hold in Python."""

    def __init__(self) -> None:
        self._categories: dict[str, Ranges] = {}

    def read(self, regex: str) -> Term:
        """Raises `PatternError` for what is not regular, or means something else to Rust."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # Python warns of Rust's nested classes
                tree = _parser.parse(regex)
        except (re.error, FutureWarning, DeprecationWarning, OverflowError) as error:
            raise PatternError(str(error)) from None
        pattern = _Pattern(self._items(tree, tree.state.flags))
        return pattern.state([pattern.thread(pattern.items, None)])

    def _items(self, tree: Iterable[Any], flags: int) -> tuple[_Item, ...]:
        items: list[_Item] = []
        for op, value in tree:
            if op.name == "SUBPATTERN":
                items += self._items(value[3], (flags | value[1]) & ~value[2])
            elif op.name == "BRANCH":
                items.append(_Branch(tuple(self._items(way, flags) for way in value[1])))
            elif op.name in ("MAX_REPEAT", "MIN_REPEAT"):
                low, high, body = value[0], value[1], self._items(value[2], flags)
                high = None if high == _parser.MAXREPEAT else high
                items.append(_Loop(body, low, high, greedy=op.name == "MAX_REPEAT"))
            elif op.name == "ANY":
                items.append(chars(EVERY if flags & re.DOTALL else dialects.dot(wide=True)))
            elif op.name in ("LITERAL", "NOT_LITERAL", "IN"):
                members = value if op.name == "IN" else [(_parser.LITERAL, value)]
                ranges = self._ranges(members, flags)
                negated = op.name == "NOT_LITERAL" or members[0][0].name == "NEGATE"
                items.append(chars(charsets.minus(EVERY, ranges) if negated else ranges))
            else:
                raise PatternError("it has an anchor, a lookaround or a backreference")
        return tuple(items)

    def _ranges(self, members: list[Any], flags: int) -> Ranges:
        kinds = ("LITERAL", "RANGE")
        listed = charsets.union(
            value if op.name == "RANGE" else (value, value)
            for op, value in members
            if op.name in kinds
        )
        if flags & re.IGNORECASE:
            listed = dialects.fold_case(listed, True, bool(flags & re.ASCII))
        names = [value.name for op, value in members if op.name == "CATEGORY"]
        return charsets.union([*listed, *(s for n in names for s in self._category(n, flags))])

    def _category(self, name: str, flags: int) -> Ranges:
        letter = name.split("_")[-1][0]
        regex = (
            "(?a)" * bool(flags & re.ASCII) + f"\\{letter if 'NOT' in name else letter.lower()}+"
        )
        if regex not in self._categories:
            every = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
            self._categories[regex] = tuple(
                (m.start(), m.end() - 1) for m in re.finditer(regex, every)
            )
        return self._categories[regex]


def _least(items: Iterable[_Item]) -> int:
    total = 0
    for item in items:
        if isinstance(item, Term):
            total += item.least
        elif isinstance(item, _Branch):
            total += min(map(_least, item.ways))
        elif item.low:
            total += item.low * _least(item.body)
    return total
