"""From a tree of lm-format-enforcer's parser objects to one parser of bytes."""

from __future__ import annotations

import copy
import string

from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    SequenceParser,
    UnionParser,
)

from constrained_gen.engines.automata import automaton_term
from constrained_gen.engines.lmfe_parsers import LanguageParser, Utf8Parser
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.language.language import Language
from constrained_gen.schema.regular.terms import NOTHING, Term, alt, cat, literal
from constrained_gen.schema.specs import Automaton, Combination, JsonSpec, OpaqueParser, Part
from constrained_gen.vocabulary import Vocabulary


def regular_language(part: Part) -> Language | None:
    """The language of a tree of strings and regexes; None if it holds anything else."""
    term = _term(part)
    if term is NOTHING:
        raise ConstraintError("The parser accepts no text at all. Check its patterns.")
    return None if term is None else Language.of_text(term)


def byte_parser(part: Part, vocabulary: Vocabulary) -> CharacterLevelParser:
    if isinstance(part, OpaqueParser):
        return Utf8Parser(_with_alphabet(part.parser, vocabulary), part)
    language = Language.of_json(part) if isinstance(part, JsonSpec) else regular_language(part)
    if language is not None:
        return LanguageParser(language.start(), language.whitespace)
    assert isinstance(part, Combination)
    parsers = [byte_parser(inner, vocabulary) for inner in part.parts]
    return SequenceParser(parsers) if part.in_sequence else UnionParser(parsers)


def _term(part: Part) -> Term | None:
    if isinstance(part, str):
        return literal(part)
    if isinstance(part, Automaton):
        return automaton_term(part)
    if not isinstance(part, Combination):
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
