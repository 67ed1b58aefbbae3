"""The language of a schema, a regex or a choice, as far as a vocabulary can spell it."""

from __future__ import annotations

import re

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular import charsets, terms
from constrained_gen.automata.regular.charsets import Ranges
from constrained_gen.automata.regular.counted import determinized, is_hard
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import PatternError, parse
from constrained_gen.automata.regular.shortest import is_empty, shortest
from constrained_gen.automata.regular.strings import ESCAPED
from constrained_gen.automata.regular.substrings import Source
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, RegexSpec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary


def language_of(spec: JsonSpec | RegexSpec | ChoiceSpec, vocabulary: Vocabulary) -> Language:
    if isinstance(spec, JsonSpec):
        return schema_language(spec)
    if isinstance(spec, ChoiceSpec):
        return Language.of_text(terms.words(option.encode() for option in spec.options))
    try:
        term = parse(spec.pattern, dialect=Dialect.SHARED if spec.ascii_classes else Dialect.PYTHON)
    except PatternError as error:
        raise ConstraintError(f"Cannot enforce the regex {spec.pattern!r:.80}: {error}.") from None

    def spellable(leaf: terms.Term) -> terms.Term:
        if isinstance(leaf, terms.Chars):
            return terms.chars(charsets.common(leaf.ranges, _alphabet(vocabulary)))
        return leaf

    # Branches that the tokenizer cannot spell would be dead ends. If none is left, the whole
    # pattern stays, and the check for spelling names the character that is missing.
    for whole in map(_tractable, [terms.rebuild(term, spellable), term]):
        if shortest(whole) is not None:
            return Language.of_text(whole)
    raise ConstraintError(f"No text was found that matches the regex {spec.pattern!r:.80}.")


@per_vocabulary(1024)
def json_language(vocabulary: Vocabulary, spec: JsonSpec) -> Language:
    """For what needs a schema's language and no engine."""
    return schema_language(spec)


def has_quotes(spec: JsonSpec, vocabulary: Vocabulary) -> bool:
    is_named = '"x-quote"' in spec.schema or '"x-quote"' in spec.documents
    return is_named and json_language(vocabulary, spec).has_quotes


def source_of(text: str, vocabulary: Vocabulary) -> Source:
    """Its quotes stop at a character that the tokenizer cannot spell, which is a dead end."""
    return Source(text, _unwritable(vocabulary))


@per_vocabulary(1)
def _unwritable(vocabulary: Vocabulary) -> re.Pattern[str]:
    alphabet = charsets.common(_alphabet(vocabulary), charsets.EVERY)
    can_escape = charsets.common(alphabet, charsets.of("\\"))
    known = (
        charsets.union([*alphabet, *ESCAPED]) if can_escape else charsets.minus(alphabet, ESCAPED)
    )
    return re.compile("[^{}]".format("".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in known)))


def _tractable(term: terms.Term) -> terms.Term:
    if term.simple or not (is_hard([term]) or (shortest(term) is None and not is_empty(term))):
        return term
    return determinized([term]) or term


@per_vocabulary(4)
def _alphabet(vocabulary: Vocabulary) -> Ranges:
    """Characters that are in some token, or that single bytes can put together."""
    text = b"\xff".join(vocabulary.tokens).decode(errors="ignore")
    ranges = list(charsets.of(set(text)))
    if {bytes([byte]) for byte in range(0x80, 0xC0)} <= set(vocabulary.tokens):
        ranges.append((0x80, 0x10FFFF))
    return charsets.union(ranges)
