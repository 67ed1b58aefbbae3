"""lm-format-enforcer as a backend: its walk over a tree of tokens, led by a parser of bytes.

It knows only whole characters, and would have to ban or misread tokens that hold part of one. So
the characters of our parsers are bytes, read as Latin-1.
"""

from __future__ import annotations

import copy
import heapq
import string
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar

import numpy as np
from cachetools import FIFOCache
from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    LMFormatEnforcerException,
    SequenceParser,
    TokenEnforcer,
    TokenEnforcerTokenizerData,
    UnionParser,
)

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import NOTHING, Term, alt, cat, chars, literal
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, Matcher, StackMatcher, TokenBitmask
from constrained_gen.grammar.backends.checked import checked
from constrained_gen.grammar.backends.languages import language_of
from constrained_gen.grammar.backends.token_groups import token_groups
from constrained_gen.grammar.backends.whitespace import Spot, bound_indentation, spot_after
from constrained_gen.schema import specs
from constrained_gen.schema.lowering import schema_language
from constrained_gen.vocabulary import Vocabulary, per_vocabulary, token_index

T = TypeVar("T")
NextBytes = Callable[[str], dict[bytes, str]]

_MASKS = 256  # per constraint; lm-format-enforcer's own cache never forgets
_WIDE = 20  # with more next bytes than this, a walk would visit much of the vocabulary
_BYTES = [chr(byte) for byte in range(256)]
_FEW = 40  # next bytes, each of which is checked for a repeat


def compile_grammar(
    spec: specs.JsonSpec | specs.RegexSpec | specs.ChoiceSpec | specs.ParserSpec,
    vocabulary: Vocabulary,
) -> Grammar:
    if isinstance(spec, specs.ParserSpec):
        if (known := _regular_language(spec.root)) is None:
            return ParserGrammar(lambda: _byte_parser(spec.root, vocabulary), vocabulary, None)
        language = known
    else:
        language = language_of(spec, vocabulary)

    def start() -> LanguageParser:
        # `CheckedMatcher` watches keys and items, so that masks depend on the state alone.
        return LanguageParser(language.start()._replace(scan=None), language.whitespace)

    grammar = ParserGrammar(start, vocabulary, language)
    return checked(bound_indentation(grammar, language, vocabulary), language, vocabulary)


class ParserGrammar(Grammar):
    def __init__(
        self,
        start: Callable[[], CharacterLevelParser],
        vocabulary: Vocabulary,
        language: Language | None,
    ):
        self.language, self.vocabulary = language, vocabulary
        self._start, self._first, self._uses = start, start(), 0
        self._masks: FIFOCache[Hashable, TokenBitmask] = FIFOCache(_MASKS)
        self._lock = threading.RLock()

    def matcher(self) -> Matcher:
        self._uses += 1
        if self._uses % 1024 == 0:  # a parser keeps every state that was reached from it
            self._first = self._start()
        return ParserMatcher(self, self._first)

    def locked(self, call: Callable[[], T]) -> T:
        """Parser objects may share mutable context, as lm-format-enforcer's own do."""
        try:
            with self._lock:
                return call()
        except LMFormatEnforcerException as error:
            raise ConstraintError(f"lm-format-enforcer's parser failed: {error}") from error

    def mask(self, parser: CharacterLevelParser) -> TokenBitmask:
        key = parser.cache_key()
        if (row := self._masks.get(key)) is None:
            row = self._compute(parser)
            if key is not None:
                self._masks[key] = row
        return row

    def _compute(self, parser: CharacterLevelParser) -> TokenBitmask:
        flags, marker = np.zeros(self.vocabulary.words * 32, bool), b""
        if self.language and isinstance(parser, LanguageParser) and parser.is_in_wide_text:
            # In place of its shortcut for free text, which lets control characters through.
            in_json = self.language.whitespace is not None
            tokens = token_groups(token_index(self.vocabulary))
            groups = tokens.by_terms(parser.position.state.terms, in_json)
            verdicts = [self.step(parser, token) is not None for token in groups.examples]
            flags, marker = np.array([False, *verdicts])[groups.labels], b'"'
        enforcer = TokenEnforcer(_tokens(self.vocabulary, marker), parser)
        flags[enforcer.get_allowed_tokens([]).allowed_tokens] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

    def step(self, parser: CharacterLevelParser, token: int) -> CharacterLevelParser | None:
        for char in self.vocabulary.table[token].decode("latin-1"):
            if char not in parser.get_allowed_characters():
                return None
            parser = parser.add_character(char)
        return parser


