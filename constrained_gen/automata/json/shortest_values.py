"""Finding each value's shortest text, and dropping the options that have none."""

from __future__ import annotations

import math

from constrained_gen import limits
from constrained_gen.automata.json.graph import (
    ArrayRule,
    Layout,
    Node,
    ObjectRule,
    Rule,
    reachable,
)
from constrained_gen.automata.json.machine import Machine
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import UnsupportedSchema


def assign_shortest(root: Node, layout: Layout) -> None:
    # Children mostly come before their parents, so few rounds are needed.
    nodes = reachable(root)[::-1]
    rules = [option for node in nodes for option in node.options if not isinstance(option, Term)]
    exact: dict[Rule, bytes | None] = {}
    _relax(nodes, exact, layout)
    for rule in filter(_needs_distinct, rules):
        if _text(rule, exact, layout) is not None:
            start = Machine(Node([rule], _text(rule, exact, layout)), layout).start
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
