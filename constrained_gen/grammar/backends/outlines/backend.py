"""outlines_core, given a regex that we write: its own translation of schemas ignores keywords."""

from __future__ import annotations

from typing import Any

import numpy as np
import outlines_core

from constrained_gen.automata.json.language import Language
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.checked import checked
from constrained_gen.grammar.backends.indentation import bound_indentation
from constrained_gen.grammar.backends.languages import language_of
from constrained_gen.grammar.backends.outlines.finite import finite
from constrained_gen.grammar.backends.outlines.regex_writer import RegexWriter, TooLarge
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, RegexSpec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_FEW_STATES, _STATES = 1000, 12_000
_REMEDY = 'Simplify it, or use engine="llguidance".'


def compile_grammar(spec: JsonSpec | RegexSpec | ChoiceSpec, vocabulary: Vocabulary) -> Grammar:
    language = language_of(spec, vocabulary)
    if isinstance(spec, JsonSpec):
        language = finite(language, spec)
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
    return checked(bound_indentation(grammar, vocabulary), language, vocabulary)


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
        self._width = vocabulary.words * 32
        self._masks: dict[int, TokenBitmask] = {}

    def matcher(self) -> Matcher:
        return IndexMatcher(self, [self._start])

    def mask(self, state: int) -> TokenBitmask:
        row = self._masks.get(state)
        if row is None:
            flags = np.zeros(self._width, bool)
            flags[self.index.get_allowed_tokens(state) or []] = True
            if len(self._masks) >= 256:
                self._masks = {}
            row = self._masks[state] = np.packbits(flags, bitorder="little").view(np.int32)
        return row


class IndexMatcher(Matcher):
    def __init__(self, grammar: IndexGrammar, states: list[int]):
        self._grammar, self._states = grammar, states

    def accept_token(self, token: int) -> bool:
        state = self._grammar.index.get_next_state(self._states[-1], token)
        if state is not None:
            self._states.append(state)
        return state is not None

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def fork(self) -> Matcher:
        return IndexMatcher(self._grammar, self._states.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        row[:] = self._grammar.mask(self._states[-1])

    @property
    def accepting(self) -> bool:
        return bool(self._grammar.index.is_final_state(self._states[-1]))


@per_vocabulary(4)
def _tokens(vocabulary: Vocabulary) -> Any:
    ids: dict[bytes, list[int]] = {}
    for token, data in enumerate(vocabulary.table):
        if data:
            ids.setdefault(data, []).append(token)
    return outlines_core.Vocabulary(len(vocabulary.table), ids)
