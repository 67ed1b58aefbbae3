"""A context-free grammar in BNF, over terminals that are regular."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import Term, alt
from constrained_gen.errors import ConstraintError

Symbol = int  # a nonterminal from 0 up, or `~index` for a terminal
Arguments = tuple[tuple[Symbol, ...], ...]
K = TypeVar("K")
V = TypeVar("V")
START = 0
REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}  # the least and the most times
_MOST_SYMBOLS = 500_000  # in all rules, once repeats are written out
_LONGEST_LOOP = 8  # symbols, for `repeating_items`; so that its time is linear
_LONG_REPEAT = 10_000


class Terminal(NamedTuple):
    name: str
    term: Term  # an empty match does not count: the rules say where the terminal is optional


class Nonterminal(NamedTuple):
    rule: str  # the name of the rule in which it was written
    repeat: Symbol | None = None  # if it stands for up to n of something: the symbol for up to 1


class Production(NamedTuple):
    symbol: Symbol
    body: tuple[Symbol, ...]


class RuleBuilder:
    """Turns groups and repeats into productions."""

    def __init__(self, start: str) -> None:
        self.rule = start  # the one that is being read
        self.nonterminals = [Nonterminal(start)]
        self.terminals: list[Terminal] = []
        self.productions: list[Production] = []
        self.ignored: list[Symbol] = []
        self.joint: Symbol | None = None
        self._size = 0
        self._symbols: dict[Term, Symbol] = {}
        self._named: dict[tuple[str, Arguments], Symbol] = {(start, ()): START}
        self.referenced = list(self._named)

    def reference(self, name: str, arguments: Arguments = ()) -> list[Symbol]:
        """The symbol of a rule, or of a template with these arguments."""
        if (key := (name, arguments)) not in self._named:
            self._named[key] = self.nonterminal(name)
            self.referenced.append(key)
        return [self._named[key]]

    def undefined(self) -> Iterator[tuple[Symbol, str, Arguments]]:
        """The start rule, and then each that is referenced while the caller defines them."""
        for name, arguments in self.referenced:
            self.rule = name
            yield self._named[name, arguments], name, arguments

    def nonterminal(self, rule: str | None = None, repeat: Symbol | None = None) -> Symbol:
        self.nonterminals.append(Nonterminal(rule or self.rule, repeat))
        return len(self.nonterminals) - 1

    def define(self, symbol: Symbol, ways: Sequence[Sequence[Symbol]]) -> Symbol:
        self._grow(sum(1 + len(way) for way in ways))
        self.productions += [Production(symbol, way) for way in dict.fromkeys(map(tuple, ways))]
        return symbol

    def choice(self, ways: Sequence[Sequence[Symbol]]) -> list[Symbol]:
        return list(ways[0]) if len(ways) == 1 else [self.define(self.nonterminal(), ways)]

    def repeat(self, body: list[Symbol], low: int, high: int | None) -> list[Symbol]:
        self._grow(len(body) * low)
        if high is None:
            loop = self.nonterminal()
            return [*body * (low - 1), self.define(loop, [body if low else [], [loop, *body]])]
        return body * low + self._up_to(body, high - low)

    def _up_to(self, body: list[Symbol], times: int) -> list[Symbol]:
        if times > _LONG_REPEAT:  # as pairs, and what is left over
            pair = self.define(self.nonterminal(), [body * 2])
            odd = self._up_to([pair], (times - 1) // 2) + self._up_to(body, 1)
            return odd if times % 2 else self.choice([[], body + odd])
        rest: list[Symbol] = []
        first = len(self.nonterminals) if times > 1 else None
        for _ in range(times):
            rest = [self.define(self.nonterminal(repeat=first), [[], body + rest])]
        return rest

    def terminal(self, name: str, term: Term) -> list[Symbol]:
        if term not in self._symbols:
            self.terminals.append(Terminal(name, term))
            symbol = ~(len(self.terminals) - 1)
            self._symbols[term] = self.choice([[], [symbol]])[0] if term.nullable else symbol
        return [self._symbols[term]]

    def ignore(self, name: str, term: Term) -> None:
        """Adds a terminal that may come before and after every other, as with `%ignore`."""
        self.terminals.append(Terminal(name, term))
        self.ignored.append(~(len(self.terminals) - 1))

    def join_terminals(self) -> None:
        """Has the terminals read as llguidance's lexer does: as one `LongestMatch` at a time."""
        self.terminals.append(Terminal("", alt(*(term for _, term in self.terminals))))
        self.joint = ~(len(self.terminals) - 1)

    def rules(self) -> Rules:
        nonterminals = [*self.nonterminals, self.nonterminals[START]]
        return Rules(self.productions, nonterminals, self.terminals, self.ignored, self.joint)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _MOST_SYMBOLS:
            raise ConstraintError(
                f"The grammar has over {_MOST_SYMBOLS:,} symbols, once its repeats are written "
                "out. Lower their counts, or move them into terminals."
            )