class ParserMatcher(StackMatcher[CharacterLevelParser]):
    def __init__(self, grammar: ParserGrammar, start: CharacterLevelParser):
        self._grammar, self._stack = grammar, [start]

    def accept_token(self, token: int) -> bool:
        parser = self._grammar.locked(lambda: self._grammar.step(self._stack[-1], token))
        if parser is not None:
            self._stack.append(parser)
        return parser is not None

    def fill_bitmask(self, row: TokenBitmask) -> None:
        row[:] = self._grammar.locked(lambda: self._grammar.mask(self._stack[-1]))

    @property
    def accepting(self) -> bool:
        return self._grammar.locked(self._stack[-1].can_end)


@per_vocabulary(4)
def _tokens(vocabulary: Vocabulary, marker: bytes) -> TokenEnforcerTokenizerData:
    """The tree of the tokens that hold `marker`."""
    table = vocabulary.table
    tokens = [
        (token, data.decode("latin-1"), False)
        for token, data in enumerate(table)
        if data and marker in data
    ]
    return TokenEnforcerTokenizerData(tokens, lambda ids: "", [], False, len(table))


class LanguageParser(CharacterLevelParser):
    """Follows one of our languages. Its own JSON parser admits invalid text and drops keywords."""

    def __init__(self, position: Position, whitespace: str | None, spot: Spot = Spot.TIGHT):
        self.position, self._whitespace, self._spot = position, whitespace, spot

    @property
    def is_in_wide_text(self) -> bool:
        """Whether many bytes may follow, inside a JSON string or in a language that is not JSON."""
        in_text = self._whitespace is None or self._spot in (Spot.STRING, Spot.ESCAPE)
        return in_text and len(self.get_allowed_characters()) > _WIDE

    def add_character(self, new_character: str) -> LanguageParser:
        spot = self._spot_after(new_character)
        position = self.position.feed(new_character.encode("latin-1"))
        if not (spot and position):
            raise LMFormatEnforcerException(f"{new_character!r} is not allowed here.")
        return LanguageParser(position, self._whitespace, spot)

    def get_allowed_characters(self) -> str:
        state = self.position.state
        if (allowed := _allowed_bytes(state).get(self._spot)) is None:
            steps = ((char, state.after(ord(char))) for char in _BYTES if self._spot_after(char))
            allowed = _allowed_bytes(state)[self._spot] = "".join(
                char for char, after in steps if after and after.completion is not None
            )
        if self.position.scan is None:
            return allowed
        # Only a few characters can repeat a key or an item, unless there are only a few at all.
        for char in allowed if len(allowed) < _FEW else filter(allowed.__contains__, '",]['):
            after = self.position.feed(char.encode("latin-1"))
            if after is None or after.finish() is None:
                allowed = allowed.replace(char, "")
        return allowed

    def can_end(self) -> bool:
        return self.position.state.completion == b""

    def cache_key(self) -> Hashable:
        return self.position, self._spot

    def _spot_after(self, char: str) -> Spot | None:
        if self._whitespace is None:
            return self._spot
        # Nothing follows the whole document.
        return spot_after(Spot.TIGHT if self.can_end() else self._spot, char, self._whitespace)


@memoized
def _allowed_bytes(state: State) -> dict[Spot, str]:
    return {}


class Utf8Parser(CharacterLevelParser):
    """Anybody's parser of characters. All states of one parser share a cache, `next_bytes`."""

    def __init__(self, inner: CharacterLevelParser, next_bytes: NextBytes, pending: bytes = b""):
        self._inner, self._next_bytes, self._pending = inner, next_bytes, pending

    def add_character(self, new_character: str) -> Utf8Parser:
        data = self._pending + new_character.encode("latin-1")
        char = data.decode(errors="ignore")
        if not char:
            return Utf8Parser(self._inner, self._next_bytes, data)
        try:
            return Utf8Parser(self._inner.add_character(char), self._next_bytes)
        except Exception as error:
            raise self._failure(error) from error

    def get_allowed_characters(self) -> str:
        return self._allowed

    @cached_property
    def _allowed(self) -> str:
        try:
            allowed = "".join(self._inner.get_allowed_characters())
        except Exception as error:
            raise self._failure(error) from error
        return self._next_bytes(allowed).get(self._pending, "")

    def can_end(self) -> bool:
        return not self._pending and self._inner.can_end()

    def cache_key(self) -> Hashable:
        # The cache stands for the parser, so that keys of different parsers never meet.
        key = self._inner.cache_key()
        return None if key is None else (self._next_bytes, type(self._inner), key, self._pending)

    def _failure(self, error: Exception) -> LMFormatEnforcerException:
        # lm-format-enforcer logs any other exception, and ends the text there.
        return LMFormatEnforcerException(f"{type(self._inner).__name__} raised {error!r}")


