"""lm-format-enforcer: its walk over a tree of tokens, led by a parser of bytes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
from lmformatenforcer import (
    CharacterLevelParser,
    LMFormatEnforcerException,
    TokenEnforcer,
    TokenEnforcerTokenizerData,
)

from constrained_gen.automata.json.language import Language
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.checked import checked
from constrained_gen.grammar.backends.indentation import bound_indentation
from constrained_gen.grammar.backends.languages import language_of
from constrained_gen.grammar.backends.lmfe.parser_trees import byte_parser, regular_language
from constrained_gen.grammar.backends.lmfe.parsers import LanguageParser
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, ParserSpec, RegexSpec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_MASKS = 256  # per constraint; lm-format-enforcer's own cache never forgets
_WIDE = 20  # with more next bytes than this, a walk would visit much of the vocabulary


def compile_grammar(
    spec: JsonSpec | RegexSpec | ChoiceSpec | ParserSpec, vocabulary: Vocabulary
) -> Grammar:
    if isinstance(spec, ParserSpec):
        known = regular_language(spec.root)
        if known is None:
            return ParserGrammar(lambda: byte_parser(spec.root, vocabulary), vocabulary, None)
        language = known
    else:
        language = language_of(spec, vocabulary)

    def start() -> LanguageParser:
        # `CheckedMatcher` watches keys and items, so that masks depend on the state alone.
        return LanguageParser(language.start()._replace(scan=None), language.whitespace)

    grammar = ParserGrammar(start, vocabulary, language)
    return checked(bound_indentation(grammar, vocabulary), language, vocabulary)


class ParserGrammar(Grammar):
    def __init__(
        self,
        start: Callable[[], CharacterLevelParser],
        vocabulary: Vocabulary,
        language: Language | None,
    ):
        self.language, self.vocabulary = language, vocabulary
        self._start, self._first, self._uses = start, start(), 0
        self._masks: dict[Hashable, TokenBitmask] = {}
        self._lock = threading.RLock()

    def matcher(self) -> Matcher:
        self._uses += 1
        if self._uses % 1024 == 0:  # a parser keeps every state that was reached from it
            self._first = self._start()
        return ParserMatcher(self, [self._first])

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Parser objects may share mutable context, as lm-format-enforcer's own do."""
        try:
            with self._lock:
                yield
        except LMFormatEnforcerException as error:
            raise ConstraintError(f"lm-format-enforcer's parser failed: {error}") from error

    def mask(self, parser: CharacterLevelParser) -> TokenBitmask:
        key = parser.cache_key()
        row = self._masks.get(key)
        if row is None:
            row = self._compute(parser)
            if len(self._masks) >= _MASKS:
                self._masks.clear()
            if key is not None:
                self._masks[key] = row
        return row

    def _compute(self, parser: CharacterLevelParser) -> TokenBitmask:
        flags, marker = np.zeros(self.vocabulary.words * 32, bool), b""
        in_text = self.language and isinstance(parser, LanguageParser) and parser.in_text
        if in_text and len(parser.get_allowed_characters()) > _WIDE:
            # In place of its shortcut for free text, which lets control characters through.
            assert self.language is not None and isinstance(parser, LanguageParser)
            in_json = self.language.whitespace is not None
            groups = spellings(self.vocabulary).groups(parser.position.state.terms, in_json)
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


class ParserMatcher(Matcher):
    def __init__(self, grammar: ParserGrammar, parsers: list[CharacterLevelParser]):
        self._grammar, self._parsers = grammar, parsers

    def accept_token(self, token: int) -> bool:
        with self._grammar.parsing():
            parser = self._grammar.step(self._parsers[-1], token)
        if parser is not None:
            self._parsers.append(parser)
        return parser is not None

    def rollback(self, count: int) -> None:
        del self._parsers[len(self._parsers) - count :]

    def fork(self) -> Matcher:
        return ParserMatcher(self._grammar, self._parsers.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        with self._grammar.parsing():
            row[:] = self._grammar.mask(self._parsers[-1])

    @property
    def accepting(self) -> bool:
        with self._grammar.parsing():
            return self._parsers[-1].can_end()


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
