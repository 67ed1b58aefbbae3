"""Finding an ending by asking a matcher, for grammars whose language is not known.

A greedy walk over bytes. The set of allowed bytes stands in for the grammar's state: meeting a set
again suggests a loop, so the walk takes another way, and the loop is cut out afterwards.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from constrained_gen.automata.regular.shortest import PREFERENCE
from constrained_gen.grammar.backends.base import Matcher
from constrained_gen.grammar.tokens import TokenGrammar
from constrained_gen.masks.bits import to_flags

_CLOSERS, _SEPARATORS, _OPENERS = b"\"')]}>;", b"\n:,=@. ", b"\t\r([{<\\"
_MIDDLE = PREFERENCE.translate(None, _CLOSERS + _SEPARATORS + _OPENERS)
_ORDER = _CLOSERS + _SEPARATORS + _MIDDLE + _OPENERS
LONGEST = 2000


def search_ending(matcher: Matcher, grammar: TokenGrammar, longest: int = LONGEST) -> bytes | None:
    """A text that the matcher, which is left as it was, takes and accepts."""
    if (known := matcher.ending) is not None and grammar.ids.speller.can_spell(known):
        return known
    walk = _Walk(matcher, grammar)
    while not matcher.accepting and len(walk.text) < longest and walk.step():
        pass
    found = matcher.accepting
    matcher.rollback(len(walk.text))
    return walk.without_loops() if found else None


def completes(matcher: Matcher, grammar: TokenGrammar, text: bytes) -> bool:
    if not matcher.accept_tokens(grammar.ids.vocabulary.byte_ids(text)):
        return False
    accepting = matcher.accepting
    matcher.rollback(len(text))
    return accepting


class _Walk:
    def __init__(self, matcher: Matcher, grammar: TokenGrammar):
        self.text = b""
        self._matcher, self._grammar, self._vocabulary = matcher, grammar, grammar.ids.vocabulary
        self._row = np.zeros(self._vocabulary.words, np.int32)
        self._trail: list[tuple[bytes, int]] = []  # the choices met, and where
        self._met: Counter[bytes] = Counter()
        self._taken: Counter[tuple[bytes, bytes]] = Counter()

    def step(self) -> bool:
        choices = self._choices()
        self._trail.append((choices, len(self.text)))
        self._met[choices] += 1
        if not choices:
            return False
        if self._met[choices] > 1 and len(choices) > 40 and self._leave_free_text(choices):
            return True
        spellable = choices.translate(
            None, choices.translate(None, self._grammar.ids.speller.alphabet)
        )
        byte = min(spellable or choices, key=lambda byte: self._penalty(choices, byte))
        self._taken[choices, _kind(byte)] += 1
        return self._take(bytes([byte]))

    def without_loops(self) -> bytes:
        text, end = self.text, len(self._trail) - 1
        while end > 0:
            choices, stop = self._trail[end]
            starts = [i for i in range(end) if self._trail[i][0] == choices]
            for index in dict.fromkeys(starts[:2] + starts[-1:]):
                shorter = text[: self._trail[index][1]] + text[stop:]
                if completes(self._matcher, self._grammar, shorter):
                    text, end = shorter, index + 1
                    break
            end -= 1
        return text

    def _choices(self) -> bytes:
        word, shift = divmod(len(self._vocabulary), 32)
        self._matcher.fill_bitmask(self._row)
        refused = np.flatnonzero(~to_flags(self._row[word:])[shift : shift + 256])
        return _ORDER.translate(None, refused.astype(np.uint8).tobytes())

    def _penalty(self, choices: bytes, byte: int) -> float:
        # Closing again and again is progress; opening is a last resort.
        times = self._taken[choices, _kind(byte)]
        return times // 8 if byte in _CLOSERS else times + 8 * (byte in _OPENERS)

    def _leave_free_text(self, choices: bytes) -> bool:
        """Try the grammar's own literals, one of which may end a run of anything."""
        for literal in self._grammar.backend.literals:
            self._taken[choices, literal] += 1
            if self._taken[choices, literal] == 1 and self._take(literal):
                if self._matcher.accepting or self._choices() != choices:
                    return True
                self._matcher.rollback(len(literal))
                self.text = self.text[: -len(literal)]
        return False

    def _take(self, data: bytes) -> bool:
        taken = self._matcher.accept_tokens(self._vocabulary.byte_ids(data))
        self.text += data if taken else b""
        return taken


def _kind(byte: int) -> bytes:
    """Digits mostly act alike, and so do bytes beyond ASCII."""
    return b"\x80" if byte >= 0x80 else b"0" if chr(byte).isdigit() else bytes([byte])
