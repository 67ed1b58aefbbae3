"""A Lark grammar as the `lark` package reads it, with its default parser and lexer."""

from __future__ import annotations

import copy
import re
import warnings
from functools import cache
from typing import Any

from lark import LarkError, Token, Tree
from lark.lexer import PatternStr
from lark.load_grammar import PrepareLiterals, TerminalTreeToPattern, load_grammar

from constrained_gen.automata.context_free.boundaries import without_dead_ends
from constrained_gen.automata.context_free.first_match import first_match, hidden_match
from constrained_gen.automata.context_free.rules import REPEATS, RuleBuilder, Rules, Symbol
from constrained_gen.automata.regular.patterns import PatternError
from constrained_gen.automata.regular.terms import Term, literal
from constrained_gen.errors import ConstraintError

# The inside of `common.ESCAPED_STRING`, and the same without a lookbehind.
_ESCAPED = r".*?(?<!\\)(\\\\)*?", r"(?:[^\\\n]|\\.)*?"
_FILE_IMPORT = re.compile(r"%import\s*\.")
_MOST_TEMPLATES = 1000


def read_lark(text: str) -> Rules | None:
    """None for what only llguidance's dialect may have. That covers errors, which it then names."""
    if _FILE_IMPORT.search(text):
        return None
    try:
        grammar, _ = load_grammar(text, "<string>", [], False)  # type: ignore[no-untyped-call]
        return LarkReader(grammar).read()
    except (LarkError, PatternError, OSError, KeyError, RecursionError, UnicodeError, re.error):
        return None


class LarkReader:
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
        for regex, term in self._terms.items():
            if (text := hidden_match(term)) is not None:
                warnings.warn(
                    f"In the grammar, /{regex:.60}/ never matches {text!r:.40}, since Lark takes "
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
        regex = pattern.to_regexp().replace(*_ESCAPED)
        if regex not in self._terms:
            self._terms[regex] = first_match(regex)
        return self._terms[regex]