@dataclass(eq=False, repr=False)
class Rules:
    """An item is a production with a dot in it. The items of a production are consecutive.

    Item 0 expects the start symbol, for the last nonterminal, which has no other use.
    """

    productions: list[Production]  # those that have no text are dropped
    nonterminals: list[Nonterminal]
    terminals: list[Terminal]
    ignored: list[Symbol]
    joint: Symbol | None  # the terminal that stands for all, if they are read side by side

    def __post_init__(self) -> None:
        productions, nonterminals = self.productions, self.nonterminals
        self.length: dict[Symbol, int] = {}  # of its shortest text, for those that have any
        self.shortest_body: dict[Symbol, tuple[Symbol, ...]] = {}
        self._measure(productions)
        if START not in self.length:
            raise ConstraintError(
                "The grammar has no text. Check that every rule has a way to end."
            )
        self.productions = [
            one for one in productions if all(map(self.length.__contains__, one.body))
        ]
        self.expected: list[Symbol | None] = []  # by item; None after the last
        self.defined: list[Symbol] = []  # by item: the symbol that its production is for
        self.remaining: list[int] = []  # by item: the length of the shortest text after the dot
        self.first_items: dict[Symbol, list[int]] = defaultdict(list)
        for symbol, body in [(len(nonterminals) - 1, (START,)), *self.productions]:
            self.first_items[symbol].append(len(self.expected))
            self.expected += [*body, None]
            self.defined += [symbol] * (len(body) + 1)
            lengths = [0]
            for part in reversed(body):
                lengths.append(lengths[-1] + self.length[part])
            self.remaining += reversed(lengths)
        # By item of a counted repeat: what it shares with the same item of the other counts.
        self.repeats = {
            item: (repeat, item - self.first_items[symbol][0])
            for item, symbol in enumerate(self.defined)
            if (repeat := nonterminals[symbol].repeat)
        }
        self.first = self._first_sets()
        self.follow = self._follow_sets()

    def term(self, terminal: Symbol) -> Term:
        return self.terminals[~terminal].term

    def is_nullable(self, symbol: Symbol) -> bool:
        return self.length[symbol] == 0

    def through_nullables(self, item: int) -> Iterator[tuple[int, Symbol]]:
        """The item and those that empty symbols lead to, each with what it expects."""
        while (symbol := self.expected[item]) is not None:
            yield item, symbol
            if self.length[symbol]:
                return
            item += 1

    def beginnings(self, symbol: Symbol) -> Iterator[tuple[int, Symbol]]:
        """As `through_nullables`, from the start of each production of the symbol."""
        for first in self.first_items[symbol]:
            yield from self.through_nullables(first)

    def repeating_items(self, symbol: Symbol) -> Iterator[int]:
        """Its items whose rest only repeats what its left recursion adds.

        In `s: s s | s s s`, that is so after each `s`, since two more are the same as one, twice.
        """
        firsts, expected = self.first_items[symbol], self.expected
        ends = [expected.index(None, first) for first in firsts]
        tails = {
            tuple(expected[first + 1 : end])
            for first, end in zip(firsts, ends, strict=True)
            if expected[first] == symbol and 1 < end - first <= _LONGEST_LOOP
        }
        sizes = set(map(len, tails))
        for first, end in zip(firsts, ends, strict=True):
            found = {end}
            for item in range(end - 1, first, -1):
                stops = (item + size for size in sizes if item + size in found)
                if any(tuple(expected[item:stop]) in tails for stop in stops):
                    found.add(item)
                    yield item

    def unwrapped(self, symbol: Symbol) -> Symbol:
        """The innermost nonterminal with the same texts, the empty one aside. It must have some."""
        while len(firsts := self.first_items[symbol]) <= 2:
            item, *others = (first for first in firsts if self.expected[first] is not None)
            inner = self.expected[item]
            if others or inner is None or inner < 0 or self.expected[item + 1] is not None:
                break
            symbol = inner
        return symbol

    def firsts_by_dot(self, body: Sequence[Symbol]) -> list[tuple[int, bool]]:
        """For each position in `body`: the terminals that may come next, and whether it may end."""
        found = [(0, True)]
        for symbol in reversed(body):
            after, may_end = found[-1] if self.is_nullable(symbol) else (0, False)
            found.append((self.first[symbol] | after, may_end))
        return found[::-1]

    def _measure(self, productions: list[Production]) -> None:
        """Finds each symbol's shortest text, by Knuth's generalisation of Dijkstra's algorithm."""
        uses, missing = defaultdict(list), [len(one.body) for one in productions]
        for index, production in enumerate(productions):
            for symbol in production.body:
                uses[symbol].append(index)
        queue = [(0, *production) for production in productions if not production.body]
        for index, (_, term) in enumerate(self.terminals):
            if (text := shortest(term)) is not None:
                queue.append((max(1, len(text)), ~index, ()))
        heapq.heapify(queue)
        while queue:
            length, symbol, body = heapq.heappop(queue)
            if symbol not in self.length:
                self.length[symbol], self.shortest_body[symbol] = length, body
                for index in uses[symbol]:
                    missing[index] -= 1
                    if not missing[index]:
                        total = sum(map(self.length.__getitem__, productions[index].body))
                        heapq.heappush(queue, (total, *productions[index]))

    def _first_sets(self) -> dict[Symbol, int]:
        """Sets of terminals are bit masks over their indices."""
        sets = {symbol: 1 << ~symbol if symbol < 0 else 0 for symbol in self.length}
        edges = defaultdict(list)
        for symbol, body in self.productions:
            for part in body:
                edges[part].append(symbol)
                if not self.is_nullable(part):
                    break
        return _spread(sets, edges)

    def _follow_sets(self) -> dict[Symbol, int]:
        sets, edges = dict.fromkeys(self.length, 0), defaultdict[Symbol, list[Symbol]](list)
        for symbol, body in self.productions:
            for part, (after, may_end) in zip(body, self.firsts_by_dot(body)[1:], strict=True):
                sets[part] |= after
                edges[symbol] += [part] * may_end
        return _spread(sets, edges)


def _spread(sets: dict[Symbol, int], edges: dict[Symbol, list[Symbol]]) -> dict[Symbol, int]:
    changed = set(sets)
    while changed:
        sources, changed = sorted(changed), set()
        for source in sources:
            for target in edges.get(source, ()):
                if sets[source] & ~sets[target]:
                    sets[target] |= sets[source]
                    changed.add(target)
    return sets


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    found: dict[K, list[V]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return found


def members(terminals: int) -> Iterator[Symbol]:
    while terminals:
        yield ~((terminals & -terminals).bit_length() - 1)
        terminals &= terminals - 1
