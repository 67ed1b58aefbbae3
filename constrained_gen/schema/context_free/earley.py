"""An Earley recogniser with no lexer of its own: it tries every expected terminal at every point.

Columns and states are immutable, and equal ones are one object that remembers its steps. So a loop
in the grammar comes back to the same state, and a rollback costs nothing.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from constrained_gen.schema import limits
from constrained_gen.schema.context_free.boundaries import Boundaries, banned_after, matches
from constrained_gen.schema.context_free.rules import START, Rules, Symbol
from constrained_gen.schema.regular.terms import EMPTY, NOTHING, Term

Entry = tuple[int, "Column"]  # an item, and the column in which its production began
Kernel = frozenset[Entry]
Lexeme = tuple[Symbol, Term, Term]  # a terminal, what may follow in it, and what is banned
_BEGIN = -1  # the item before the start symbol
_LONG_CHAIN = 64  # of completions; the parts of a longer one are remembered


class Parser:
    def __init__(self, rules: Rules, boundaries: Boundaries):
        self.rules, self.boundaries = rules, boundaries
        self._columns: dict[tuple[Kernel, bool], Column] = {}
        self._states: dict[frozenset[tuple[Lexeme, Column]], State] = {}
        self._predictions: dict[frozenset[Symbol], dict[Symbol, list[int]]] = {}
        self.root = Column(self, frozenset(), rules.is_nullable(START), is_root=True)
        self.start = State(self, {}, {NOTHING: self.root})
        self.size = 0  # grows with the memory that it holds

    def column(self, kernel: Kernel, accepting: bool) -> Column:
        if (key := (kernel, accepting)) not in self._columns:
            self.size += len(kernel)
            self._columns.setdefault(key, Column(self, *key))
        return self._columns[key]

    def merge(self, first: Column, second: Column) -> Column:
        """Two readings of one text. Kept apart, they could double with every terminal."""
        if first is second:
            return first
        return self.column(first.kernel | second.kernel, first.accepting or second.accepting)

    def state(self, lexemes: dict[Lexeme, Column]) -> State:
        if (key := frozenset(lexemes.items())) not in self._states:
            self.size += len(lexemes)
            ends: dict[Term, Column] = {}
            for (terminal, term, banned), column in lexemes.items():
                if term.nullable:
                    after, banned = column.after(terminal), banned_after(term, banned)
                    ends[banned] = self.merge(ends.get(banned, after), after)
            open_ones = {lexeme: one for lexeme, one in lexemes.items() if lexeme[1] is not EMPTY}
            self._states.setdefault(key, State(self, open_ones, ends))
        return self._states[key]

    def predictions(self, symbols: frozenset[Symbol]) -> dict[Symbol, list[int]]:
        """The items that begin where these nonterminals are expected, by what they expect."""
        if symbols not in self._predictions:
            rules, found = self.rules, defaultdict(list)
            queue, seen = list(symbols), set(symbols)
            for symbol in queue:
                for first in rules.first_items[symbol]:
                    for item, expected in self.through_nullables(first):
                        if expected is not None:
                            found[expected].append(item)
                            if expected >= 0 and expected not in seen:
                                seen.add(expected)
                                queue.append(expected)
            self.size += len(found)
            self._predictions[symbols] = dict(found)
        return self._predictions[symbols]

    def through_nullables(self, item: int) -> Iterator[tuple[int, Symbol | None]]:
        """The item and those that empty symbols lead to, each with what it expects."""
        expected, length = self.rules.expected, self.rules.length
        while (symbol := expected[item]) is not None and not length[symbol]:
            yield item, symbol
            item += 1
        yield item, symbol


class Column:
    """The items after some terminals. `kernel` has those that began earlier and are unfinished."""

    def __init__(self, parser: Parser, kernel: Kernel, accepting: bool, is_root: bool = False):
        self._parser, self.kernel, self.accepting = parser, kernel, accepting
        self._after: dict[Symbol, Column] = {}
        self._exits: dict[Symbol, tuple[int, int, Column]] | None = None
        if is_root:  # as an entry, so that it survives a merge
            self.kernel = frozenset([(_BEGIN, self)])

    @cached_property
    def terminals(self) -> list[Symbol]:
        """Those that may come next, with the ignored ones."""
        expected = dict.fromkeys([*self._waiting, *self._predicted, *self._parser.rules.ignored])
        return sorted((symbol for symbol in expected if symbol < 0), reverse=True)

    def after(self, symbol: Symbol) -> Column:
        """The column once `symbol` has been read, from here."""
        if symbol not in self._after:
            is_ignored = symbol in self._parser.rules.ignored
            self._after[symbol] = self if is_ignored else self._complete(symbol)
        return self._after[symbol]

    def rest(self, symbol: Symbol | None = None) -> Iterator[Symbol]:
        """The symbols of the shortest way to the end, from here or after `symbol`."""
        column = self if symbol is None else self.after(symbol)
        if column.accepting:
            return
        rules = self._parser.rules
        _, item, column = min(column._ways_out(column.kernel, 0), key=_by_length)
        if item == _BEGIN:
            yield START
        while item != _BEGIN:
            while (expected := rules.expected[item]) is not None:
                yield expected
                item += 1
            _, item, column = column._exit_table()[rules.defined[item]]

    @cached_property
    def _waiting(self) -> dict[Symbol, list[Entry]]:
        found, expected = defaultdict(list), self._parser.rules.expected
        for entry in self.kernel:
            found[START if entry[0] == _BEGIN else expected[entry[0]]].append(entry)
        return dict(found)  # type: ignore[arg-type]

    @cached_property
    def _predicted(self) -> dict[Symbol, list[int]]:
        return self._parser.predictions(frozenset(one for one in self._waiting if one >= 0))

    def _expecting(self, symbol: Symbol) -> list[Entry]:
        own = [(item, self) for item in self._predicted.get(symbol, ())]
        return own + self._waiting.get(symbol, [])

    def _complete(self, symbol: Symbol, remember: bool = True) -> Column:
        parser, defined = self._parser, self._parser.rules.defined
        kernel: set[Entry] = set()
        queue, seen, accepting = [(symbol, self)], {(symbol, self)}, False
        for done, column in queue:
            # Right recursion would otherwise walk back over the whole list for each item.
            if known := column._after.get(done):
                kernel |= known.kernel
                accepting |= known.accepting
                continue
            for before, origin in column._expecting(done):
                if before == _BEGIN:
                    accepting = True
                    continue
                for item, expected in parser.through_nullables(before + 1):
                    if expected is None:
                        if (key := (defined[item], origin)) not in seen:
                            seen.add(key)
                            queue.append(key)
                    elif (item, origin) in kernel:
                        break
                    else:
                        kernel.add((item, origin))
        if remember and len(queue) > _LONG_CHAIN:
            for done, column in queue[: 0 : -_LONG_CHAIN // 8]:
                if done not in column._after:
                    column._after[done] = column._complete(done, remember=False)
        return parser.column(frozenset(kernel), accepting)

    def _ways_out(self, entries: Iterable[Entry], step: int) -> Iterator[tuple[int, int, Column]]:
        """For each entry, with its dot moved by `step`: the bytes to the end, and the entry."""
        rules = self._parser.rules
        for item, origin in entries:
            if item == _BEGIN:
                yield 0 if step else rules.length[START], item, origin
            else:
                above = origin._exit_table()[rules.defined[item]][0]
                yield rules.remaining[item + step] + above, item + step, origin

    def _exit_table(self) -> dict[Symbol, tuple[int, int, Column]]:
        """By nonterminal that may begin here: the shortest way on, once it is complete."""
        stack = [self]  # earlier columns first, without recursion as deep as the text
        while self._exits is None:
            origins = (origin for item, origin in stack[-1].kernel if item != _BEGIN)
            if missing := {origin for origin in origins if origin._exits is None}:
                stack += missing
            elif (column := stack.pop())._exits is None:
                column._exits = column._find_exits()
        return self._exits

    def _find_exits(self) -> dict[Symbol, tuple[int, int, Column]]:
        rules, exits = self._parser.rules, {}
        queue = []
        for symbol, entries in self._waiting.items():
            if symbol >= 0:
                length, item, origin = min(self._ways_out(entries, 1), key=_by_length)
                queue.append((length, item, symbol, id(origin), origin))
        heapq.heapify(queue)
        while queue:
            length, item, symbol, _, origin = heapq.heappop(queue)
            if symbol not in exits:
                exits[symbol] = length, item, origin
                for first in rules.first_items[symbol]:
                    for inner, expected in self._parser.through_nullables(first):
                        if expected is not None and expected >= 0 and expected not in exits:
                            total = length + rules.remaining[inner + 1]
                            heapq.heappush(queue, (total, inner + 1, expected, id(self), self))
        self._parser.size += len(exits)
        return exits


def _by_length(way: tuple[int, int, Column]) -> tuple[int, int]:
    return way[:2]


class State:
    """Every way to read the text so far: terminals under way, and points where one has ended."""

    def __init__(self, parser: Parser, lexemes: dict[Lexeme, Column], ends: dict[Term, Column]):
        self.parser, self.lexemes, self.ends = parser, lexemes, ends
        self.accepting = any(column.accepting for column in ends.values())
        self._next: dict[int, State | None] = {}

    def after(self, byte: int) -> State | None:
        if byte not in self._next:
            found: dict[Lexeme, Column] = {}
            for (terminal, term, banned), column in self._all_lexemes():
                lexeme = terminal, term.after(byte), banned.after(byte)
                if lexeme[1] is not NOTHING and not lexeme[2].nullable:
                    found[lexeme] = self.parser.merge(found.get(lexeme, column), column)
            self._next[byte] = self.parser.state(found) if found else None
        return self._next[byte]

    @cached_property
    def completion(self) -> bytes | None:
        """A short ending; None where the shortest ones would run terminals together."""
        if self.accepting:
            return b""
        found = [self._spell(b"", banned, column.rest()) for banned, column in self.ends.items()]
        for (terminal, term, banned), column in self.lexemes.items():
            must_go_on = not term.nullable or None in found
            if must_go_on and (start := next(matches(term, banned), None)):
                found.append(self._spell(*start, column.rest(terminal)))
        return min((text for text in found if text is not None), key=_shortlex, default=None)

    def _all_lexemes(self) -> Iterator[tuple[Lexeme, Column]]:
        yield from self.lexemes.items()
        terminals = self.parser.rules.terminals
        for banned, column in self.ends.items():
            for terminal in column.terminals:
                yield (terminal, terminals[~terminal].term, banned), column

    def _spell(self, text: bytes, banned: Term, symbols: Iterable[Symbol]) -> bytes | None:
        rules, spell = self.parser.rules, self.parser.boundaries.spell
        found, stack = bytearray(text), [symbol for symbol in symbols if rules.length[symbol]][::-1]
        if sum(map(rules.length.__getitem__, stack)) > limits.SHORTEST_OUTPUT:
            return None
        while stack:
            if (symbol := stack.pop()) >= 0:
                stack += reversed(rules.shortest_body[symbol]) if rules.length[symbol] else ()
            elif spelt := spell(symbol, banned):
                found += spelt[0]
                banned = spelt[1]
            else:
                return None
        return bytes(found)


def _shortlex(text: bytes) -> tuple[int, bytes]:
    return len(text), text
