"""A compiled JSON schema: a graph of values, each with the ways in which it may be written.

Arrays and objects are small automata over their members, with a common interface: `start`,
`moves(state)`, `final(state)`, and `rest(state)`, the texts of the fewest members that finish it.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.strings import excepted
from constrained_gen.automata.regular.terms import Term, breadth_first, cat


class Layout(NamedTuple):
    """The shortest separators that a whitespace style allows."""

    comma: bytes = b","
    colon: bytes = b":"


@dataclass(eq=False, repr=False)
class Node:
    options: list[Term | ArrayRule | ObjectRule] = field(default_factory=list)
    text: bytes | None = None  # its shortest value; None if it has none

    @property
    def terms(self) -> list[Term]:
        return [option for option in self.options if isinstance(option, Term)]

    @property
    def rules(self) -> list[Rule]:
        return [option for option in self.options if not isinstance(option, Term)]

    def children(self) -> Iterator[Node]:
        return (child for rule in self.rules for child in rule.children())


# A member or an item that may come next: its key, its value, and the rule's state after it. The key
# is bytes if it is declared (far cheaper than a term), a term if the model names it, or None.
Move = tuple[bytes | Term | None, Node, Any]


class Item(NamedTuple):
    node: Node
    hits: tuple[int, ...] = ()  # what it adds to each counter of `contains`


@dataclass(eq=False, repr=False)
class ArrayRule:
    items: list[list[Item]]  # the choices at each index; the last entry repeats
    low: int
    high: float
    unique: bool
    counters: tuple[tuple[int, float], ...]

    opener, closer = b"[", b"]"

    @property
    def start(self) -> Any:
        return 0, (0,) * len(self.counters)

    @property
    def needs_check(self) -> bool:
        """Whether the grammar admits more than the rule does."""
        return self.unique or bool(self.counters)

    def children(self) -> Iterator[Node]:
        return (item.node for choices in self.items for item in choices)

    def moves(self, state: Any) -> Iterator[Move]:
        index, counts = state
        if index >= self.high:
            return
        # Counting stops where it no longer matters, so that states repeat.
        last = len(self.items) - 1
        after = index + 1 if self.high < math.inf else min(index + 1, max(self.low, last))
        for node, hits in self.items[min(index, last)]:
            counted = list(zip(counts, hits, self.counters, strict=True))
            if node.text is not None and all(n + hit <= high for n, hit, (_, high) in counted):
                kept = (
                    n + hit if high < math.inf else min(n + hit, low)
                    for n, hit, (low, high) in counted
                )
                yield None, node, (after, tuple(kept))

    def final(self, state: Any) -> bool:
        index, counts = state
        enough = (count >= low for count, (low, _) in zip(counts, self.counters, strict=True))
        return index >= self.low and all(enough)

    def rest(self, state: Any, layout: Layout) -> list[bytes] | None:
        last = len(self.items) - 1
        if not self.counters:
            texts = [entry[0].node.text if entry else None for entry in self.items]
            repeated = texts[-1:] * (self.low - max(state[0], last))
            texts = texts[state[0] : min(self.low, last)] + repeated
            return None if None in texts else texts  # type: ignore[return-value]
        if len(self.counters) == 1 and state[0] >= last:
            return self._rest_by_count(state[0], state[1][0])
        queue: list[tuple[int, Any, list[bytes]]] = [(0, state, [])]
        seen: set[Any] = set()
        while queue and len(seen) < 20_000:
            cost, state, found = heapq.heappop(queue)
            if self.final(state):
                return found
            if state not in seen:
                seen.add(state)
                for _, node, after in self.moves(state):
                    text = node.text or b""
                    heapq.heappush(queue, (cost + len(text) + 1, after, [*found, text]))
        return None

    def _rest_by_count(self, index: int, count: int) -> list[bytes] | None:
        """With one counter and items that are all alike, only the number of hits is open."""
        texts = {hits[0]: node.text for node, hits in self.items[-1] if node.text}
        (low, high), hit, miss = self.counters[0], texts.get(1, b""), texts.get(0, b"")
        total = max(0, self.low - index, low - count)
        fewest = max(0, low - count) if miss else total
        most = int(min(total if hit else 0, high - count))
        if fewest > most or index + total > self.high:
            return None
        hits = most if len(hit) < len(miss) else fewest
        return [hit] * hits + [miss] * (total - hits)


class Member(NamedTuple):
    keys: tuple[bytes, ...]  # the spellings of its key, with their quotes; the shortest first
    node: Node
    required: bool

    @property
    def key(self) -> bytes:
        return self.keys[0]


@dataclass(eq=False, repr=False)
class ObjectRule:
    """A state is the set of members that can no longer come, as bits, and a count of keys."""

    members: list[Member]
    extras: list[tuple[Term, Node]]  # keys that the model names
    low: int
    high: float
    order: str  # a `key_order`. Unless it is "any", required members keep theirs, before extras.
    few_keys: bool = False  # whether a key that the model has begun may have only used endings
    # At least one key must be one of these. A state has a bit for that, after those of the members.
    witnesses: list[tuple[Term, Node]] = field(default_factory=list)

    opener, closer = b"{", b"}"
    start = (0, 0)
    ANY_ORDER_BITS = 64  # what a grammar can track

    def __post_init__(self) -> None:
        self.keep_members(self.members)

    @property
    def ordered(self) -> bool:
        """Whether optional members keep their order too."""
        return self.order == "declared"

    @property
    def needs_check(self) -> bool:
        """Whether the grammar admits more than the rule does, repeated extra keys aside."""
        # If nearly any key is allowed, the scanner catches repeats, so only required keys count.
        is_open = any(excepted(cat(*key.parts[1:-1])) for key, _ in self.extras)
        tracked = self._required.bit_count() if is_open else len(self.members)
        wide = not self.ordered and tracked > self.ANY_ORDER_BITS
        return wide or self.low > 1 or self.high < math.inf or self.few_keys or bool(self.witnesses)

    def children(self) -> Iterator[Node]:
        yield from (member.node for member in self.members)
        yield from (node for _, node in self.extras + self.witnesses)

    def moves(self, state: Any) -> Iterator[Move]:
        used, count = state
        if count >= self.high:
            return
        count = count + 1 if self.high < math.inf else min(count + 1, self.low)
        missing = self._required & ~used if self.order != "any" else 0
        later = missing & (missing - 1)  # all but the first of those
        for index, member in self._unused(used | later):
            taken = (2 << index) - 1 if self.ordered else used | 1 << index
            for key in member.keys if member.node.text is not None else ():
                yield key, member.node, (taken, count)
            if member.required and self.ordered:
                return
        if missing:
            return
        taken = used | (1 << len(self.members)) - 1 if self.ordered else used
        for keys, node in self.extras:
            if node.text is not None:
                yield keys, node, (taken, count)
        for keys, node in self.witnesses if self.lacks_witness(state) else ():
            if node.text is not None:
                yield keys, node, (taken | 1 << len(self.members), count)

    def lacks_witness(self, state: Any) -> bool:
        return bool(self.witnesses) and not state[0] >> len(self.members)

    def final(self, state: Any) -> bool:
        used, count = state
        return count >= self.low and not self._required & ~used and not self.lacks_witness(state)

    def rest(self, state: Any, layout: Layout) -> list[bytes] | None:
        used, count = state
        chosen = list(self._unused(used | ~self._required))
        padding: list[bytes] = []
        if self.lacks_witness(state):
            if not (padding := _cheapest(self.witnesses, layout)):
                return None
            count += 1
        if count + len(chosen) > self.high or any(m.node.text is None for _, m in chosen):
            return None
        short = self.low - count - len(chosen)
        if short > 0:
            spare = [(i, m) for i, m in self._unused(used) if not m.required and m.node.text]
            spare.sort(key=lambda entry: len(entry[1].key) + len(entry[1].node.text or b""))
            chosen = sorted(chosen + spare[:short])
            if short > len(spare):
                if not (free := _cheapest(self.extras, layout)):
                    return None
                padding += free * (short - len(spare))
        return [m.key + layout.colon + (m.node.text or b"") for _, m in chosen] + padding

    def takes_extra(self, state: Any) -> bool:
        """Whether the next key may be one that the model names."""
        return bool(self.extras) and (self.order == "any" or not self._required & ~state[0])

    def keep_members(self, members: list[Member]) -> None:
        self.members = members
        self._required = sum(1 << index for index, member in enumerate(members) if member.required)

    def _unused(self, used: int) -> Iterator[tuple[int, Member]]:
        left = ~used & ((1 << len(self.members)) - 1)
        while left:
            index = (left & -left).bit_length() - 1
            yield index, self.members[index]
            left &= left - 1


Rule = ArrayRule | ObjectRule


def member_text(key: bytes | Term | None, node: Node, layout: Layout) -> bytes:
    """The shortest member with such a key, or the shortest item."""
    name = shortest(key) or b"" if isinstance(key, Term) else key
    return (b"" if name is None else name + layout.colon) + (node.text or b"")


def _cheapest(extras: list[tuple[Term, Node]], layout: Layout) -> list[bytes]:
    """The shortest such member, if there is one."""
    members = [member_text(key, node, layout) for key, node in extras if node.text]
    return sorted(members, key=len)[:1]


def reachable(root: Node) -> list[Node]:
    return list(breadth_first(root, Node.children))
