"""Finding an ending by asking a matcher, for grammars whose language is not known."""

from __future__ import annotations

from collections import Counter

import numpy as np

from constrained_gen.engines.contract import Matcher
from constrained_gen.masks.bits import to_flags
from constrained_gen.schema.regular.shortest import PREFERENCE
from constrained_gen.tracking.rules import Emittable

# Closers first, then whatever tends to end a run, and openers last.
_CLOSERS, _OPENERS = b"\"')]}>;", b" \t\r([{<\\"
_SEPARATORS = b"\n:,=@."
_LONGEST = 2000


def search_ending(matcher: Matcher, ids: Emittable, longest: int = _LONGEST) -> bytes | None:
    """A greedy walk over bytes. When it meets the same choice again, it takes another way."""
    vocabulary = ids.vocabulary
    middle = PREFERENCE.translate(None, _CLOSERS + _SEPARATORS + _OPENERS)
    liked = _CLOSERS + _SEPARATORS + middle + _OPENERS
    order = sorted(liked, key=lambda byte: byte not in ids.speller.alphabet)
    word, shift = divmod(len(vocabulary), 32)
    row = np.zeros(vocabulary.words, np.int32)
    taken: Counter[tuple[bytes, int]] = Counter()
    text = bytearray()
    while not matcher.accepting and len(text) < longest:
        matcher.fill(row)
        flags = to_flags(row[word:])[shift : shift + 256]
        choices = [byte for byte in order if flags[byte]]
        if not choices:
            break
        # Letters and digits mostly act alike, so each kind counts as one way.
        choice = flags.tobytes()
        byte = min(choices, key=lambda byte: taken[choice, _kind(byte)])
        taken[choice, _kind(byte)] += 1
        if not matcher.advance(len(vocabulary) + byte):
            break
        text.append(byte)
    found = bytes(text) if matcher.accepting else None
    matcher.rollback(len(text))
    return found


def _kind(byte: int) -> int:
    return 0x80 if byte >= 0x80 else ord("0") if chr(byte).isdigit() else byte
