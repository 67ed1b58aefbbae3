"""outlines_core, given a regex that we write: its own translation of schemas ignores keywords.

It knows only regular languages, so JSON that nests without bound is refused.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import outlines_core

from constrained_gen.automata.json.graph import ArrayRule, Node, ObjectRule, Rule, reachable
from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular import charsets, strings, terms
from constrained_gen.automata.regular.numbers import Multiple
from constrained_gen.automata.regular.shortest import derivatives
from constrained_gen.automata.regular.terms import ANY_TEXT, NOTHING, Term
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar.backends.base import Grammar, Matcher, StackMatcher, TokenBitmask
from constrained_gen.grammar.backends.checked import checked
from constrained_gen.grammar.backends.languages import language_of
from constrained_gen.grammar.backends.whitespace import bound_indentation
from constrained_gen.masks.bits import pack
from constrained_gen.schema.pointers import keys_of, pointer_to
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, RegexSpec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_FEW_STATES, _STATES = 1000, 12_000
_REMEDY = 'Simplify it, or use engine="llguidance".'
_UNROLLED = 128  # states that one counted repeat may take
_TERM_STATES = 1500  # of one scalar or pattern; some short patterns have millions
_RANGES = 20  # of one class; `\w` has hundreds, and each adds states
_LONGEST = 5_000_000  # characters

# Keywords that hold one subschema, or several; that may nest; and that limit the type.
_ONE = ("items", "additionalItems", "additionalProperties", "then", "else")
_MANY = ("properties", "patternProperties", "prefixItems", "items", "allOf", "anyOf", "oneOf")
_COMPOSING = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "properties", "items")
_TYPING = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "properties", "items"}


def compile_grammar(spec: JsonSpec | RegexSpec | ChoiceSpec, vocabulary: Vocabulary) -> Grammar:
    language = language_of(spec, vocabulary)
    if isinstance(spec, JsonSpec):
        language = _finite(language, spec)
    try:
        writer = RegexWriter(language)
        if writer.regex.size > _FEW_STATES or not writer.exact:
            writer = RegexWriter(language, rough_numbers=True)
        if writer.regex.size > _STATES:
            raise TooLarge
    except TooLarge:
        raise UnsupportedSchema(
            f"The outlines engine would need over {_STATES:,} states for this constraint. {_REMEDY}"
        ) from None
    language.needs_check |= not writer.exact
    grammar: Grammar = IndexGrammar(writer.regex.text, vocabulary, language)
    return checked(bound_indentation(grammar, language, vocabulary), language, vocabulary)


class IndexGrammar(Grammar):
    def __init__(self, regex: str, vocabulary: Vocabulary, language: Language):
        self.language = language
        # Without the anchor it stops at the first alternative that matches, so `a|ab` loses "ab".
        # It refuses an anchor that the empty text can reach, hence the letter in front.
        try:
            self.index = outlines_core.Index(f"x(?:{regex})\\z", _tokens(vocabulary))
        except ValueError as error:
            raise ConstraintError(
                f"outlines_core cannot compile the constraint: {str(error)[-200:]} {_REMEDY}"
            ) from None
        (letter,) = vocabulary.byte_ids(b"x")
        self._start: int = self.index.get_next_state(self.index.get_initial_state(), letter)
        # It does not refer to `self`, so that the large index is freed without a collection.
        allowed, width = self.index.get_allowed_tokens, vocabulary.words * 32
        self.mask = lru_cache(256)(lambda state: pack(allowed(state) or [], width))

    def matcher(self) -> Matcher:
        return IndexMatcher(self, self._start)


class IndexMatcher(StackMatcher[int]):
    def __init__(self, grammar: IndexGrammar, start: int):
        self._grammar, self._stack = grammar, [start]

    def accept_token(self, token: int) -> bool:
        state = self._grammar.index.get_next_state(self._stack[-1], token)
        if state is not None:
            self._stack.append(state)
        return state is not None

    def fill_bitmask(self, row: TokenBitmask) -> None:
        row[:] = self._grammar.mask(self._stack[-1])

    @property
    def accepting(self) -> bool:
        return bool(self._grammar.index.is_final_state(self._stack[-1]))


@per_vocabulary(4)
def _tokens(vocabulary: Vocabulary) -> Any:
    ids: dict[bytes, list[int]] = {}
    for token, data in enumerate(vocabulary.table):
        if data:
            ids.setdefault(data, []).append(token)
    return outlines_core.Vocabulary(len(vocabulary.table), ids)


class TooLarge(Exception):
    """The regex would take outlines_core too long to compile."""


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
    """outlines_core tries every token in every state before the first mask, so states are costly.

    Where an exact regex would have very many, or cannot be written, this one admits more, and
    `exact` is false.
    """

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
        if isinstance(term, terms.Alt) and self._is_json:
            return _either(list(dict.fromkeys(map(self._scalar, term.parts))))
        # A string is the only kind of JSON scalar that can hold a pattern.
        is_text = not self._is_json or term.after(ord('"')) is not NOTHING
        if is_text and not _is_small(term):
            self.exact = False
            term = strings.any_spelling(0, None) if self._is_json else ANY_TEXT
        elif self._rough_numbers and not is_text and not isinstance(term, terms.Words):
            self.exact = False
            return _NUMBER
        return self._term(term)

    def _term(self, term: Term) -> Piece:
        if isinstance(term, terms.Chars):
            ranges = term.ranges
            if len(ranges) > _RANGES and ranges[-1][1] > 0x7F:
                self.exact = False
                ranges = charsets.union([*ranges, (0x80, 0xD7FF), (0xE000, 0x10FFFF)])
            spans = (f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges)
            return Piece(f"[{''.join(spans)}]", 1 if term.ranges[-1][1] < 0x80 else 10)
        if isinstance(term, terms.Words):
            return _either([_literal(text) for text in sorted(term.texts)])
        if isinstance(term, terms.Repeat):
            return self._repeat(self._term(term.parts[0]), term.low, term.high)
        if isinstance(term, terms.Cat | terms.Alt):
            pieces = list(map(self._term, term.parts))
            return _join(*pieces) if isinstance(term, terms.Cat) else _either(pieces)
        self.exact = False
        if isinstance(term, Multiple):
            return self._term(term.spelling)
        # An intersection lies within each of its parts.
        intersected = term.parts if isinstance(term, terms.Both) else ()
        parts = [part for part in intersected if not isinstance(part, terms.Not)]
        widest = strings.KEY_TEXT if self._is_json else ANY_TEXT
        return min(map(self._term, parts or [widest]), key=lambda piece: piece.size)


def _is_small(start: Term) -> bool:
    """Whether it has at most `_TERM_STATES` states."""
    beyond = islice(terms.breadth_first(start, derivatives), _TERM_STATES, None)
    return isinstance(start, terms.Words) or next(beyond, None) is None


def _finite(language: Language, spec: JsonSpec) -> Language:
    """The language without what a schema allows only by default, such as undeclared keys."""
    free = _free_form(language.nodes)
    for node in language.nodes:
        node.options = [one for one in node.options if not _needs_any_value(one, free)]
        if _is_untyped(node):
            # `properties` without a `type` says nothing of arrays, nor `items` of objects.
            shaped = [o for o in node.options if isinstance(o, Term) or set(o.children()) - free]
            node.options = shaped if _rules(shaped) else node.options
        for rule in node.options:
            if isinstance(rule, ArrayRule) and rule.high < len(rule.items):
                rule.items = rule.items[: int(rule.high)] or [[]]  # the rest can never come
            if isinstance(rule, ObjectRule) and not rule.low:
                kept = [(key, value) for key, value in rule.extras if value not in free]
                if kept or rule.members:
                    rule.extras = kept
    narrowed = language.edited()
    if narrowed.root.text and not narrowed.nests_freely:
        return narrowed
    schema = json.loads(spec.schema)
    blamed = next((name for name in _COMPOSING if schema is not True and name in schema), "type")
    unknown = blamed, f"/{blamed}", "values under it can nest without bound"
    keyword, pointer, reason = next(_culprits(schema, schema, "", ()), unknown)
    raise UnsupportedSchema(
        f"The outlines engine cannot enforce {keyword!r} at {pointer}: {reason}, which no "
        "regular expression can follow. Give every value a type and a bounded depth, or use "
        'engine="llguidance".',
        keyword,
        pointer,
    )


def _needs_any_value(option: Term | Rule, free: set[Node]) -> bool:
    """Whether it must have an undeclared key, and beside that may have any JSON under others."""
    is_witnessed = isinstance(option, ObjectRule) and option.witnesses
    return bool(is_witnessed) and not free.isdisjoint(reachable(Node([option])))


def _rules(options: list[Term | Rule]) -> list[Rule]:
    return [option for option in options if not isinstance(option, Term)]


def _is_untyped(node: Node) -> bool:
    scalars = [option for option in node.options if isinstance(option, Term)]
    return all(any(t.matches(text) for t in scalars) for text in (b"null", b"true", b"0", b'""'))


def _free_form(nodes: list[Node]) -> set[Node]:
    """The nodes for any JSON at all: scalars, and arrays and objects of just themselves."""
    children = {node: [set(rule.children()) for rule in _rules(node.options)] for node in nodes}
    return {node for node in nodes if children[node] == [{node}, {node}]}


def _culprits(
    root: Any, schema: Any, pointer: str, above: tuple[str, ...]
) -> Iterator[tuple[str, str, str]]:
    """What lets a value nest without bound: a keyword, its pointer, and the reason."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        return
    above = (*above, pointer)
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        if reference[1:] in above:
            yield "$ref", f"{pointer}/$ref", "it is recursive"
        else:
            yield from _culprits(root, _resolve(root, reference), reference[1:], above)
    for path, child in _children(schema):
        yield from _culprits(root, child, f"{pointer}/{path}", above)
    if schema.keys() & {"enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        return
    types = schema.get("type", ())
    if not schema.keys() & _TYPING:
        yield "type", f"{pointer}/type", "without it the value may be any JSON"
    if "array" in types and "items" not in schema:
        yield "items", f"{pointer}/items", "without it the items may be any JSON"
    needs_extras = "properties" not in schema or "minProperties" in schema
    if "object" in types and needs_extras and "additionalProperties" not in schema:
        reason = "without it the values may be any JSON"
        yield "additionalProperties", f"{pointer}/additionalProperties", reason
    if set(schema.get("required", ())) - set(schema.get("properties", ())):
        yield "required", f"{pointer}/required", "it names a property that may be any JSON"


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword in _ONE and isinstance(value, dict | bool):
            if not (keyword == "additionalProperties" and value is True and "properties" in schema):
                yield keyword, value
        elif keyword in _MANY and isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield keyword + pointer_to(str(key)), child


def _resolve(schema: Any, reference: str) -> Any:
    for key in keys_of(reference):
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
