"""An Earley recogniser with no lexer of its own: it tries every expected terminal at every point.

States are immutable, and equal ones are one object that remembers its steps. So a loop in the
grammar comes back to the same state, and a rollback costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from constrained_gen import limits
from constrained_gen.automata.context_free.boundaries import Boundaries, banned_after, matches
from constrained_gen.automata.context_free.first_match import LongestMatch, longest_match
from constrained_gen.automata.context_free.rules import Rules, Symbol
from constrained_gen.automata.context_free.stacks import Column, Stacks
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Repeat, Term

Lexeme = tuple[Symbol, Term, Term]  # a terminal, what may follow in it, and what is banned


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
