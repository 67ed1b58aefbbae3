"""An Earley recogniser with no lexer of its own: it tries every expected terminal at every point.

Unlike in Earley's algorithm, an item points to what may follow its rule, and not to where it began.
So a column is a set of stacks, and readings with the same future are one reading.

Columns and states are immutable, and equal ones are one object that remembers its steps. So a loop
in the grammar comes back to the same state, and a rollback costs nothing.
"""

from __future__ import annotations

import heapq
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar
from weakref import WeakValueDictionary

from constrained_gen import limits
from constrained_gen.automata.context_free.boundaries import Boundaries, banned_after, matches
from constrained_gen.automata.context_free.first_match import LongestMatch, longest_match
from constrained_gen.automata.context_free.rules import START, Rules, Symbol, grouped, members
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Repeat, Term
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError

# An item, and its goal: the nonterminal that was expected where its production began. That may be
# the production of any rule that the goal begins with, so left recursion takes no stack.
Frame = tuple[int, Symbol]
Entry = tuple[Frame, "Column"]  # with the column once the goal is complete
K = TypeVar("K")

_COLUMN_WORK = 10  # a unit of work is one entry that is read, which takes about a microsecond
# Of an ambiguous grammar's stacks. `forget` and the garbage collector walk them whole, in one go.
_MOST_DEPTH = 20_000
Lexeme = tuple[Symbol, Term, Term]  # a terminal, what may follow in it, and what is banned


