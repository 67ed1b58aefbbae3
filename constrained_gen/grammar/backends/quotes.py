"""Holding a grammar's quotes to a source. The engine's grammar has any string in their place."""

from __future__ import annotations

import re

import numpy as np

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.quotes import Placeholder
from constrained_gen.automata.memo import memoized, memoized_by_key
from constrained_gen.automata.regular.substrings import Source, Stretch
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term
from constrained_gen.grammar.backends.base import (
    FilterGrammar,
    FilterMatcher,
    Grammar,
    Matcher,
    TokenBitmask,
)
from constrained_gen.grammar.backends.checked import CheckedGrammar
from constrained_gen.grammar.backends.token_groups import TokenGroups, inside_quote, token_groups
from constrained_gen.masks.bits import has, pack, put
from constrained_gen.vocabulary import TokenIndex, Vocabulary
from constrained_gen.vocabulary.index import Ids

_MARK = ord('"')
_REOPENS = re.compile(rb'".*".', re.S)
_MANY_TOKENS = 200  # a mask of more is worth keeping

# A state of the JSON parser that all sources share, and the rest of the open quote, if any.
# During a quote, the parser waits at a `Placeholder`.
QuoteState = tuple[State, Term | None]


def with_source(grammar: Grammar, source: Source, vocabulary: Vocabulary) -> Grammar:
    """Raises `UnsupportedSchema` if the source has no quote that the schema needs."""
    schema = grammar.language
    assert schema is not None
    language = schema.with_source(source)
    if schema.has_plain_quotes(source):
        return QuotedGrammar(grammar, language, source, vocabulary)
    inner = grammar.inner if isinstance(grammar, CheckedGrammar) else grammar
    return CheckedGrammar(inner, language, vocabulary, relaxed=False, exact=True)


class QuotedGrammar(FilterGrammar[QuoteState]):
    """For quotes that decide nothing about the text around them, so that only theirs is checked."""

    def __init__(self, inner: Grammar, language: Language, source: Source, vocabulary: Vocabulary):
        super().__init__(inner, language, vocabulary)
        assert inner.language is not None
        self._shared, self._source = inner.language.with_placeholders, source
        self._table, self._groups = vocabulary.table, token_groups(vocabulary)

    def matcher(self) -> Matcher:
        return FilterMatcher(self, (self._shared.start(relaxed=True).state, None))

    def after(self, state: QuoteState, token: int) -> QuoteState | None:
        outer, quote = state
        for byte in self._table[token]:
            if quote is not None:
                quote = quote.after(byte)
                if quote is NOTHING:
                    return None
                if quote is not EMPTY:
                    continue
            following = outer.after(byte)
            if following is None:
                return None
            outer, quote = following, None
            if byte == _MARK and (opened := _placeholder(outer)):
                quote = self._source.term(opened.rule).after(_MARK)
        return outer, quote

    def restrict(self, state: QuoteState, row: TokenBitmask) -> None:
        outer, quote = state
        if isinstance(quote, Stretch):
            row &= self._mask(quote)
            reopening = _reopening(self._groups.index)
            doubtful = reopening[row[reopening >> 5] >> (reopening & 31) & 1 != 0].tolist()
        else:
            doubtful = _entering(outer, self._groups)
        for token in doubtful:
            if self.after(state, token) is None and has(row, token):
                put(row, token, False)

    def _mask(self, quote: Stretch) -> TokenBitmask:
        index = self._groups.index
        if (mask := _masks(quote).get(index)) is None:
            inside = inside_quote(quote, index)
            mask = pack([*inside, *self._groups.ending_quote(quote)], index.width)
            if len(inside) + len(quote.live) > _MANY_TOKENS:
                quote.places.count(mask.nbytes)
                _masks(quote)[index] = mask
        return mask


@memoized
def _masks(quote: Stretch) -> dict[TokenIndex, TokenBitmask]:
    return {}


@memoized_by_key
def _entering(start: State, tokens: TokenGroups) -> list[int]:
    """The tokens that open a quote and go on, whatever the source."""
    return [one for one in tokens.quoted_ids.tolist() if _enters(start, tokens.index.data[one])]


def _placeholder(state: State) -> Placeholder | None:
    term = state.terms[0] if state.terms else None
    return term if isinstance(term, Placeholder) else None


def _enters(start: State, data: bytes) -> bool:
    state: State | None = start
    for byte in data[:-1]:
        state = state and state.after(byte)
        if state is None or (byte == _MARK and _placeholder(state)):
            return state is not None
    return False


@memoized
def _reopening(index: TokenIndex) -> Ids:
    """The tokens that could end one quote and go on inside the next."""
    return np.array([one for one, data in index.containing(b'"') if _REOPENS.search(data)], np.intp)