def _next_bytes(allowed: str) -> dict[bytes, str]:
    """For the start of a character, the bytes that may follow."""
    found: dict[bytes, set[str]] = {}
    for char in set(allowed):
        data = char.encode(errors="ignore")
        for index, byte in enumerate(data):
            found.setdefault(data[:index], set()).add(chr(byte))
    return {start: "".join(following) for start, following in found.items()}


def _regular_language(part: specs.Part) -> Language | None:
    """The language of a tree of strings and regexes; None if it holds anything else."""
    term = _term(part)
    if term is NOTHING:
        raise ConstraintError("The parser accepts no text at all. Check its patterns.")
    return None if term is None else Language.of_text(term)


def _byte_parser(part: specs.Part, vocabulary: Vocabulary) -> CharacterLevelParser:
    if isinstance(part, specs.OpaqueParser):
        return Utf8Parser(_with_alphabet(part.parser, vocabulary), lru_cache(256)(_next_bytes))
    language = (
        schema_language(part) if isinstance(part, specs.JsonSpec) else _regular_language(part)
    )
    if language is not None:
        return LanguageParser(language.start(), language.whitespace)
    assert isinstance(part, specs.Combination)
    parsers = [_byte_parser(inner, vocabulary) for inner in part.parts]
    return SequenceParser(parsers) if part.in_sequence else UnionParser(parsers)


def _term(part: specs.Part) -> Term | None:
    if isinstance(part, str):
        return literal(part)
    if isinstance(part, specs.Automaton):
        return _automaton_term(part)
    if not isinstance(part, specs.Combination):
        return None
    terms = [term for term in map(_term, part.parts) if term is not None]
    if len(terms) < len(part.parts):
        return None
    return cat(*terms) if part.in_sequence else alt(*terms)


def _with_alphabet(parser: CharacterLevelParser, vocabulary: Vocabulary) -> CharacterLevelParser:
    """lm-format-enforcer tells a parser, through its config, which characters there are."""
    texts = (data.decode(errors="ignore") for data in vocabulary.tokens)
    alphabet = {text for text in texts if len(text) == 1} | set(string.printable)
    config = copy.copy(getattr(parser, "_config", None)) or CharacterLevelParserConfig()
    config.alphabet = "".join(sorted(alphabet))
    parser = copy.copy(parser)
    parser.config = config
    return parser


def _automaton_term(automaton: specs.Automaton) -> Term:
    """States from which no text is accepted are left out, so there are no dead ends."""
    edges = [[(chars(ranges), to) for ranges, to in state] for state in automaton.edges]
    sources: list[list[tuple[bytes, int]]] = [[] for _ in edges]
    for source, state in enumerate(edges):
        for step, target in state:
            if (text := shortest(step)) is not None:
                sources[target].append((text, source))
    terms: dict[int, Term] = {}
    queue = [(0, final, b"") for final in sorted(automaton.finals)]
    while queue:
        _, number, ending = heapq.heappop(queue)
        if number not in terms:
            terms[number] = _From(edges[number], terms, ending)
            for text, source in sources[number]:
                heapq.heappush(queue, (len(text + ending), source, text + ending))
    return terms.get(0, NOTHING)


class _From(Term):
    """What is accepted from one state."""

    simple = False

    def __init__(self, edges: list[tuple[Term, int]], terms: dict[int, Term], ending: bytes):
        super().__init__()
        self._edges, self._terms, self._ending = edges, terms, ending
        self.nullable, self.least = not ending, len(ending)

    def find(self) -> bytes:
        return self._ending

    @cached_property
    def heads(self) -> frozenset[int]:
        return self._steps.heads

    @cached_property
    def _steps(self) -> Term:
        return alt(*(cat(step, self._terms.get(to, NOTHING)) for step, to in self._edges))

    def _derive(self, byte: int) -> Term:
        return self._steps.after(byte)