class Stacks:
    """Makes the columns of one grammar. It belongs to one thread at a time."""

    def __init__(self, rules: Rules):
        self.rules = rules
        self.size = 0  # grows with the memory that it holds
        self.credit = math.inf  # the work that is left to the caller
        self.is_ambiguous = False  # whether that has been proven
        self._clashes = Counter[Symbol]()  # how often a rule was under way in several readings
        self._columns: dict[tuple[frozenset[Entry], bool], Column] = {}
        self._unions: dict[frozenset[Column], Column] = {}
        self.predictions, self.move = cache(self._predictions), cache(self._move)
        self.climbs, self.loops = cache(self._climbs), cache(self._loops)
        end = self.column({}, accepting=True)
        self.root = self.column({(0, rules.defined[0]): end}, rules.is_nullable(START))

    def forget(self) -> None:
        """Frees all that callers do not hold. Each column that they do must stay the only one."""
        for column in self._columns.values():
            column.following.clear()
        for table in (self.predictions, self.move, self.climbs, self.loops):
            table.cache_clear()
        held = WeakValueDictionary({id(column): column for column in self._columns.values()})
        unions = [(id(whole), *map(id, parts)) for parts, whole in self._unions.items()]
        self._columns, self._unions, self.size = {}, {}, 0
        for column in held.values():
            self._columns[frozenset(column.kernel.items()), column.accepting] = column
        for whole, *parts in unions:  # or the next union would walk the whole stacks again
            if whole in held and all(part in held for part in parts):
                self._unions[frozenset(held[part] for part in parts)] = held[whole]

    def spend(self, work: int) -> None:
        """Raises `ConstraintError` once the credit is gone. Unambiguous grammars pay nothing."""
        if self.is_ambiguous:
            self.credit -= work
            if self.credit < 0:
                raise ConstraintError(self.fault())

    def fault(self) -> str:
        counts = Counter[str]()
        for symbol, count in self._clashes.items():
            counts[self.rules.nonterminals[symbol].rule] += count
        most = max(counts.values())
        names = [f"`{name}`" for name, count in counts.most_common(3) if 3 * count >= most]
        return (
            f"The grammar is too ambiguous: the rule {' and the rule '.join(names)} can read this "
            "text in too many ways. Rewrite it so that the text shows where each part ends: put "
            "a separator between repeated parts, and leave delimiters out of the text between them."
        )

    def column(self, kernel: dict[Frame, Column], accepting: bool = False) -> Column:
        self.spend(_COLUMN_WORK + len(kernel))
        if self.rules.repeats and len(kernel) > 1:
            kernel = self._with_most_repeats_left(kernel)
        if (found := self._columns.get(key := (frozenset(kernel.items()), accepting))) is None:
            self.size += 3 + len(kernel)
            found = self._columns[key] = Column(self, kernel, accepting)
        if found.depth > _MOST_DEPTH:
            self.spend(sys.maxsize)
        return found

    def merged(self, readings: Iterable[tuple[K, Column]]) -> dict[K, Column]:
        return {key: self.union(columns) for key, columns in grouped(readings).items()}

    def union(self, columns: list[Column]) -> Column:
        """The column with all their stacks. They read one text, so a shared stack is ambiguity."""
        pending = [columns]  # instead of recursion as deep as the stacks
        while (found := self._known(columns)) is None:
            if self._known(parts := pending.pop()):
                continue
            entries = [entry for part in dict.fromkeys(parts) for entry in part.kernel.items()]
            self.spend(_COLUMN_WORK + len(entries))
            kernel, missing = {}, []
            for frame, below in grouped(entries).items():
                if len(below) == 1:
                    kernel[frame] = below[0]
                    continue
                self._clashes[self.rules.defined[frame[0]]] += 1
                if known := self._known(below):
                    kernel[frame] = known
                else:
                    missing.append(below)
            if missing:
                pending += parts, *missing
            else:
                if (accepting := sum(part.accepting for part in parts)) > 1:
                    self.found_twice(item for (item, _), _ in entries)
                self.size += 1
                self._unions[frozenset(parts)] = self.column(kernel, accepting > 0)
        return found

    def _known(self, columns: list[Column]) -> Column | None:
        if len(distinct := frozenset(columns)) < len(columns) and not self.is_ambiguous:
            self.found_twice(item for column in columns for item, _ in column.kernel)
        return columns[0] if len(distinct) == 1 else self._unions.get(distinct)

    def found_twice(self, items: Iterable[int]) -> None:
        """Notes that a stack was reached in two ways, at these items."""
        if not self.is_ambiguous:
            self._clashes.update([self.rules.defined[item] for item in items] or [START])
            self.is_ambiguous = True

    def _with_most_repeats_left(self, kernel: dict[Frame, Column]) -> dict[Frame, Column]:
        """A frame adds nothing beside one that is the same but for more repeats left."""
        rules, kept, best = self.rules, {}, dict[object, Symbol]()
        for (item, goal), below in sorted(kernel.items(), reverse=True):
            key = rules.repeats.get(item, item), rules.nonterminals[goal].repeat or goal, below
            if best.get(key, -1) < goal:
                best[key], kept[item, goal] = goal, below
            else:
                self.found_twice([item])
        return kept

    def _predictions(self, goal: Symbol) -> dict[Symbol, list[int]]:
        """The items that begin where the goal is expected, by what they expect."""
        found, queue = defaultdict(list), [goal]
        for symbol in queue:
            for item, expected in self.rules.beginnings(symbol):
                if expected >= 0 and expected != goal and expected not in found:
                    queue.append(expected)
                found[expected].append(item)
        self.size += len(found)
        return dict(found)

    def _move(self, item: int, goal: Symbol) -> tuple[list[Frame], bool]:
        """The frames after what the item expects, and whether the goal may then be complete.

        A terminal instead of an item stands for all those that begin the goal with it.
        """
        rules, predicted = self.rules, self.predictions(goal)
        queue, complete = [item] if item >= 0 else predicted[item].copy(), set()
        for before in queue:
            if rules.remaining[before + 1]:
                continue
            if (symbol := rules.defined[before]) in complete:
                self.found_twice([before])
            else:
                complete.add(symbol)
                queue += predicted.get(symbol, ())
        frames = [(one + 1, goal) for one in queue if rules.expected[one + 1] is not None]
        self.size += len(frames)
        self.spend(len(queue))
        return frames, goal in complete

    def _loops(self, goal: Symbol) -> set[Frame]:
        """The frames by which a complete goal may go on, through left recursion, once or more."""
        items = self.predictions(goal).get(goal, ())
        once = {frame for item in items for frame in self.move(item, goal)[0]}
        return once | {(item, goal) for item in self.rules.repeating_items(goal)} if once else once

    def _climbs(self, goal: Symbol) -> dict[Symbol, tuple[int, int]]:
        """By rule that begins the goal: the fewest bytes from its end to the goal's, and the item
        that follows it on that way."""
        rules, found, queue = self.rules, {}, [(0, -1, goal)]
        while queue:
            length, after, symbol = heapq.heappop(queue)
            if symbol not in found:
                found[symbol] = length, after
                for item, expected in rules.beginnings(symbol):
                    if expected >= 0 and expected not in found:
                        total = length + rules.remaining[item + 1]
                        heapq.heappush(queue, (total, item + 1, expected))
        self.size += len(found)
        return found


