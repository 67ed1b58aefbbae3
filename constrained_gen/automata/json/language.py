"""The texts of one constraint.

A schema is compiled once, with any string instead of a quote. A source only narrows that, in a copy
of the graph that has a term for each quote.
"""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from constrained_gen import limits
from constrained_gen.automata.json.graph import (
    ArrayRule,
    Item,
    Layout,
    Member,
    Node,
    ObjectRule,
    Rule,
    reachable,
)
from constrained_gen.automata.json.machine import LEXEME, Machine
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.json.shortest_values import Bounds, assign_shortest
from constrained_gen.automata.regular import strings
from constrained_gen.automata.regular.counted import (
    holds_counted,
    is_slow,
    is_slow_string,
    tabulated_text,
)
from constrained_gen.automata.regular.numbers import Multiple
from constrained_gen.automata.regular.patterns import PatternError
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.substrings import QuoteRule, Source
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term, cat
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import UnsupportedSchema

_STATES = 5000  # past this many, new texts start on a fresh machine
_MARK = ord('"')


class Language:
    def __init__(
        self,
        root: Node,
        whitespace: str | None,
        quotes: Mapping[Node, QuotedValue] | None = None,
        quote_refusal: Callable[[], UnsupportedSchema] | None = None,
    ):
        """`whitespace` is None for text that is not JSON; then `root` has one term.

        The nodes in `quotes` take any string, until `with_source` narrows them.
        """
        self.root = root
        self.whitespace = whitespace
        self.nodes = reachable(root)
        self._quote_refusal = quote_refusal
        self._quotes = {n: quotes[n] for n in self.nodes if n in quotes} if quotes else {}
        self._layout = layout_of(whitespace)
        self._machines: dict[tuple[bool, bool], Machine] = {}

        rules = [rule for node in self.nodes for rule in node.rules]
        self._unique = any(isinstance(rule, ArrayRule) and rule.unique for rule in rules)
        loose = [rule for rule in rules if rule.needs_check]
        terms = (term for node in self.nodes for term in node.terms)
        inexact = any(isinstance(term, Multiple) or holds_counted(term) for term in terms)
        # With two array or two object options in a node, a bracket does not say which it opens.
        is_unambiguous = all(len(n.rules) == len(set(map(type, n.rules))) for n in self.nodes)
        # The common `set[str]` needs only the scanner: a repeated string can go on to be a new one.
        has_only_sets = self._unique and not inexact and all(map(_is_set_of_strings, loose))
        self.unique_strings = has_only_sets and is_unambiguous
        # Whether a grammar admits more than this language, repeated strings and depth aside.
        self.needs_check = inexact or (bool(loose) and not self.unique_strings)
        self.free_keys = any(isinstance(rule, ObjectRule) and rule.extras for rule in rules)
        # Whether a backend's grammar and the machine are in the same term at every point.
        self.is_deterministic = is_unambiguous and not any(
            rule.counters if isinstance(rule, ArrayRule) else rule.witnesses for rule in rules
        )
        self.height = _height(self.nodes)
        self.nests_freely = self.height > limits.OUTPUT_DEPTH

    @staticmethod
    def of_text(term: Term) -> Language:
        return Language(Node([term], shortest(term)), None)

    def edited(self) -> Language:
        """The language of the same graph, once options have been taken out of it."""
        assign_shortest(self.root, self._layout)
        return Language(self.root, self.whitespace, self._quotes, self._quote_refusal)

    @property
    def has_quotes(self) -> bool:
        return bool(self._quotes or self._quote_refusal)

    def check_quotes(self) -> None:
        """Raises `UnsupportedSchema` for an "x-quote" that no source could make enforceable."""
        if self._quote_refusal:
            raise self._quote_refusal()

    def with_source(self, source: Source) -> Language:
        """The texts whose quotes are in `source`. Raises `UnsatisfiedQuote` if there are none."""
        self.check_quotes()
        for value in self._quotes.values():
            try:
                for rule in value.rules:
                    source.term(rule)
            except PatternError as error:
                message = f"Cannot enforce 'x-quote' at {value.pointer}: {error}."
                raise UnsupportedSchema(message, "x-quote", value.pointer) from None
        copies = self._substituted(source.term)
        if copies[self.root].text is None:
            # If each has a value, they are too few for an array of unique items.
            node = min(self._quotes, key=lambda node: copies[node].text is not None)
            pointer = self._quotes[node].pointer
            message = (
                f"The source has too few passages that fit the quote at {pointer}: it is "
                f"{source.text!r:.60}. Make the field optional, loosen its limits, or pass another "
                "source=."
            )
            raise UnsatisfiedQuote(message, "x-quote", pointer)
        return Language(copies[self.root], self.whitespace)

    def has_independent_quotes(self, source: Source) -> bool:
        """Whether the source changes nothing but what is inside the quotes."""
        return self.is_deterministic and all(
            value.is_independent and source.term(value.rules[0]) is not NOTHING
            for value in self._quotes.values()
        )

    @cached_property
    def with_placeholders(self) -> Language:
        """With a `Placeholder` for the text of each quote, so that it serves every source."""
        copies = self._substituted(lambda rule: cat(strings.QUOTE, Placeholder(rule)))
        return Language(copies[self.root], self.whitespace)

    def _substituted(self, term: Callable[[QuoteRule], Term]) -> dict[Node, Node]:
        copies = _copies(self.nodes, self._quotes, term)
        assign_shortest(copies[self.root], self._layout)
        return copies

    def start(self, relaxed: bool = False, tabulated: bool = False) -> Position:
        """`Machine` explains the options."""
        machine = self._machines.get(key := (relaxed, tabulated and self.has_slow_terms))
        if machine is None or len(machine.states) > _STATES:
            machine = self._machines[key] = Machine(self.root, self._layout, *key)
        if self.whitespace is None:
            (term,) = self.root.terms
            frame = LEXEME, tabulated_text(term) if tabulated else term, 0
            return Position(machine.state([(frame, machine.end)]), None, math.inf)
        return Position(machine.start, Scan(self._unique), self.depth_limit)

    @cached_property
    def has_slow_terms(self) -> bool:
        """Whether `tabulated` may change anything."""
        own = (term for node in self.nodes for term in node.terms)
        return any(map(is_slow if self.whitespace is None else is_slow_string, own))

    def worst_ending(self, depth: int) -> float:
        """No point within `depth` levels of nesting needs more bytes than this to finish."""
        return math.inf if self.needs_check else self._bounds.worst(depth)

    @cached_property
    def depth_limit(self) -> float:
        """Parsers and validators recurse, and fail on documents that are nested too deeply."""
        return limits.OUTPUT_DEPTH + self.headroom if self.nests_freely else math.inf

    @cached_property
    def headroom(self) -> int:
        """The most levels that finishing a document can add."""
        return max(depth_of(node.text or b"") for node in self.nodes) + 1

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self.nodes, self._layout)


