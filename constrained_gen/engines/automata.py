"""A finite automaton over characters as a term."""

from __future__ import annotations

import heapq
from functools import cached_property

from constrained_gen.schema.regular.shortest import shortest
from constrained_gen.schema.regular.terms import NOTHING, Term, alt, cat, chars
from constrained_gen.schema.specs import Automaton


def automaton_term(automaton: Automaton) -> Term:
    """States from which no text is accepted are left out, so there are no dead ends."""
    edges = [[(chars(ranges), to) for ranges, to in state] for state in automaton.edges]
    sources: list[list[tuple[bytes, int]]] = [[] for _ in edges]
    for source, state in enumerate(edges):
        for step, target in state:
            if (text := shortest(step)) is not None:
                sources[target].append((text, source))
    terms: dict[int, Term] = {}
    queue = [(0, final, b"") for final in sorted(automaton.finals)]
    while queue:
        _, number, ending = heapq.heappop(queue)
        if number not in terms:
            terms[number] = _From(edges[number], terms, ending)
            for text, source in sources[number]:
                heapq.heappush(queue, (len(text + ending), source, text + ending))
    return terms.get(0, NOTHING)


class _From(Term):
    """What is accepted from one state."""

    simple = False

    def __init__(self, edges: list[tuple[Term, int]], terms: dict[int, Term], ending: bytes):
        super().__init__()
        self._edges, self._terms, self._ending = edges, terms, ending
        self.nullable, self.least = not ending, len(ending)

    def find(self) -> bytes:
        return self._ending

    @cached_property
    def heads(self) -> frozenset[int]:
        return self._steps.heads

    @cached_property
    def _steps(self) -> Term:
        return alt(*(cat(step, self._terms.get(to, NOTHING)) for step, to in self._edges))

    def _derive(self, byte: int) -> Term:
        return self._steps.after(byte)