class Column:
    """A set of stacks. `kernel` has their top frames, each with the set of what lies below it."""

    _length: int  # of its shortest ending
    _shortest: Frame | None  # the top of the stack that has it

    def __init__(self, stacks: Stacks, kernel: dict[Frame, Column], accepting: bool):
        self._stacks, self.kernel, self.accepting = stacks, kernel, accepting
        self.following: dict[Symbol | tuple[Symbol, ...], Column] = {}  # the cache of `after`
        self._waiting: dict[Symbol, list[Entry]] = {}  # by what they expect
        self._goals: dict[Symbol, list[Symbol]] | None = None
        self.depth: int = 1 + max([below.depth for below in kernel.values()], default=0)
        remaining, defined, climbs = stacks.rules.remaining, stacks.rules.defined, stacks.climbs
        ways = (
            (remaining[item] + climbs(goal)[defined[item]][0] + below._length, (item, goal))
            for (item, goal), below in kernel.items()
        )
        self._length, self._shortest = (0, None) if accepting else min(ways, default=(0, None))

    @property
    def terminals(self) -> dict[Symbol, list[Symbol]]:
        """Those that the rules allow next, each with the expected symbols that it may begin."""
        if self._goals is None:
            rules, seen = self._stacks.rules, dict[Entry, Symbol]()
            for (first, goal), below in self.kernel.items():
                for item, expected in rules.through_nullables(first):
                    if (entry := ((item, goal), below)) in seen:
                        break
                    seen[entry] = expected
            self._stacks.spend(_COLUMN_WORK + len(seen))
            self._waiting = grouped((expected, entry) for entry, expected in seen.items())
            firsts = ((one, goal) for goal in self._waiting for one in members(rules.first[goal]))
            self._goals = grouped(firsts)
        return self._goals

    def after(self, symbol: Symbol | tuple[Symbol, ...]) -> Column:
        """The column once `symbol` has been read, or a text that is all of these terminals."""
        if (found := self.following.get(symbol)) is None:
            stacks, symbols = self._stacks, symbol if isinstance(symbol, tuple) else (symbol,)
            is_ignored = any(one in symbols for one in stacks.rules.ignored)
            found = self if is_ignored else stacks.union([*map(self._read, symbols)])
            self.following[symbol] = found
        return found

    def rest(self) -> Iterator[Symbol]:
        """The symbols of the shortest way to the end."""
        rules, column = self._stacks.rules, self
        while frame := column._shortest:
            item, goal = frame
            while item >= 0:
                while (expected := rules.expected[item]) is not None:
                    yield expected
                    item += 1
                item = self._stacks.climbs(goal)[rules.defined[item]][1]
            column = column.kernel[frame]

    def _read(self, symbol: Symbol) -> Column:
        stacks, parts = self._stacks, []
        for expected in self.terminals[symbol] if symbol < 0 else [symbol]:
            if expected != symbol:
                goal = stacks.rules.unwrapped(expected)
                frames, is_complete = stacks.move(symbol, goal)
                if frames:
                    below = self.after(expected)._without(stacks.loops(goal))
                    parts.append(stacks.column(dict.fromkeys(frames, below)))
                if not is_complete:
                    continue
            for frame, below in self._waiting[expected]:
                frames, is_complete = stacks.move(*frame)
                if frames:
                    parts.append(stacks.column(dict.fromkeys(frames, below)))
                if is_complete:
                    parts.append(below)
        return stacks.union(parts)

    def _without(self, loops: set[Frame]) -> Column:
        """This column, less the frames that a left-recursive goal above it makes redundant.

        So after the second sum of `e: e "+" e`, the stacks are those after the first.
        """
        if loops.isdisjoint(self.kernel):
            return self
        self._stacks.found_twice(item for item, goal in self.kernel if (item, goal) in loops)
        others = {frame: below for frame, below in self.kernel.items() if frame not in loops}
        rest = self._stacks.column(others, self.accepting)
        exits = [below for frame, below in self.kernel.items() if frame in loops]
        return rest if self._stacks.union([rest, *exits]) is rest else self


