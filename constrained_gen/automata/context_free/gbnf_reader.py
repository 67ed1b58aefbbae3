"""A grammar in GBNF, the notation of llama.cpp.

GBNF has no lexer: a text fits if it can be split in any way that the rules allow. Each part without
recursion becomes one terminal, which may end wherever it matches.
"""

from __future__ import annotations

import contextlib
import graphlib
import itertools
import re

from constrained_gen import limits
from constrained_gen.automata.context_free.rules import REPEATS, RuleBuilder, Rules, Symbol
from constrained_gen.automata.regular import charsets, terms
from constrained_gen.automata.regular.patterns import Choice, Item, Loop, walk
from constrained_gen.automata.regular.shortest import is_prefix_free
from constrained_gen.automata.regular.terms import Term
from constrained_gen.concurrency import checkpoint
from constrained_gen.errors import ConstraintError

_PIECE = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<rule>[\w-]+)[ \t]*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*)"
    |\[(?P<set>(?:[^\]\\]|\\.)*)\]
    |\{\s*(?P<times>\d+\s*(?:,\s*\d*\s*)?)\}
    |(?P<mark>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHAR = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{char: char for char in '\\"[]-'}}
# Limits for one terminal: levels, parts in a row, optional parts in a row, an inner repeat's count.
_DEEPEST, _LONGEST, _OPTIONAL, _COUNTED = 40, 200, 8, 8


class _Reference(Term):
    """A rule's name, as a leaf of the syntax tree."""

    def __init__(self, name: str):
        super().__init__()
        self.name = name


def is_gbnf(text: str) -> bool:
    first = next((one for one in _PIECE.finditer(text) if one.lastgroup != "space"), None)
    return bool(first and first["rule"])


def read_gbnf(text: str) -> Rules:
    try:
        return _Lowering(_Parser(text).rules()).run()
    except RecursionError:
        raise ConstraintError("The GBNF grammar's groups are nested too deeply.") from None


class _Parser:
    def __init__(self, text: str):
        self._text = text
        self._pieces = (one for one in _PIECE.finditer(text) if one.lastgroup != "space")
        self._piece = next(self._pieces, None)
        self._used: dict[str, re.Match[str]] = {}

    def rules(self) -> dict[str, Choice]:
        rules: dict[str, Choice] = {}
        while piece := self._piece:
            if not piece["rule"]:
                is_lark = not rules and re.search(r"(?m)^\W?start\s*:(?!:)", self._text)
                hint = ". For a Lark grammar, use lark()" if is_lark else ""
                raise self._error(piece, f"expected a rule, as in `name ::= ...`{hint}")
            if piece["rule"] in rules:
                raise self._error(piece, f"the rule {piece['rule']} is defined twice")
            self._take()
            rules[piece["rule"]] = self._choice()
        for name, piece in self._used.items():
            if name not in rules:
                raise self._error(piece, f"the rule {name} is not defined")
        if "root" not in rules:
            raise ConstraintError("A GBNF grammar begins at a rule named root. Add one.")
        return rules

    def _take(self) -> None:
        self._piece = next(self._pieces, None)

    def _choice(self) -> Choice:
        ways: list[list[Item]] = [[]]
        while (piece := self._piece) and not piece["rule"] and piece[0] != ")":
            self._take()
            if piece[0] == "|":
                ways.append([])
            elif ways[-1] and (piece[0] in REPEATS or piece["times"]):
                ways[-1].append(Loop((ways[-1].pop(),), *self._times(piece)))
            else:
                ways[-1].append(self._atom(piece))
        return Choice(tuple(map(tuple, ways)))

    def _times(self, piece: re.Match[str]) -> tuple[int, int | None]:
        if piece[0] in REPEATS:
            return REPEATS[piece[0]]
        counts = [count.strip() for count in piece["times"].split(",")]
        low, high = int(counts[0]), int(counts[-1]) if counts[-1] else None
        if low > (limits.SHORTEST_OUTPUT if high is None else min(high, limits.SHORTEST_OUTPUT)):
            raise self._error(
                piece, f"the minimum is over the maximum, or {limits.SHORTEST_OUTPUT:,}"
            )
        return low, high

    def _atom(self, piece: re.Match[str]) -> Item:
        if name := piece["name"]:
            self._used.setdefault(name, piece)
            return _Reference(name)
        if piece["text"] is not None:
            characters = (self._char(piece, one) for one in _CHAR.findall(piece["text"]))
            return terms.literal("".join(characters))
        if piece["set"] is not None:
            return self._set(piece)
        if piece[0] == ".":
            return terms.ANY_CHAR
        if piece[0] == "(":
            group = self._choice()
            if self._piece is None or self._piece[0] != ")":
                raise self._error(piece, "this bracket is never closed")
            self._take()
            return group
        if piece[0] in "<!":
            raise self._error(piece, "tokens cannot be matched; write their text as a literal")
        raise self._error(piece, "expected a literal, a class, a group or a rule's name")

    def _set(self, piece: re.Match[str]) -> Term:
        negated = piece["set"].startswith("^")
        spelt, spans, at = _CHAR.findall(piece["set"][negated:]), [], 0
        while at < len(spelt):
            last = at + 2 if spelt[at + 1 : at + 2] == ["-"] and at + 2 < len(spelt) else at
            spans.append((ord(self._char(piece, spelt[at])), ord(self._char(piece, spelt[last]))))
            at = last + 1
        if any(low > high for low, high in spans):
            raise self._error(piece, "a range in this class runs backwards")
        ranges = charsets.union(spans)
        return terms.chars(charsets.minus(charsets.EVERY, ranges) if negated else ranges)

    def _char(self, piece: re.Match[str], spelt: str) -> str:
        point = int(spelt[2:], 16) if len(spelt) > 2 else ord(_ESCAPES.get(spelt[1:], spelt[0]))
        if len(spelt) == 2 and spelt[1] not in _ESCAPES:
            raise self._error(piece, f"{spelt} is no escape of GBNF")
        if point > 0x10FFFF or (0xD800 <= point <= 0xDFFF and piece["set"] is None):
            raise self._error(piece, f"{spelt!a} is no character")
        return chr(point)

    def _error(self, piece: re.Match[str], reason: str) -> ConstraintError:
        line = self._text.count("\n", 0, piece.start()) + 1
        return ConstraintError(f"Line {line} of the GBNF grammar, at {piece[0]!r:.40}: {reason}.")


