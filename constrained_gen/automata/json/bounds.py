"""How long the shortest ending can be at worst. With more budget left than that, none is sought."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

from constrained_gen.automata.json.graph import ArrayRule, Layout, Node, Rule
from constrained_gen.automata.regular import strings
from constrained_gen.automata.regular.shortest import byte_classes, is_empty, shortest
from constrained_gen.automata.regular.terms import (
    NOTHING,
    Alt,
    Both,
    Cat,
    Chars,
    Repeat,
    Term,
    Words,
)

_EXPLORED = 120
_CHARACTER = strings.KEY_TEXT.parts
_ESCAPED = 6  # the most bytes that an ending takes for a character
_DISTINCT = 3  # characters that are enough to make free text unlike any key or item so far


class Bounds:
    """Holds where no rule `needs_check`: a check can make an ending longer than the rule shows."""

    def __init__(self, nodes: list[Node], layout: Layout):
        self._root = nodes[0]
        self._flat: dict[Node, float] = {}
        self._edges: dict[Node, list[tuple[int, Node]]] = {}
        for node in nodes:
            rules = (option for option in node.options if not isinstance(option, Term))
            children = [child for rule in rules for child in _children(rule, layout)]
            self._edges[node] = [(after, child) for _, child, after in children]
            terms = (option for option in node.options if isinstance(option, Term))
            starts = (before + len(child.text or b"") + after for before, child, after in children)
            self._flat[node] = max([len(node.text or b""), *map(reach, terms), *starts])
            if self._flat[node] == math.inf:
                self._flat, self._edges = {self._root: math.inf}, {self._root: []}
                break
        self._worst = self._flat
        self._by_depth = [self._flat[self._root]]
        self._slope: float | None = None  # per level, from the last one worked out
        self._lock = threading.Lock()

    def worst(self, depth: int) -> float:
        """In bytes, over all points inside at most `depth` arrays and objects."""
        if self._slope is None and depth >= len(self._by_depth):
            with self._lock:
                while self._slope is None and depth >= len(self._by_depth):
                    self._deepen()
        known = min(depth, len(self._by_depth) - 1)
        return self._by_depth[known] + (depth - known) * (self._slope or 0)

    def _deepen(self) -> None:
        before = self._worst
        self._worst = {
            node: max([self._flat[node], *(after + before[child] for after, child in edges)])
            for node, edges in self._edges.items()
        }
        self._by_depth.append(self._worst[self._root])
        # No level adds more than the one before did. One byte is what any JSON value adds.
        grown = (self._worst[node] - old for node, old in before.items() if old < math.inf)
        if (most := max(grown, default=0)) <= 1:
            self._slope = most


def _children(rule: Rule, layout: Layout) -> Iterator[tuple[float, Node, int]]:
    """Each child, with the most that the container needs before and after it."""
    comma, colon = len(layout.comma), len(layout.colon)
    if isinstance(rule, ArrayRule):
        distinct = _DISTINCT * rule.unique
        after = sum(comma + len(text) + distinct for text in rule.rest(rule.start, layout) or ())
        yield from ((comma, child, after + distinct + 1) for child in rule.children())
        return
    sizes = [
        comma + len(member.key) + colon + len(member.node.text or b"") if member.required else 0
        for member in rule.members
    ]
    required = sum(sizes)
    for member, size in zip(rule.members, sizes, strict=True):
        yield comma + len(member.keys[-1]) + colon, member.node, required - size + 1
        required -= size if rule.ordered else 0
    for key, node in rule.extras:
        yield comma + reach(key) + colon, node, required + 1


def reach(term: Term) -> float:
    """The longest that the shortest ending of a started match can be."""
    if "reach" not in term.notes:
        term.notes["reach"] = _reach(term)
    found: float = term.notes["reach"]
    return found


def _reach(term: Term) -> float:
    if isinstance(term, Words):
        return max(map(len, term.texts))
    if isinstance(term, Chars):
        return len(chr(term.ranges[-1][1]).encode())
    if isinstance(term, Alt):
        return max(map(reach, term.parts))
    if isinstance(term, Repeat):
        return reach(term.parts[0]) + max(0, term.low - 1) * _whole(term.parts[0])
    if isinstance(term, Cat):
        worst, after = 0.0, 0.0
        for part in reversed(term.parts):
            worst, after = max(worst, reach(part) + after), after + _whole(part)
        return worst
    if strings.excepted(term):
        return reach(strings.KEY_TEXT) + _DISTINCT
    if not isinstance(term, Both):
        return math.inf
    runs = (one for one in term.parts if isinstance(one, Repeat) and one.parts == _CHARACTER)
    longest = min((run.high for run in runs if run.high is not None), default=math.inf)
    return min(_explored(term), _ESCAPED * (longest + 1))


def _explored(start: Term) -> float:
    """By visiting every derivative, if there are few."""
    terms, seen, worst = [start], {start, NOTHING}, 0
    for term in terms:
        ending = shortest(term)
        if len(seen) > _EXPLORED or (ending is None and not is_empty(term)):
            return math.inf
        if ending is not None:
            worst = max(worst, len(ending))
            following = {term.after(group[0]) for group in byte_classes(term.heads)} - seen
            terms += following
            seen |= following
    return worst


def _whole(term: Term) -> float:
    return term.least if term.simple else reach(term)
