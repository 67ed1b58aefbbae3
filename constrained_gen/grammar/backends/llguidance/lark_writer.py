"""A language as a grammar in llguidance's Lark dialect. Literals are escaped, so text stays text.

Where a rule `needs_check`, the grammar admits more, and `CheckedMatcher` refuses the rest.
"""

from __future__ import annotations

import json
import math
import re

from constrained_gen.automata.json.graph import ArrayRule, Node, ObjectRule
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.counted import Counted
from constrained_gen.automata.regular.numbers import Multiple
from constrained_gen.automata.regular.shortest import is_prefix_free
from constrained_gen.automata.regular.strings import KEY_TEXT, any_spelling, excepted
from constrained_gen.automata.regular.terms import ANY_TEXT, NOTHING, Term
from constrained_gen.concurrency import checkpoint
from constrained_gen.grammar.backends.whitespace import PUNCTUATION

_NEEDS_ESCAPE = re.compile(r"[^a-zA-Z0-9_]")
# The regex parser limits nesting, and a shared part would be spelt out once per use.
_INLINE_LENGTH = 2000
_INLINE_GROUPS = 60
_TRIE_FROM = 200  # words


def write(language: Language, without_patterns: bool = False) -> str:
    return _Writer(language, without_patterns).text()


def has_patterns(language: Language) -> bool:
    if language.whitespace is None:
        return not isinstance(language.root.options[0], terms.Words)
    options = [option for node in language.nodes for option in node.options]
    keys = (
        key
        for rule in options
        if isinstance(rule, ObjectRule)
        for key, _ in rule.extras + rule.witnesses
    )
    return any(isinstance(term, Term) and _has_pattern(term) for term in {*options, *keys})


class _Writer:
    def __init__(self, language: Language, without_patterns: bool):
        self._language, self._without_patterns = language, without_patterns
        self._terminals = _Terminals()
        self._names = {node: self._name(node, i) for i, node in enumerate(language.nodes)}
        self._lines = [f"start: {self._names[language.root]}"]
        self._rules: dict[str, str] = {}

    def _name(self, node: Node, index: int) -> str:
        """llguidance takes 65,000 symbols, so a value that is one terminal gets no rule."""
        first, *others = node.options
        return self._terminal(first) if isinstance(first, Term) and not others else f"v{index}"

    def _terminal(self, term: Term) -> str:
        if self._without_patterns and self._language.whitespace is None:
            term = ANY_TEXT
        elif self._without_patterns and _has_pattern(term):
            term = any_spelling(0, None)
        return self._terminals.name(term)

    def text(self) -> str:
        if self._language.whitespace is not None:
            gap, comma, colon = PUNCTUATION[self._language.whitespace]
            self._lines += [f"COMMA: /{comma}/", f"COLON: /{colon}/"]
            for name, (opener, closer) in (("ARRAY", "[]"), ("OBJECT", "{}")):
                self._lines += [f"{name}: /\\{opener}{gap}/", f"END_{name}: /{gap}\\{closer}/"]
        for node, name in self._names.items():
            if name.islower():
                self._lines.append(f"{name}: " + " | ".join(map(self._option, node.options)))
        return "\n".join(self._lines + self._terminals.lines)

    def _option(self, option: Term | ArrayRule | ObjectRule) -> str:
        if isinstance(option, Term):
            return self._terminal(option)
        if isinstance(option, ArrayRule):
            kind, body = "ARRAY", self._items(option)
        else:
            kind, body = "OBJECT", self._members(option)
        ways = [f"{kind} {body} END_{kind}"] if body else []
        if option.final(option.start):
            ways.append(f"{kind} {_literal(option.closer.decode())}")
        return " | ".join(ways)

    def _rule(self, body: str) -> str:
        checkpoint()
        if body not in self._rules:
            self._rules[body] = f"r{len(self._rules)}"
            self._lines.append(f"{self._rules[body]}: {body}")
        return self._rules[body]

    def _items(self, rule: ArrayRule) -> str:
        """One or more items; empty if there can be none."""

        def item(index: int) -> str:
            nodes = dict.fromkeys(entry.node for entry in rule.items[index])
            return "(" + " | ".join(self._names[node] for node in nodes) + ")"

        listed = int(min(len(rule.items) - 1, rule.high))
        body = ""
        if rule.high > listed:
            most = "" if rule.high == math.inf else int(rule.high) - listed - 1
            more = f"(COMMA {item(-1)}){{{max(0, rule.low - listed - 1)},{most}}}"
            body = item(-1) if most == 0 else f"{item(-1)} {more}"
        for index in reversed(range(listed)):
            tail = f" (COMMA {body}){'?' if index + 1 >= rule.low else ''}" if body else ""
            body = self._rule(item(index) + tail)
        return body

    def _members(self, rule: ObjectRule) -> str:
        """One or more members; empty if there can be none."""
        extra = " | ".join(
            self._pair(self._terminal(k), node) for k, node in rule.extras + rule.witnesses
        )
        extra = self._rule(extra) if extra else ""
        if not rule.ordered and len(rule.members) + bool(extra) > 1 and rule.members:
            return self._any_order(rule, extra)
        body = self._rule(f"{extra} (COMMA {extra})*") if extra else ""
        may_end = True
        for keys, node, required in reversed(rule.members):
            pair = self._pair(self._key(keys), node)
            ways = [pair] if may_end else []
            if body:
                ways += [f"{pair} COMMA {body}"] + ([] if required else [body])
            body, may_end = self._rule(" | ".join(ways)), may_end and not required
        return body

    def _any_order(self, rule: ObjectRule, extra: str) -> str:
        """A parametric rule, whose parameter has a bit for each key that has been written."""
        members = sorted(rule.members, key=lambda member: not member.required)
        pairs = [self._pair(self._key(keys), node) for keys, node, _ in members]
        bits = rule.ANY_ORDER_BITS
        required = sum(member.required for member in members[:bits])
        may_end = f" %if is_ones([0:{required}])" if required else ""
        # Repeats of the keys that have no bit are left to `CheckedMatcher`.
        free = self._rule(" | ".join(pairs[bits:])) if pairs[bits:] else ""
        one, more = f"p{len(self._lines)}", f"q{len(self._lines)}"
        ways = [f"{free} {more}::_"] if free else []
        for at, pair in enumerate(pairs[:bits]):
            is_next = f"bit_clear({at})"
            if rule.order != "any" and 0 < at < required:
                is_next = f"and({is_next}, bit_set({at - 1}))"
            ways.append(f"{pair} {more}::set_bit({at}) %if {is_next}")
        ways += [f"{extra} {more}::_{may_end if rule.order != 'any' else ''}"] if extra else []
        may_go_on = "" if free or extra else f" %if not(is_ones([0:{len(members)}]))"
        self._lines.append(f"{one}::_: " + " | ".join(ways))
        self._lines.append(f'{more}::_: ""{may_end} | COMMA {one}::_{may_go_on}')
        return f"{one}::0x0"

    def _key(self, keys: tuple[bytes, ...]) -> str:
        return self._terminals.name(terms.words(keys)) if keys[1:] else _literal(keys[0].decode())

    def _pair(self, key: str, node: Node) -> str:
        return f"{key} COLON {self._names[node]}"


