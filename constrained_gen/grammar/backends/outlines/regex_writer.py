"""A language as one regex for outlines_core.

outlines_core tries every token in every state before the first mask, so states are dear. Where an
exact regex would have very many, or cannot be written, this one admits more, and says so.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from constrained_gen.automata.json.graph import ArrayRule, Node, ObjectRule
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular import charsets, strings
from constrained_gen.automata.regular.multiples import Multiple
from constrained_gen.automata.regular.shortest import byte_classes
from constrained_gen.automata.regular.terms import (
    ANY_TEXT,
    NOTHING,
    Alt,
    Both,
    Cat,
    Chars,
    Not,
    Repeat,
    Term,
    Words,
)

_UNROLLED = 128  # states that one counted repeat may take
_TERM_STATES = 1500  # of one scalar or pattern; some short patterns have millions
_RANGES = 20  # of one class; `\w` has hundreds, and each adds states
_LONGEST = 5_000_000  # characters


class TooLarge(Exception):
    pass


class Piece(NamedTuple):
    text: str
    size: int = 1  # roughly its number of states


_NUMBER = Piece(r"[0-9eE.+\-]+")


def _join(*pieces: Piece) -> Piece:
    if sum(len(piece.text) for piece in pieces) > _LONGEST:
        raise TooLarge
    return Piece("".join(p.text for p in pieces), sum(p.size for p in pieces))


def _either(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return Piece(f"(?:{'|'.join(p.text for p in pieces)})", sum(p.size for p in pieces))


def _times(piece: Piece, low: int, high: int | None) -> Piece:
    counts = f"{{{low},{'' if high is None else high}}}"
    return Piece(f"(?:{piece.text}){counts}", piece.size * (low + 1 if high is None else high))


def _escape(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _literal(text: bytes) -> Piece:
    return Piece(_escape(text.decode()), len(text))


class RegexWriter:
    def __init__(self, language: Language, rough_numbers: bool = False):
        self.exact = True
        self._rough_numbers = rough_numbers
        self._is_json = language.whitespace is not None
        flexible = language.whitespace == "flexible"
        self._gap = Piece(r"(?: |(?:\n|\r\n?)[ \t]*)?", 3) if flexible else Piece("", 0)
        after = Piece(" ") if language.whitespace == "single_line" else self._gap
        self._comma, self._colon = (_join(self._gap, Piece(mark), after) for mark in ",:")
        self._nodes: dict[Node, Piece] = {}
        self.regex = self._node(language.root)

    def _node(self, node: Node) -> Piece:
        if node not in self._nodes:
            self._nodes[node] = _either([self._option(option) for option in node.options])
        return self._nodes[node]

    def _option(self, option: Term | ArrayRule | ObjectRule) -> Piece:
        if isinstance(option, Term):
            return self._scalar(option)
        body = self._items(option) if isinstance(option, ArrayRule) else self._members(option)
        inside = [_join(body, self._gap)] if body else []
        inside += [Piece("", 0)] if option.final(option.start) else []
        return _join(_literal(option.opener), self._gap, _either(inside), _literal(option.closer))

    def _items(self, rule: ArrayRule) -> Piece | None:
        choices = rule.items[: int(min(len(rule.items), rule.high))]
        nodes = [list(dict.fromkeys(item.node for item in choice)) for choice in choices]
        nodes = nodes[: nodes.index([]) if [] in nodes else None]
        if len(nodes) == 1 and len(rule.items) == 1:
            high = None if rule.high == math.inf else int(rule.high) - 1
            item = _either(list(map(self._node, nodes[0])))
            return _join(item, self._repeat(_join(self._comma, item), max(0, rule.low - 1), high))
        every = dict.fromkeys(node for choice in nodes for node in choice)
        return self._in_any_order(list(map(self._node, every)))

    def _members(self, rule: ObjectRule) -> Piece | None:
        keys = ((_either(list(map(_literal, one.keys))), one.node) for one in rule.members)
        pairs = [_join(key, self._colon, self._node(node)) for key, node in keys]
        extras = [
            _join(self._scalar(k), self._colon, self._node(n))
            for k, n in rule.extras + rule.witnesses
        ]
        if not pairs and extras:
            extra = _either(extras)
            return _join(extra, _times(_join(self._comma, extra), 0, None))
        if not (pairs and rule.members[0].required and rule.ordered) or extras:
            return self._in_any_order(pairs + extras)
        later = zip(pairs[1:], rule.members[1:], strict=True)
        return _join(pairs[0], *(_times(_join(self._comma, p), +m.required, 1) for p, m in later))

    def _in_any_order(self, members: list[Piece]) -> Piece | None:
        if not members:
            return None
        self.exact = False
        member = _either(members)
        return _join(member, _times(_join(self._comma, member), 0, None))

    def _repeat(self, piece: Piece, low: int, high: int | None) -> Piece:
        if (count := low if high is None else high) > 1 and count * piece.size > _UNROLLED:
            self.exact = False
            low, high = min(low, 1), None
        return _times(piece, low, high)

    def _scalar(self, term: Term) -> Piece:
        if isinstance(term, Alt) and self._is_json:
            return _either(list(dict.fromkeys(map(self._scalar, term.parts))))
        # A string is the only kind of JSON scalar that can hold a pattern.
        is_text = not self._is_json or term.after(ord('"')) is not NOTHING
        if is_text and not _is_tame(term):
            self.exact = False
            term = strings.any_spelling(0, None) if self._is_json else ANY_TEXT
        elif self._rough_numbers and not is_text and not isinstance(term, Words):
            self.exact = False
            return _NUMBER
        return self._term(term)

    def _term(self, term: Term) -> Piece:
        if isinstance(term, Chars):
            ranges = term.ranges
            if len(ranges) > _RANGES and ranges[-1][1] > 0x7F:
                self.exact = False
                ranges = charsets.union([*ranges, (0x80, 0xD7FF), (0xE000, 0x10FFFF)])
            spans = (f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges)
            return Piece(f"[{''.join(spans)}]", 1 if term.ranges[-1][1] < 0x80 else 10)
        if isinstance(term, Words):
            return _either([_literal(text) for text in sorted(term.texts)])
        if isinstance(term, Repeat):
            return self._repeat(self._term(term.parts[0]), term.low, term.high)
        if isinstance(term, Cat | Alt):
            pieces = list(map(self._term, term.parts))
            return _join(*pieces) if isinstance(term, Cat) else _either(pieces)
        self.exact = False
        if isinstance(term, Multiple):
            return self._term(term.spelling)
        # An intersection lies within each of its parts.
        parts = [p for p in term.parts if isinstance(term, Both) and not isinstance(p, Not)]
        widest = strings.KEY_TEXT if self._is_json else ANY_TEXT
        return min(map(self._term, parts or [widest]), key=lambda piece: piece.size)


def _is_tame(start: Term) -> bool:
    if isinstance(start, Words):
        return True
    found, seen = [start], {start}
    for term in found:
        for group in byte_classes(term.heads):
            if (after := term.after(group[0])) not in seen:
                seen.add(after)
                found.append(after)
        if len(found) > _TERM_STATES:
            return False
    return True