def layout_of(whitespace: str | None) -> Layout:
    return Layout(b", ", b": ") if whitespace == "single_line" else Layout()


def _is_set_of_strings(rule: Rule) -> bool:
    if not isinstance(rule, ArrayRule) or rule.counters:
        return False
    options = (option for node in rule.children() for option in node.options)
    return all(isinstance(option, Term) and strings.is_free(option) for option in options)


def depth_of(text: bytes) -> int:
    if text[:1] not in (b"[", b"{"):
        return 0
    level, depth = [json.loads(text)], 0
    while level := [value for value in level if isinstance(value, list | dict)]:
        level = [v for one in level for v in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


def _height(nodes: list[Node]) -> int:
    """The deepest nesting, counted no further than just past the limit."""
    level, height = {nodes[0]}, -1
    while level and height <= limits.OUTPUT_DEPTH:
        deeper = {child for node in level for child in node.children()}
        if deeper == level:
            return limits.OUTPUT_DEPTH + 1
        level, height = deeper, height + 1
    return height


class QuotedValue(NamedTuple):
    """A node that may be a quote."""

    rules: tuple[QuoteRule, ...]
    others: tuple[Term | Rule, ...]  # the options that stay once there is a source
    pointer: str
    is_independent: bool  # whether a source changes only its own text, and nothing around it


class UnsatisfiedQuote(UnsupportedSchema):
    """The schema has no value with this source, though it may with another."""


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


def _copies(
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