class _Terminals:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Term, str] = {}

    def name(self, term: Term) -> str:
        if isinstance(term, Multiple | Counted):
            return self.name(term.spelling)  # `CheckedMatcher` does the rest
        if term not in self._names:
            self._names[term] = self._define(self._body(term))
        return self._names[term]

    def _define(self, body: str) -> str:
        checkpoint()
        name = f"T{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _body(self, term: Term) -> str:
        if isinstance(term, terms.Words):
            return self._words(sorted(text.decode() for text in term.texts))
        if (inline := _regex(term)) is not None:
            return f"/{inline}/"
        if (other_than := _other_than(term)) is not None:
            return f"{self.name(other_than[0])} & ~{self.name(other_than[1])}"
        names = [self.name(part) for part in term.parts]
        if isinstance(term, terms.Repeat):
            return names[0] + _times(term)
        if isinstance(term, terms.Not):
            return "~" + names[0]
        return {terms.Cat: " ", terms.Alt: " | ", terms.Both: " & "}[type(term)].join(names)

    def _words(self, texts: list[str], depth: int = 0) -> str:
        """A long list is split by first character, so that a step looks only at what still fits."""
        if len(texts) < _TRIE_FROM or depth > 40:
            return " | ".join(map(_literal, texts))
        tails: dict[str, list[str]] = {}
        for text in texts:
            tails.setdefault(text[:1], []).append(text[1:])
        return " | ".join(
            f"{_literal(head)} {self._define(self._words(rest, depth + 1))}"
            for head, rest in tails.items()
        )


def _other_than(term: Term) -> tuple[Term, Term] | None:
    """For any key but some: any key, and those, with their quotes.

    llguidance has a shortcut for the inside of strings, fifty times faster, which it takes only if
    the exception is outermost.
    """
    mark = terms.literal('"')
    if not isinstance(term, terms.Cat) or term.parts[::2] != (mark, mark) or len(term.parts) != 3:
        return None
    if (taken := excepted(term.parts[1])) is None:
        return None
    parts = taken.parts if isinstance(taken, terms.Alt) else (taken,)
    quoted = (
        terms.words(b'"%s"' % text for text in one.texts)
        if isinstance(one, terms.Words)
        else terms.cat(mark, one, mark)
        for one in parts
    )
    return terms.cat(mark, KEY_TEXT, mark), terms.alt(*quoted)


def _has_pattern(term: Term) -> bool:
    """Whether it is a JSON string with rules for its characters. Those may take endless states."""
    if isinstance(term, terms.Words) or term.after(ord('"')) is NOTHING or _other_than(term):
        return False
    run = term.parts[1] if isinstance(term, terms.Cat) and len(term.parts) == 3 else None
    return not (isinstance(run, terms.Repeat) and run.simple and is_prefix_free(run.parts[0]))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@memoized
def _regex(term: Term) -> str | None:
    """None for a term that needs terminals for its parts."""
    if isinstance(term, terms.Chars):
        spans = (
            _escape(chr(a)) + ("" if a == b else "-" + _escape(chr(b))) for a, b in term.ranges
        )
        return f"[{''.join(spans)}]"
    if not term.simple:
        return None
    parts = [text for text in map(_regex, term.parts) if text is not None]
    if len(parts) < len(term.parts):
        return None
    if isinstance(term, terms.Words):
        texts = [_escape(text.decode()) for text in sorted(term.texts)]
        text = texts[0] if len(texts) == 1 and texts[0] else f"({'|'.join(texts)})"
    elif isinstance(term, terms.Repeat):
        needs_group = isinstance(term.parts[0], terms.Cat | terms.Repeat | terms.Words)
        text = (f"({parts[0]})" if needs_group else parts[0]) + _times(term)
    else:
        text = "".join(parts) if isinstance(term, terms.Cat) else f"({'|'.join(parts)})"
    return text if len(text) < _INLINE_LENGTH and text.count("(") < _INLINE_GROUPS else None


def _times(term: terms.Repeat) -> str:
    return f"{{{term.low},{'' if term.high is None else term.high}}}"


def _escape(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"\\x{{{ord(match[0]):x}}}", text)
