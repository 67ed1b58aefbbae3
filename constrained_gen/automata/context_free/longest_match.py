"""Terminals as llguidance reads them: side by side, for as long as any takes the next byte."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import NOTHING, Byte, Term, alt, first_bytes, shared


class LongestMatch(Term):
    simple = False

    def __init__(self, entries: list[tuple[int, Term]]):
        """Each terminal that fits so far, and what may follow in it."""
        super().__init__()
        self.entries, self.parts = entries, tuple(term for _, term in entries)
        self.matched = tuple(terminal for terminal, term in entries if term.nullable)
        self.nullable, self.least = bool(self.matched), min(term.least for term in self.parts)

    @cached_property
    def longer(self) -> Term:
        """It never backtracks, so one more byte rules out an end here."""
        mask = first_bytes(self)
        return shared(("byte", mask), Byte, mask) if mask else NOTHING

    def find(self) -> bytes | None:
        return shortest(alt(*self.parts))

    def _derive(self, byte: int) -> Term:
        return longest_match((terminal, term.after(byte)) for terminal, term in self.entries)


def longest_match(entries: Iterable[tuple[int, Term]]) -> Term:
    alive = [entry for entry in entries if entry[1] is not NOTHING]
    key = "longest", *((terminal, id(term)) for terminal, term in alive)
    return shared(key, LongestMatch, alive) if alive else NOTHING