class _Lowering:
    def __init__(self, rules: dict[str, Choice]):
        self._rules, self._builder = rules, RuleBuilder("root")
        self._regular: dict[int, tuple[Term, int] | None] = {}  # by the id of a node
        self._by_name: dict[str, tuple[Term, int] | None] = {}

    def run(self) -> Rules:
        order = graphlib.TopologicalSorter({name: _names(one) for name, one in self._rules.items()})
        with contextlib.suppress(graphlib.CycleError):  # it still yields the rules before a cycle
            order.prepare()
        while ready := order.get_ready():
            for name in ready:
                self._by_name[name] = self._term(self._rules[name])
            order.done(*ready)
        for symbol, name, _ in self._builder.undefined():
            self._builder.define(symbol, [self._body(self._rules[name])])
        return self._builder.rules()

    def _term(self, node: Item) -> tuple[Term, int] | None:
        """As one terminal, with its depth; None if it is recursive or too large."""
        checkpoint()
        if isinstance(node, Term):
            return self._by_name.get(node.name) if isinstance(node, _Reference) else (node, 0)
        if isinstance(node, Choice | Loop) and id(node) not in self._regular:
            self._regular[id(node)] = self._combine(node)
        return self._regular[id(node)]

    def _combine(self, node: Choice | Loop) -> tuple[Term, int] | None:
        parts = [[found for found in map(self._term, way) if found] for way in node.ways]
        depth = 1 + max((depth for way in parts for _, depth in way), default=0)
        if list(map(len, parts)) != list(map(len, node.ways)) or depth > _DEEPEST:
            return None
        sequences = [terms.cat(*(term for term, _ in way)) for way in parts]
        for sequence in sequences:  # rules are the cheaper way to read these
            runs = itertools.groupby(part.nullable for part in sequence.parts)
            optional = max((len(list(run)) for nullable, run in runs if nullable), default=0)
            if len(sequence.parts) > _LONGEST or optional > _OPTIONAL:
                return None
        term = terms.alt(*sequences)
        if not isinstance(node, Loop):
            return term, depth
        # A term keeps every count that the text may have reached, and the parser only the best.
        if (count := node.high or node.low) > 1 and not is_prefix_free(term):
            return None
        return terms.repeat(term, node.low, node.high), _DEEPEST if count > _COUNTED else depth

    def _body(self, node: Item) -> list[Symbol]:
        builder = self._builder
        if regular := self._term(node):
            return [] if regular[0] is terms.EMPTY else builder.terminal(builder.rule, regular[0])
        if isinstance(node, Loop):
            return builder.repeat(self._body(node.body[0]), node.low, node.high)
        if isinstance(node, Choice):
            bodies = ([self._body(part) for part in way] for way in node.ways)
            return builder.choice([list(itertools.chain(*way)) for way in bodies])
        assert isinstance(node, _Reference)
        return builder.reference(node.name)


def _names(rule: Choice) -> list[str]:
    return [item.name for item in walk([rule]) if isinstance(item, _Reference)]
