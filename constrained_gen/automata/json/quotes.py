"""The values of a graph that are quotes, and copies of the graph with a term for each quote.

A schema is compiled once, with any string instead of a quote. A source only narrows that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple

from constrained_gen.automata.json.graph import ArrayRule, Item, Member, Node, Rule
from constrained_gen.automata.regular.strings import QUOTE
from constrained_gen.automata.regular.substrings import QuoteRule
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term, cat
from constrained_gen.errors import UnsupportedSchema

_MARK = ord('"')


class QuotedValue(NamedTuple):
    """A node that may be a quote."""

    rules: tuple[QuoteRule, ...]
    others: tuple[Term | Rule, ...]  # the options that stay once there is a source
    pointer: str
    is_independent: bool  # whether a source changes only its own text, and nothing around it


class UnsatisfiedQuote(UnsupportedSchema):
    """The schema has no value with this source, though it may with another."""


def unsatisfied(pointer: str, source: str) -> UnsatisfiedQuote:
    return UnsatisfiedQuote(
        f"The source has too few stretches that fit the quote at {pointer}: it is {source!r:.60}. "
        "Make the field optional, loosen its limits, or pass another source=.",
        "x-quote",
        pointer,
    )


class Placeholder(Term):
    """Where a quote's text would be. Only the closing mark follows."""

    least = 1
    heads = frozenset([1 << _MARK])

    def __init__(self, rule: QuoteRule):
        super().__init__()
        self.rule = rule

    def find(self) -> bytes:
        return b'"'

    def _derive(self, byte: int) -> Term:
        return EMPTY if byte == _MARK else NOTHING


def placeholder(rule: QuoteRule) -> Term:
    return cat(QUOTE, Placeholder(rule))


def substituted(
    nodes: list[Node], quotes: Mapping[Node, QuotedValue], term: Callable[[QuoteRule], Term]
) -> dict[Node, Node]:
    """A copy of each node, with no shortest text yet."""
    copies = {node: Node() for node in nodes}

    def copied(option: Term | Rule) -> Term | Rule:
        if isinstance(option, Term):
            return option
        rule = copy.copy(option)
        if isinstance(rule, ArrayRule):
            rule.items = [[Item(copies[node], hits) for node, hits in one] for one in rule.items]
        else:
            rule.members = [Member(key, copies[node], needed) for key, node, needed in rule.members]
            rule.witnesses = [(key, copies[node]) for key, node in rule.witnesses]
            rule.extras = [(key, copies[node]) for key, node in rule.extras]
        return rule

    for node, new in copies.items():
        if value := quotes.get(node):
            kept = (one for one in value.others if isinstance(one, Term) or one in node.options)
            new.options = [*map(term, value.rules), *map(copied, kept)]
        else:
            new.options = list(map(copied, node.options))
    return copies
