"""Where one terminal may end and the next begin, when a terminal takes all that it can.

A terminal that has ended leaves a term for what must not follow it: its `banned` continuations.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

from constrained_gen.automata.context_free.first_match import FirstMatch, LongestMatch
from constrained_gen.automata.context_free.rules import (
    START,
    Production,
    Rules,
    Symbol,
    grouped,
    members,
)
from constrained_gen.automata.regular.shortest import byte_classes, shortest
from constrained_gen.automata.regular.terms import NOTHING, Term, alt, breadth_first
from constrained_gen.errors import ConstraintError

_STATES = 2000
_CACHED = 20_000

# For the texts of a symbol: the set of their first terminals, by their last one. The key is None if
# anything may follow the last.
Edges = dict[Symbol | None, int]


def banned_after(term: Term, banned: Term) -> Term:
    """What must not follow a terminal that ends in the state `term`, with `banned` still open."""
    longer = term.longer if isinstance(term, FirstMatch | LongestMatch) else NOTHING
    return longer if banned is NOTHING else alt(banned, longer)


def matches(term: Term, banned: Term) -> Iterator[tuple[bytes, Term] | None]:
    """Short texts that end a terminal, each with what is then banned; None on giving up."""
    if text := shortest(term):  # far quicker for a long one, and mostly right
        end, left = term, banned
        for byte in text:
            end, left = end.after(byte), left.after(byte)
            if left.nullable:
                break
        else:
            yield text, banned_after(end, left)
    queue, seen = [(b"", term, banned)], set[tuple[Term, Term]]()
    for text, term, banned in queue:
        if len(seen) > _STATES:
            yield None
            return
        for group in byte_classes(term.heads | banned.heads):
            after = term.after(group[0]), banned.after(group[0])
            if after[0] is not NOTHING and not after[1].nullable and after not in seen:
                seen.add(after)
                queue.append((text + group[:1], *after))
                if after[0].nullable:
                    yield text + group[:1], banned_after(*after)


def without_dead_ends(rules: Rules) -> Rules:
    """Drops, with a warning, the productions in which a terminal swallows the next.

    Raises `ConstraintError` if that leaves no text.
    """
    if (found := Boundaries(rules).swallowing()) is None:
        return rules
    terminal, fault = found
    # An empty match does not save a production, as the terminal would not stop there.
    owners = (one.symbol for one in rules.productions if terminal in one.body)
    empty = [Production(symbol, ()) for symbol in owners] if rules.term(terminal).nullable else []
    others = [one for one in rules.productions if one not in empty]
    kept = Boundaries(replace(rules, productions=others)).productive()
    if all(one.symbol != START for one in kept):
        raise ConstraintError(fault)
    warnings.warn(f"{fault} Until then, only the other alternatives can end.", stacklevel=2)
    return replace(rules, productions=kept + empty)


class Boundaries:
    def __init__(self, rules: Rules):
        self._rules = rules
        self.spell = lru_cache(_CACHED)(self._spell)
        self._may_follow = cache(self._find_boundary)

    def _spell(self, terminal: Symbol, banned: Term) -> tuple[bytes, Term] | None:
        """A short text for the terminal, after something ignored if it needs a separator."""
        term = self._rules.term(terminal)
        if found := next(matches(term, banned), None):
            return found
        for ignored in self._rules.ignored:
            gap = next(matches(self._rules.term(ignored), banned), None)
            if gap and (found := next(matches(term, gap[1]), None)):
                return gap[0] + found[0], found[1]
        return None

    def swallowing(self) -> tuple[Symbol, str] | None:
        """A terminal that swallows all that could follow it somewhere, and what to say of it."""
        rules = self._rules
        # Productions of a symbol that begin alike share a node: either may go on from there.
        nodes: dict[tuple[int, Symbol], int] = {}
        nexts: dict[int, int] = defaultdict(int)
        finals: set[int] = set()
        uses: dict[Symbol, dict[int, Symbol]] = defaultdict(dict)  # by node after it: the owner
        parts = grouped((symbol, part) for symbol, body in rules.productions for part in body)
        reachable = set(breadth_first(START, lambda symbol: parts.get(symbol, ())))
        for symbol, body in rules.productions:
            node = ~symbol
            for part, (after, may_end) in zip(body, rules.firsts_by_dot(body)[1:], strict=True):
                node = nodes.setdefault((node, part), len(nodes))
                nexts[node] |= after
                finals.update([node] * may_end)
                if symbol in reachable:
                    uses[part][node] = symbol
        for terminal in [symbol for symbol in uses if symbol < 0]:
            if not self._is_greedy(terminal):
                continue
            ends, seen = [terminal], {terminal}  # symbols that it may end, with no other way on
            for last in ends:
                loop = nodes.get((~last, last), -1) if last >= 0 else -1
                if self._goes_on(terminal, nexts[loop]):
                    continue
                for node, owner in uses[last].items():
                    if node == loop or self._goes_on(terminal, nexts[node]):
                        continue
                    if node not in finals:
                        return terminal, self._fault(terminal, nexts[node])
                    if owner not in seen:
                        seen.add(owner)
                        ends.append(owner)
        return None

    def productive(self) -> list[Production]:
        """The productions that have a text in which no terminal swallows its neighbour."""
        rules = self._rules
        uses = grouped((part, one) for one in rules.productions for part in set(one.body))
        edges: dict[Symbol, Edges] = defaultdict(dict)
        for terminal in (symbol for symbol in uses if symbol < 0):
            edges[terminal] = {terminal if self._is_greedy(terminal) else None: 1 << ~terminal}
        kept, pending = set[Production](), dict.fromkeys(reversed(rules.productions))
        while pending:
            production, _ = pending.popitem()
            found, known = self._joined(production.body, edges), edges[production.symbol]
            if found or all(map(rules.is_nullable, production.body)):
                kept.add(production)
            if any(firsts & ~known.get(last, 0) for last, firsts in found.items()):
                _add(known, found)
                pending |= dict.fromkeys(uses.get(production.symbol, ()))
        return [production for production in rules.productions if production in kept]

    def _joined(self, body: tuple[Symbol, ...], edges: dict[Symbol, Edges]) -> Edges:
        found: Edges = {}
        may_be_empty = True
        for part in body:
            is_nullable, before = self._rules.is_nullable(part), found
            found = dict(before) if is_nullable else {}
            _add(found, edges[part] if may_be_empty else {})
            for (last, firsts), (end, nexts) in product(before.items(), edges[part].items()):
                if last is None or self._goes_on(last, nexts):
                    _add(found, {end: firsts})
            may_be_empty &= is_nullable
        return found

    def _is_greedy(self, terminal: Symbol) -> bool:
        """Whether none of its texts is known to leave every continuation open."""
        found = next(matches(self._rules.term(terminal), NOTHING), None)
        return found is not None and found[1] is not NOTHING

    def _goes_on(self, terminal: Symbol, followers: int) -> bool:
        return any(self._may_follow(terminal, follower) for follower in members(followers))

    def _find_boundary(self, terminal: Symbol, follower: Symbol) -> bool:
        ends = matches(self._rules.term(terminal), NOTHING)
        return any(end is None or self.spell(follower, end[1]) for end in ends)

    def _fault(self, terminal: Symbol, followers: int) -> str:
        name = self._rules.terminals[~terminal].name
        others = " or ".join([self._rules.terminals[~one].name for one in members(followers)][:5])
        return (
            f"In the grammar, {others} can never follow {name}: a terminal takes all the text that "
            f"it can, so {name} would take theirs too. Leave their first character out of {name}, "
            "or join them in one terminal with a lazy repeat, as in /(.|\\n)*?<\\/a>/."
        )


def _add(edges: Edges, more: Edges) -> None:
    for last, firsts in more.items():
        edges[last] = edges.get(last, 0) | firsts
