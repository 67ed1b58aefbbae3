"""How long the shortest ending can be at worst. With more budget left than that, none is sought."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

from constrained_gen.schema.language.graph import ArrayRule, Layout, Node, Rule
from constrained_gen.schema.regular import strings
from constrained_gen.schema.regular.terms import (
    Alt,
    Both,
    Cat,
    Chars,
    Not,
    Repeat,
    Term,
    Words,
)


class Bounds:
    """Holds for graphs without guards, which can make an ending longer than any rule shows."""

    def __init__(self, nodes: list[Node], layout: Layout):
        self._root = nodes[0]
        self._flat = {node: _flat(node) for node in nodes}
        self._edges = {
            node: [
                edge
                for option in node.options
                if not isinstance(option, Term)
                for edge in _edges(option, layout)
            ]
            for node in nodes
        }
        self._worst = self._flat
        self._by_depth = [self._flat[self._root]]
        self._settled = False
        self._lock = threading.Lock()

    def worst(self, depth: int) -> float:
        """In bytes, over all points inside at most `depth` arrays and objects."""
        if not self._settled and depth >= len(self._by_depth):
            with self._lock:
                while not self._settled and depth >= len(self._by_depth):
                    self._deepen()
        return self._by_depth[min(depth, len(self._by_depth) - 1)]

    def _deepen(self) -> None:
        before = self._worst
        self._worst = {
            node: max([self._flat[node], *(around + before[child] for around, child in edges)])
            for node, edges in self._edges.items()
        }
        self._by_depth.append(self._worst[self._root])
        self._settled = self._worst == before


def _flat(node: Node) -> float:
    terms = (option for option in node.options if isinstance(option, Term))
    # An empty container has no edge, and needs its closer.
    return max([len(node.text or b""), 1, *map(reach, terms)])


def _edges(rule: Rule, layout: Layout) -> Iterator[tuple[float, Node]]:
    """Each child, with the most that the container needs around it."""
    comma, colon = len(layout.comma), len(layout.colon)
    if isinstance(rule, ArrayRule):
        around = sum(comma + len(text) for text in rule.rest(rule.start, layout) or ())
        yield from ((around + comma + 1, child) for child in rule.children())
        return
    sizes = [
        comma + len(member.key) + colon + len(member.node.text or b"") if member.required else 0
        for member in rule.members
    ]
    required = sum(sizes)
    for member, size in zip(rule.members, sizes, strict=True):
        yield comma + len(member.key) + colon + required - size + 1, member.node
        required -= size if rule.ordered else 0
    for key, node in rule.extras:
        yield comma + reach(key) + colon + required + 1, node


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
    if isinstance(term, Both) and len(term.parts) == 2 and strings.KEY_TEXT in term.parts:
        other = term.parts[term.parts[0] is strings.KEY_TEXT]
        # Any key but some names: three more characters are enough to avoid them all.
        if isinstance(other, Not) and isinstance(other.parts[0], Words):
            return reach(strings.KEY_TEXT) + 3
    return math.inf


def _whole(term: Term) -> float:
    return term.least if term.simple else reach(term)
