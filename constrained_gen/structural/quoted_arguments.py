"""Sorting the vocabulary inside a quote that is an argument in one of the `styles`.

There each token leads to a state of its own, so stepping them all would make thousands.
"""

from __future__ import annotations

import re
from bisect import bisect, bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.shortest import byte_classes
from constrained_gen.automata.regular.substrings import Stretch
from constrained_gen.grammar.backends.quote_tokens import QuoteGroups
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.structural.arguments import Reading
from constrained_gen.structural.automaton import State
from constrained_gen.structural.styles import NUMERALS, Characters, write
from constrained_gen.vocabulary import Vocabulary, per_vocabulary


class SortedTokens(NamedTuple):
    labels: NDArray[np.uint32]  # per id; 0 for those that are refused or `alone`
    examples: list[int]  # an id for each label from 1 up
    costs: list[float] | None  # for each too, where they are known without a step
    alone: list[int]  # those that the style reads otherwise than JSON does


class _Marked(NamedTuple):
    """The tokens that hold a byte with a meaning in the style, sorted by their text."""

    ids: list[int]
    texts: list[bytes]
    flags: NDArray[np.bool_]


def sorted_in_quote(state: State, vocabulary: Vocabulary) -> SortedTokens | None:
    """None outside a quote."""
    readings = state.cursor.readings if state.cursor else ()
    texts = [(one, item) for one in readings if isinstance(item := one.items[0], Characters)]
    terms = tuple(dict.fromkeys(term for one, _ in texts for term in one.position.state.terms))
    if not any(isinstance(term, Stretch) for term in terms) or any(c.is_name for _, c in texts):
        return None
    inside, first = set[int](), set[int]()
    for item in (one.items[0] for one in readings):
        if isinstance(item, Characters):
            inside.update(item.quote, item.margin, (stop[0] for stop in item.stops))
            first.update(b"".join(item.stops) if item.tail else b"")
        else:
            first.update(item[:1] if isinstance(item, bytes) else NUMERALS + b"abcdefABCDEF")
    marked = _marked(vocabulary, bytes(sorted(inside)), bytes(sorted(first - inside)))
    groups = QuoteGroups(terms, spellings(vocabulary))
    labels = groups().labels
    ids = np.flatnonzero(labels.astype(bool) & ~marked.flags)
    kept, firsts, numbers = np.unique(labels[ids], return_index=True, return_inverse=True)
    labels = np.zeros_like(labels)
    labels[ids] = numbers + 1
    costs = None
    if len(readings) == 1 == len(terms) and not readings[0].position.state.sensitive:
        costs = [_cost(state, readings[0], groups.rests[label - 1][0]) for label in kept.tolist()]
    return SortedTokens(labels, ids[firsts].tolist(), costs, _allowed(state, marked))


def _cost(state: State, reading: Reading, rest: bytes | None) -> float:
    """As `State.cost`, after a token that leaves that rest of the quote."""
    assert state.cursor and state.arguments
    reader, inner = state.cursor.reader, reading.position.state
    document = inner.completion_with((rest,) * len(inner.terms))
    text = document and write(reader.rules, reading.items, document)
    after = state.automaton.cost(state.arguments.next)
    return float("inf") if text is None else reader.count(text) + after


def _allowed(start: State, marked: _Marked) -> list[int]:
    """Those that `start` takes, and any that go on behind the arguments."""
    ids, texts, _ = marked
    found: list[int] = []
    stack = [(start, b"", 0, len(texts))]
    while stack:
        state, prefix, low, high = stack.pop()
        for byte in b"".join(byte_classes(state.heads)):
            longer = prefix + bytes([byte])
            begin = bisect_left(texts, longer, low, high)
            end = bisect(texts, longer, begin, high, key=lambda text: text[: len(longer)])
            if begin < end and (following := state.after(byte)):
                whole = bisect(texts, longer, begin, end) if following.cursor else end
                found += ids[begin:whole]
                stack += [(following, longer, whole, end)] if whole < end else []
    return found


@per_vocabulary(32)
def _marked(vocabulary: Vocabulary, inside: bytes, first: bytes) -> _Marked:
    search, table = re.compile(rb'[\0-\x1f"\\%s]' % re.escape(inside)).search, vocabulary.table
    ids = [t for t, data in enumerate(table) if data and (data[0] in first or search(data))]
    ids.sort(key=table.__getitem__)
    flags = np.zeros(vocabulary.words * 32, bool)
    flags[ids] = True
    return _Marked(ids, [table[token] for token in ids], flags)