class Parser(Stacks):
    def __init__(self, rules: Rules, boundaries: Boundaries):
        super().__init__(rules)
        self.boundaries = boundaries
        self._states: dict[frozenset[tuple[Lexeme, Column]], State] = {}
        ends = {NOTHING: self.root}
        for _, term in self.starts(self.root):
            if empty := matched(term):  # llguidance may take it as the first, and then ignore text
                ends[banned_after(term, NOTHING)] = self.root.after(empty)
        self.start = State(self, {}, ends)

    def forget(self) -> None:
        for state in (self.start, *self._states.values()):
            state.following.clear()
        self._states = {}
        super().forget()

    def starts(self, column: Column) -> list[tuple[Symbol, Term]]:
        """The terminals that may come next, with the ignored ones."""
        rules = self.rules
        found = [(one, rules.terminals[~one].term) for one in (*column.terminals, *rules.ignored)]
        if rules.joint is None:
            return found
        if not column.terminals:
            return []
        # llguidance ignores nothing before the first terminal.
        found = found[: len(column.terminals)] if column is self.root else found
        return [(rules.joint, longest_match(sorted(found)))]

    def state(self, readings: list[tuple[Lexeme, Column]]) -> State:
        self.spend(len(readings))
        lexemes = _with_most_repeats_left(self.merged(readings))
        if (key := frozenset(lexemes.items())) not in self._states:
            self.size += len(lexemes)
            ends = self.merged(
                (banned_after(term, banned), column.after(matched(term) or terminal))
                for (terminal, term, banned), column in lexemes.items()
                if term.nullable
            )
            open_ones = {lexeme: one for lexeme, one in lexemes.items() if lexeme[1] is not EMPTY}
            self._states[key] = State(self, open_ones, ends)
        return self._states[key]


def matched(term: Term) -> tuple[Symbol, ...]:
    """Of terminals that are read side by side, those that may end in this state."""
    return term.matched if isinstance(term, LongestMatch) else ()


def _with_most_repeats_left(lexemes: dict[Lexeme, Column]) -> dict[Lexeme, Column]:
    """Of the runs of `[a-z]{1,80}` that began at different letters, the last can do the most."""
    kept, best = {}, dict[object, tuple[int, Lexeme]]()
    for lexeme, column in lexemes.items():
        terminal, term, banned = lexeme
        if isinstance(term, Repeat) and not term.low and term.high:
            key, left = (terminal, term.parts, banned, column), (term.high, lexeme)
            best[key] = max(best.get(key, left), left, key=lambda pair: pair[0])
        else:
            kept[lexeme] = column
    return kept | {lexeme: lexemes[lexeme] for _, lexeme in best.values()}


class State:
    """Every way to read the text so far: terminals under way, and points where one has ended."""

    def __init__(self, parser: Parser, lexemes: dict[Lexeme, Column], ends: dict[Term, Column]):
        self.parser, self.lexemes, self.ends = parser, lexemes, ends
        self.accepting = any(column.accepting for column in ends.values())
        self.following: dict[int, State | None] = {}  # by byte

    def after(self, data: bytes) -> State | None:
        state = self
        for byte in data:
            if byte not in state.following:
                state.following[byte] = state._step(byte)
            if (found := state.following[byte]) is None:
                return None
            state = found
        return state

    @cached_property
    def completion(self) -> bytes | None:
        """A short ending; None where the shortest ones would run terminals together."""
        if self.accepting:
            return b""
        found = [self._spell(b"", banned, column.rest()) for banned, column in self.ends.items()]
        for (terminal, joint, banned), column in self.lexemes.items():
            entries = joint.entries if isinstance(joint, LongestMatch) else [(terminal, joint)]
            for one, term in entries:
                must_go_on = not term.nullable or None in found
                if must_go_on and (start := next(matches(term, banned), None)):
                    found.append(self._spell(*start, column.after(one).rest()))
        return min((text for text in found if text is not None), key=_shortlex, default=None)

    def _step(self, byte: int) -> State | None:
        found = []
        for (terminal, term, banned), column in self._all_lexemes():
            term, banned = term.after(byte), banned.after(byte)
            if term is not NOTHING and not banned.nullable:
                found.append(((terminal, term, banned), column))
        return self.parser.state(found) if found else None

    def _all_lexemes(self) -> Iterator[tuple[Lexeme, Column]]:
        yield from self.lexemes.items()
        for banned, column in self.ends.items():
            for terminal, term in self.parser.starts(column):
                yield (terminal, term, banned), column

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
        ending = bytes(found)
        # Each terminal was spelt alone, and beside others it may be read as part of a longer one.
        if rules.joint is not None and not ((end := self.after(ending)) and end.accepting):
            return None
        return ending


def _shortlex(text: bytes) -> tuple[int, bytes]:
    return len(text), text
