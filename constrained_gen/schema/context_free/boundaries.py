"""Where one terminal may end and the next begin, when a terminal takes all that it can.

A terminal that has ended leaves a term for what must not follow it: its `banned` continuations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from constrained_gen.errors import ConstraintError
from constrained_gen.schema.context_free.first_match import longer_matches
from constrained_gen.schema.context_free.rules import START, Rules, Symbol, members
from constrained_gen.schema.regular.shortest import byte_classes, shortest
from constrained_gen.schema.regular.terms import NOTHING, Term, alt

_STATES = 2000
_CACHED = 20_000


def banned_after(term: Term, banned: Term) -> Term:
    """For a terminal that ends in the state `term`."""
    longer = longer_matches(term)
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


class Boundaries:
    def __init__(self, rules: Rules):
        self._rules = rules
        self._spelt: dict[tuple[Symbol, Term], tuple[bytes, Term] | None] = {}
        self._adjacent: dict[tuple[Symbol, Symbol], bool] = {}

    def spell(self, terminal: Symbol, banned: Term) -> tuple[bytes, Term] | None:
        """A short text for the terminal, after something ignored if it needs a separator."""
        if (key := (terminal, banned)) not in self._spelt:
            if len(self._spelt) > _CACHED:
                self._spelt = {}
            found = self._spelt[key] = self._spell(self._rules.term(terminal), banned)
            return found
        return self._spelt.get(key)

    def _spell(self, term: Term, banned: Term) -> tuple[bytes, Term] | None:
        if found := next(matches(term, banned), None):
            return found
        for ignored in self._rules.ignored:
            gap = next(matches(self._rules.term(ignored), banned), None)
            if gap and (found := next(matches(term, gap[1]), None)):
                return gap[0] + found[0], found[1]
        return None

    def check(self) -> None:
        """Refuse a grammar in which some terminal swallows all that could follow it somewhere."""
        rules = self._rules
        # Productions of a symbol that begin alike share a node: either may go on from there.
        nodes: dict[tuple[int, Symbol], int] = {}
        nexts: dict[int, int] = defaultdict(int)
        finals: set[int] = set()
        uses: dict[Symbol, dict[int, Symbol]] = defaultdict(dict)  # by node after it: the owner
        reachable = self._reachable()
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
                        raise self._refusal(terminal, nexts[node])
                    if owner not in seen:
                        seen.add(owner)
                        ends.append(owner)

    def _reachable(self) -> set[Symbol]:
        rules, symbols, seen = self._rules, [START], {START}
        for symbol in symbols:
            for item in rules.first_items.get(symbol, ()):
                while (part := rules.expected[item]) is not None:
                    symbols += [part] * (part not in seen)
                    seen.add(part)
                    item += 1
        return seen

    def _is_greedy(self, terminal: Symbol) -> bool:
        """Whether none of its texts is known to leave every continuation open."""
        found = next(matches(self._rules.term(terminal), NOTHING), None)
        return found is not None and found[1] is not NOTHING

    def _goes_on(self, terminal: Symbol, followers: int) -> bool:
        for follower in members(followers):
            if (terminal, follower) not in self._adjacent:
                ends = matches(self._rules.term(terminal), NOTHING)
                self._adjacent[terminal, follower] = any(
                    end is None or self.spell(follower, end[1]) for end in ends
                )
            if self._adjacent[terminal, follower]:
                return True
        return False

    def _refusal(self, terminal: Symbol, followers: int) -> ConstraintError:
        name = self._rules.terminals[~terminal].name
        others = " or ".join([self._rules.terminals[~one].name for one in members(followers)][:5])
        return ConstraintError(
            f"In the grammar, {others} can never follow {name}: a terminal takes all the text that "
            f"it can, so {name} would take theirs too. Leave their first character out of {name}, "
            "or join them in one terminal with a lazy repeat, as in /(.|\\n)*?<\\/a>/."
        )
