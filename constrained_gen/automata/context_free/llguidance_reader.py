"""An ambiguous grammar in llguidance's dialect of Lark, on which llguidance's own work would grow
with every token. llguidance must have compiled it, so its syntax is not checked here."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from itertools import product
from typing import Any

import regex
from lark import LarkError, Tree
from lark.load_grammar import load_grammar

from constrained_gen.automata.context_free.boundaries import Boundaries
from constrained_gen.automata.context_free.earley import Parser, matched
from constrained_gen.automata.context_free.first_match import longest_match
from constrained_gen.automata.context_free.lark_reader import LarkReader
from constrained_gen.automata.context_free.rules import Rules
from constrained_gen.automata.context_free.stacks import Column
from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import PatternError, parse
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import ConstraintError

_PIECE = regex.compile(
    r"""(?P<comment>(?://|\#).*|%llguidance\s*\{\s*\})
    |(?P<text>"(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)+/)
    |%(?P<block>\w+)\s*(?P<braces>\{(?:(?&text)|[^{}"]|(?&braces))*+\})
    |\{\s*(?P<low>\d*)\s*(?P<comma>,?)\s*(?P<high>\d*)\s*\}
    |(?P<name>[a-zA-Z_][\w-]*)
     (?:(?:\[capture(?:=(?&text))?\]|(?P<attributes>\[(?:(?&text)|[^]"])*\]))(?=\s*:))?
    |(?P<operator>&|~(?!\s*\d))""",
    regex.VERBOSE,
)
# Those of `common` that llguidance reads otherwise than Lark does.
_COMMON = r"""
%override ESCAPED_STRING: /"([^"\\]|\\.)*"/
%override C_COMMENT: /\/\*([^*]|\*+[^*\/])*\*+\//
"""
_RUST_CLASS = re.compile(r"\[\^?.[^]]*(\[|&&|--|~~)|\[\^?\[")  # with classes or operators inside
_REMEDY = "Without %json, [lazy] and the like, far more ambiguity is within the limit."
_LONGEST = 20_000  # characters, which Lark takes most of a second to load
_SEARCHED = 20_000  # the parser's size at which the search for ambiguity gives up


def read_ambiguous(text: str) -> Rules | str | None:
    """None unless it is found to be ambiguous. If it has what only llguidance can match, such as
    `%json`, the message for a row that costs too much."""
    if len(text) > _LONGEST:
        return None
    try:
        reader = _Reader(text)
        rules = reader.read()
    except (LarkError, ConstraintError, OSError, KeyError, RecursionError, ValueError):
        return None
    parser = Parser(rules, Boundaries(rules))
    for _ in _search(parser):
        if parser.is_ambiguous and reader.is_exact:
            return rules
    return f"{parser.fault()} {_REMEDY}" if parser.is_ambiguous else None


def _search(parser: Parser) -> Iterator[Column]:
    """Reads sequences of terminals, the shortest first."""
    columns, visits = [parser.root], Counter[object]()
    for column in columns:
        for (_, term), terminal in product(parser.starts(column), column.terminals):
            if parser.size > _SEARCHED:
                return
            term = term.after_text(shortest(parser.rules.term(terminal)) or b"")
            yield (after := column.after(tuple({terminal, *matched(term)})))
            # Columns differ without end in what lies below. Their top frames do not.
            visits[frames := frozenset(after.kernel)] += 1
            columns += [after] * (visits[frames] <= 3)


class _Reader(LarkReader):
    def __init__(self, text: str):
        self.is_exact = True
        grammar, _ = load_grammar(_PIECE.sub(self._as_lark, text), "<string>", [_common], False)  # type: ignore[no-untyped-call]
        super().__init__(grammar)

    def _finish(self) -> Rules:
        self._builder.join_terminals()
        return self._builder.rules()

    def _as_lark(self, piece: Any) -> str:
        """What Lark lacks becomes something of the same shape, and the reading is then inexact."""
        self.is_exact &= not (piece["block"] or piece["attributes"] or piece["operator"])
        if piece["comment"] or piece["block"] == "llguidance":
            return ""
        if piece["block"]:
            return f'"<{piece.start()}>"'
        if piece["operator"]:
            return "|" if piece[0] == "&" else ""
        if piece["low"] is not None:
            high = piece["high"] or -1 if piece["comma"] else piece["low"]
            return f"~{piece['low'] or 0}..{high}"
        found: str = piece["name"].replace("-", "_0_") if piece["name"] else piece[0]
        return found

    def _times(self, marks: list[Any]) -> tuple[int, int | None]:
        low, high = super()._times(marks)
        return low, None if high == -1 else high

    def _term(self, tree: Any) -> Term:
        return longest_match([(0, self._any_match(tree))])

    def _any_match(self, tree: Tree[Any]) -> Term:
        if tree.data == "literal":
            return self._literal(str(tree.children[0]))
        if tree.data == "range":
            low, high = (ord(json.loads(str(end))) for end in tree.children)
            return terms.chars(((low, high),))
        parts = [self._any_match(part) for part in tree.children if isinstance(part, Tree)]
        if tree.data in ("expr", "maybe"):
            return terms.repeat(parts[0], *self._times(tree.children[1:] or ["?"]))
        return (terms.alt if tree.data == "expansions" else terms.cat)(*parts)

    def _literal(self, text: str) -> Term:
        body, _, flags = text[1:].rpartition(text[0])
        pattern = body if text[0] == "/" else re.escape(json.loads(f'"{body}"'))
        try:
            if not _RUST_CLASS.search(re.sub(r"\\.", "x", pattern)) and "x" not in flags:
                return parse(f"(?{flags}:{pattern})", wide=True, dialect=Dialect.RUST)
        except PatternError:
            pass
        self.is_exact = False
        return terms.literal(text)


def _common(folder: object, name: str) -> tuple[str, str]:
    return name, (files("lark") / "grammars" / name).read_text("utf-8") + _COMMON
