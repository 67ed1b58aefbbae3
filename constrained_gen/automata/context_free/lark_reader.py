"""A Lark grammar as the `lark` package reads it, with its default parser and lexer.

One in llguidance's dialect is read only if it is ambiguous, as llguidance's own work would then
grow with every token.
"""

from __future__ import annotations

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any

import regex
from lark import LarkError, Token, Tree
from lark.lexer import PatternStr
from lark.load_grammar import PrepareLiterals, TerminalTreeToPattern, load_grammar

from constrained_gen.automata.context_free.boundaries import Boundaries, without_dead_ends
from constrained_gen.automata.context_free.earley import Column, Parser, matched
from constrained_gen.automata.context_free.first_match import (
    first_match,
    hidden_match,
    longest_match,
)
from constrained_gen.automata.context_free.rules import REPEATS, RuleBuilder, Rules, Symbol
from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import PatternError, parse
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import Term, literal
from constrained_gen.errors import ConstraintError

# The inside of `common.ESCAPED_STRING`, and the same without a lookbehind.
_ESCAPED = r".*?(?<!\\)(\\\\)*?", r"(?:[^\\\n]|\\.)*?"
_FILE_IMPORT = re.compile(r"%import\s*\.")
_MOST_TEMPLATES = 1000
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


def read_lark(text: str) -> Rules | None:
    """None if `lark` cannot read it. llguidance then reads it, or names the error."""
    if _FILE_IMPORT.search(text):
        return None
    try:
        grammar, _ = load_grammar(text, "<string>", [], False)  # type: ignore[no-untyped-call]
        return _LarkReader(grammar).read()
    except (LarkError, PatternError, OSError, KeyError, RecursionError, UnicodeError, re.error):
        return None


class _LarkReader:
    """Lark's own BNF has a production for each choice of optional parts, so this makes its own."""

    def __init__(self, grammar: Any):
        self._ignored = grammar.ignore
        self._rule_trees = {str(name): (names, tree) for name, names, tree, _ in grammar.rule_defs}
        self._terminal_trees = {str(name): tree for name, (tree, _) in grammar.term_defs if tree}
        self._builder = RuleBuilder("start")
        self._terms: dict[str, Term] = {}
        self._terminal = cache(lambda name: self._term(self._terminal_trees[name]))

    def read(self) -> Rules:
        for symbol, name, given in self._builder.undefined():
            if len(self._builder.referenced) > len(self._rule_trees) + _MOST_TEMPLATES:
                raise ConstraintError("The grammar's templates expand without end. Use rules.")
            parameters, tree = self._rule_trees[name]
            arguments = dict(zip(parameters, given, strict=False))
            self._builder.define(symbol, [self._body(way, arguments) for way in tree.children])
        for name in self._ignored:
            self._builder.ignore(name, self._terminal(name))
        return self._finish()

    def _finish(self) -> Rules:
        rules = without_dead_ends(self._builder.rules())
        for pattern, term in self._terms.items():
            if (text := hidden_match(term)) is not None:
                warnings.warn(
                    f"In the grammar, /{pattern:.60}/ never matches {text!r:.40}, since Lark takes "
                    "the first alternative that fits. Put the longer one first, or add the line "
                    "%llguidance {} to take the longest match.",
                    stacklevel=2,
                )
        return rules

    def _body(self, tree: Any, arguments: dict[str, tuple[Symbol, ...]]) -> list[Symbol]:
        builder = self._builder
        if not isinstance(tree, Tree):
            if tree.name in arguments:
                return list(arguments[tree.name])
            if tree.is_term:
                return builder.terminal(str(tree.name), self._terminal(tree.name))
            return builder.reference(str(tree.name))
        children: list[Any] = tree.children
        first, *others = children or [None]
        if tree.data in ("literal", "range"):
            assert isinstance(first, Token)
            name = "..".join(map(str, tree.children))
            return [] if name == '""' else builder.terminal(name, self._term(Tree("value", [tree])))
        if tree.data == "expansion":
            return [symbol for part in tree.children for symbol in self._body(part, arguments)]
        if tree.data == "expansions":
            return builder.choice([self._body(way, arguments) for way in tree.children])
        if tree.data == "template_usage":
            given = (tuple(self._body(argument, arguments)) for argument in others)
            return builder.reference(str(first.name), tuple(given))
        body = self._body(first, arguments)
        if tree.data == "expr":
            low, high = self._times(others)
            if high is not None and not 0 <= low <= high:
                raise ConstraintError(f"The grammar has the empty range ~{low}..{high}.")
            return builder.repeat(body, low, high)
        return builder.repeat(body, 0, 1) if tree.data == "maybe" else body

    def _times(self, marks: list[Any]) -> tuple[int, int | None]:
        return REPEATS.get(marks[0]) or (int(marks[1]), int(marks[-1]))

    def _term(self, tree: Any) -> Term:
        pattern = (PrepareLiterals() * TerminalTreeToPattern()).transform(copy.deepcopy(tree))
        if isinstance(pattern, PatternStr) and not pattern.flags:
            return literal(pattern.value)
        text = pattern.to_regexp().replace(*_ESCAPED)
        if text not in self._terms:
            self._terms[text] = first_match(text)
        return self._terms[text]


def read_ambiguous(text: str) -> Rules | str | None:
    """The rules of a grammar in llguidance's dialect, if it is found to be ambiguous; else None.

    If only llguidance can match it, as with `%json`, the message for a row that costs too much.
    """
    if len(text) > _LONGEST:
        return None
    try:
        reader = _LlguidanceReader(text)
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


class _LlguidanceReader(_LarkReader):
    """llguidance must have compiled the grammar, so its syntax is not checked here."""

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
