"""Holding a grammar's quotes to a source. The engine's grammar has any string in their place."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.quotes import Placeholder
from constrained_gen.automata.regular.substrings import Source, Stretch
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.checked import CheckedGrammar
from constrained_gen.grammar.backends.quote_tokens import quote_tokens
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.masks.bits import has, pack, put
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_MARK = ord('"')
_REOPENS = re.compile(rb'".*".', re.S)
_MANY_TOKENS = 200  # a mask of more is worth keeping

# A state of the machine that all sources share, which waits at a `Placeholder` during a quote.
Place = tuple[State, Term | None]


def with_source(grammar: Grammar, source: Source, vocabulary: Vocabulary) -> Grammar:
    """Raises `UnsupportedSchema` if the source has no quote that the schema needs."""
    schema = grammar.language
    assert schema is not None
    language = schema.with_source(source)
    if schema.has_plain_quotes(source):
        return QuotedGrammar(grammar, language, source, vocabulary)
    inner = grammar.inner if isinstance(grammar, CheckedGrammar) else grammar
    return CheckedGrammar(inner, language, vocabulary, relaxed=False, exact=True)


class QuotedGrammar(Grammar):
    """For quotes that decide nothing about the text around them, so that only theirs is checked."""

    def __init__(self, inner: Grammar, language: Language, source: Source, vocabulary: Vocabulary):
        assert inner.language is not None
        self.language = language
        self._inner, self._outline, self._source = inner, inner.language.with_placeholders, source
        self._vocabulary, self._table = vocabulary, vocabulary.table

    def matcher(self) -> Matcher:
        start = self._outline.start(relaxed=True).state
        return QuotedMatcher(self, self._inner.matcher(), [(start, None)])

    def after(self, place: Place, token: int) -> Place | None:
        state, quote = place
        for byte in self._table[token]:
            if quote is not None:
                quote = quote.after(byte)
                if quote is NOTHING:
                    return None
                if quote is not EMPTY:
                    continue
            following = state.after(byte)
            if following is None:
                return None
            state, quote = following, None
            if byte == _MARK and (opened := _placeholder(state)):
                quote = self._source.term(opened.rule).after(_MARK)
        return state, quote

    def restrict(self, place: Place, row: TokenBitmask) -> None:
        state, quote = place
        if isinstance(quote, Stretch):
            row &= self._mask(quote)
            reopening = _reopening(self._vocabulary)
            doubtful = reopening[row[reopening >> 5] >> (reopening & 31) & 1 != 0].tolist()
        else:
            doubtful = self._entering(state)
        for token in doubtful:
            if self.after(place, token) is None and has(row, token):
                put(row, token, False)

    def _mask(self, quote: Stretch) -> TokenBitmask:
        mask: TokenBitmask | None = quote.notes.get("mask")
        if mask is None:
            tokens = quote_tokens(self._vocabulary)
            inside = tokens.inside(quote)
            mask = pack([*inside, *tokens.closing(quote)], self._vocabulary.words * 32)
            if len(inside) + len(quote.live) > _MANY_TOKENS:
                quote.places.count(mask.nbytes)
                quote.notes["mask"] = mask
        return mask

    def _entering(self, start: State) -> list[int]:
        """The tokens that open a quote and go on, whatever the source."""
        spelt = spellings(self._vocabulary)
        if (key := (spelt, "entering")) not in start.notes:
            ids = spelt.quoted_ids.tolist()
            start.notes[key] = [token for token in ids if _enters(start, spelt.data[token])]
        found: list[int] = start.notes[key]
        return found


class QuotedMatcher(Matcher):
    def __init__(self, grammar: QuotedGrammar, inner: Matcher, places: list[Place]):
        self._grammar, self._inner, self._places = grammar, inner, places

    def accept_token(self, token: int) -> bool:
        return self.accept_tokens((token,))

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        places = self._places[-1:]
        for token in tokens:
            if (place := self._grammar.after(places[-1], token)) is None:
                return False
            places.append(place)
        accepted = self._inner.accept_tokens(tokens)
        self._places += places[1:] if accepted else ()
        return accepted

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._places[len(self._places) - count :]

    def fork(self) -> Matcher:
        return QuotedMatcher(self._grammar, self._inner.fork(), self._places.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.fill_bitmask(row)
        self._grammar.restrict(self._places[-1], row)

    @property
    def accepting(self) -> bool:
        return self._inner.accepting

    @property
    def native(self) -> Any:
        return self._inner.native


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


@per_vocabulary(1)
def _reopening(vocabulary: Vocabulary) -> np.ndarray:
    """The tokens that could end one quote and go on inside the next."""
    spelt = spellings(vocabulary)
    ids = spelt.quoted_ids.tolist()
    return np.array([token for token in ids if _REOPENS.search(spelt.data[token])], np.intp)
