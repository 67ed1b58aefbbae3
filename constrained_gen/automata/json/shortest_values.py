"""Each value's shortest text, and a bound on the shortest ending from any point."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

from constrained_gen import limits
from constrained_gen.automata.json.graph import ArrayRule, Layout, Node, ObjectRule, Rule, reachable
from constrained_gen.automata.json.machine import Machine
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular import strings, terms
from constrained_gen.automata.regular.shortest import derivatives, is_empty, shortest
from constrained_gen.automata.regular.substrings import Substring
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import UnsupportedSchema

_EXPLORED = 120
_CHARACTER = strings.KEY_TEXT.parts
_ESCAPED = 6  # the most bytes that an ending takes for a character
_DISTINCT = 3  # characters that are enough to make free text unlike any key or item so far


def assign_shortest(root: Node, layout: Layout) -> None:
    """Sets each node's `text`, and drops the options that have no value."""
    # Children mostly come before their parents, so few rounds are needed.
    nodes = reachable(root)[::-1]
    rules = [rule for node in nodes for rule in node.rules]
    exact: dict[Rule, bytes | None] = {}
    _relax(nodes, exact, layout)
    for rule in filter(_needs_distinct, rules):
        if (text := _text(rule, exact, layout)) is not None:
            start = Machine(Node([rule], text), layout).start
            opened = Position(start, Scan(items=True), math.inf).feed(rule.opener)
            ending = opened.finish() if opened else None
            exact[rule] = None if ending is None else rule.opener + ending
            _relax(nodes, exact, layout)
    for node in nodes:
        node.options = [option for option in node.options if _text(option, exact, layout)]
    for rule in rules:
        _prune(rule)


def _relax(nodes: list[Node], exact: dict[Rule, bytes | None], layout: Layout) -> None:
    for node in nodes:
        node.text = None
    changed = True
    while changed:
        changed = False
        for node in nodes:
            for option in node.options:
                text = _text(option, exact, layout)
                if text is not None and (node.text is None or len(text) < len(node.text)):
                    node.text, changed = text, True


def _text(option: Term | Rule, exact: dict[Rule, bytes | None], layout: Layout) -> bytes | None:
    if isinstance(option, Term):
        members = None if (text := shortest(option)) is None else [text]
    else:
        members = option.rest(option.start, layout)
    if members is None:
        return None
    if sum(map(len, members)) > limits.SHORTEST_OUTPUT:
        raise UnsupportedSchema(
            f"The shortest value of a subschema is over {limits.SHORTEST_OUTPUT:,} bytes. "
            "Lower minItems or minLength, or require less."
        )
    if isinstance(option, Term):
        return members[0]
    return exact.get(option, option.opener + layout.comma.join(members) + option.closer)


def _needs_distinct(rule: Rule) -> bool:
    if isinstance(rule, ObjectRule):
        return rule.low > 1 and bool(rule.extras)
    return rule.unique and (rule.low > 1 or bool(rule.counters))


def _prune(rule: Rule) -> None:
    if isinstance(rule, ArrayRule):
        rule.items = [[item for item in choices if item.node.text] for choices in rule.items]
        if [] in rule.items:
            rule.high = min(rule.high, rule.items.index([]))
    else:
        rule.keep_members([one for one in rule.members if one.node.text or one.required])
        rule.extras = [(key, node) for key, node in rule.extras if node.text]
        rule.witnesses = [(key, node) for key, node in rule.witnesses if node.text]


class Bounds:
    """How long the shortest ending can be at worst. With more budget than that, none is sought.

    It holds only where no rule `needs_check`, as a check can make an ending longer.
    """

    def __init__(self, nodes: list[Node], layout: Layout):
        self._root = nodes[0]
        self._flat: dict[Node, float] = {}
        self._edges: dict[Node, list[tuple[int, Node]]] = {}
        for node in nodes:
            children = [child for rule in node.rules for child in _children(rule, layout)]
            self._edges[node] = [(after, child) for _, child, after in children]
            starts = (before + len(child.text or b"") + after for before, child, after in children)
            self._flat[node] = max([len(node.text or b""), *map(_reach, node.terms), *starts])
            if self._flat[node] == math.inf:
                self._flat, self._edges = {self._root: math.inf}, {self._root: []}
                break
        self._worst = self._flat
        self._by_depth = [self._flat[self._root]]
        self._slope: float | None = None  # bytes per level, beyond those in `_by_depth`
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
        yield comma + _reach(key) + colon, node, required + 1


@memoized
def _reach(term: Term) -> float:
    """The longest that the shortest ending of a started match can be."""
    if isinstance(term, Substring):
        return term.occurrences.longest_ending
    if isinstance(term, terms.Words):
        return max(map(len, term.texts))
    if isinstance(term, terms.Chars):
        return len(chr(term.ranges[-1][1]).encode())
    if isinstance(term, terms.Alt):
        return max(map(_reach, term.parts))
    if isinstance(term, terms.Repeat):
        return _reach(term.parts[0]) + max(0, term.low - 1) * _whole(term.parts[0])
    if isinstance(term, terms.Cat):
        worst, after = 0.0, 0.0
        for part in reversed(term.parts):
            worst, after = max(worst, _reach(part) + after), after + _whole(part)
        return worst
    if strings.excepted(term):
        return _reach(strings.KEY_TEXT) + _DISTINCT
    if not isinstance(term, terms.Both):
        return math.inf
    runs = (one for one in term.parts if isinstance(one, terms.Repeat) and one.parts == _CHARACTER)
    longest = min((run.high for run in runs if run.high is not None), default=math.inf)
    return min(_explored(term), _ESCAPED * (longest + 1))


def _explored(start: Term) -> float:
    """`_reach`, found by visiting every derivative; infinite if there are too many."""
    queue, seen, worst = [start], {start, terms.NOTHING}, 0
    for term in queue:
        ending = shortest(term)
        if len(seen) > _EXPLORED or (ending is None and not is_empty(term)):
            return math.inf
        if ending is not None:
            worst = max(worst, len(ending))
            following = derivatives(term) - seen
            queue += following
            seen |= following
    return worst


def _whole(term: Term) -> float:
    return term.least if term.simple else _reach(term)
