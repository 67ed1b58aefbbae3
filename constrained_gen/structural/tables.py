"""The tokens that the automaton allows in a state, and how many more each one calls for."""

from __future__ import annotations

import math
from bisect import bisect, bisect_left
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.regular.shortest import byte_classes
from constrained_gen.automata.regular.terms import NOTHING, Term
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.token_groups import spellings
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.masks.bits import to_flags
from constrained_gen.structural.automaton import TAG, State
from constrained_gen.structural.quoted_arguments import SortedTokens, sorted_in_quote
from constrained_gen.structural.transitions import Transition, walk
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_FEW_BYTES, _FEW_TOKENS = 40, 600  # past these, it is quicker to step all tokens at once


class TokenTable(NamedTuple):
    """Costs are the tokens that are enough to finish afterwards. Most ids have the default."""

    row: TokenBitmask
    committing: NDArray[np.intp]  # ids that pass a commit, which drops the active part
    default_cost: float
    exceptions: NDArray[np.intp]
    costs: NDArray[np.float64]  # of the exceptions
    worst: float
    doubtful: list[int]  # ids that may repeat a key or an item, which no table can know

    @property
    def best(self) -> float:
        return min(self.default_cost, self.costs.min(initial=math.inf))

    def fitting(self, room: float, ids: TokenClasses) -> TokenBitmask:
        if self.default_cost > room:
            return ids.bits(self.exceptions[self.costs <= room])
        return self.row & ~ids.bits(self.exceptions[self.costs > room])


class TokenTables:
    def __init__(self, ids: TokenClasses):
        self._ids = ids
        self._is_text = to_flags(ids.text_bits)
        self.of = lru_cache(maxsize=256)(self._build)

    def _build(self, state: State, first: bool) -> TokenTable:
        """A part that begins with the token is left out, unless that reads differently there."""
        vocabulary = self._ids.vocabulary
        spelt = spellings(vocabulary, first)
        quoted = None if first else sorted_in_quote(state, vocabulary)
        alone = None if first or quoted else _few_tokens(state, vocabulary)
        # In the middle of a tag, most tokens lead where they would in any free text.
        free = None
        if alone is None and not first and not state.part and (both := state.split()):
            alone = _few_tokens(both[1], vocabulary, in_text=True)
            free = None if alone is None else self.of(both[0], False)
        grouped, found, doubtful = np.zeros(0, np.intp), np.zeros((0, 2)), list[int]()
        if alone is None:
            grouped, found, alone, doubtful = self._by_group(state, first, quoted)
        own = {}
        for token in alone:
            at_once = first and token in vocabulary.openings
            own[token] = _cost_and_commit(state, walk(state, spelt.data[token], 0, at_once))
            doubtful += [token] if _is_doubtful(state, spelt.data[token]) else []
        for token in state.tags:
            following = state.after(TAG + token)
            own[token] = following.cost if following else math.nan, True
            doubtful += [token] if following and following.is_doubtful else []

        others = ~self._flags(own)[grouped]
        ids = np.concatenate([grouped[others], np.array(list(own), np.intp)])
        found = np.concatenate([found[others], np.reshape([*own.values()], (-1, 2))])
        taken = ~np.isnan(found[:, 0])
        row, kept = self._ids.bits(ids[taken]), taken & self._is_text[ids]
        allowed, (costs, committing) = ids[kept], found[kept].T
        if free:
            kept, is_own = ~self._flags(own)[free.exceptions], self._ids.bits(list(own))
            return TokenTable(
                free.row & ~is_own | row,
                np.concatenate([np.setdiff1d(free.committing, ids), allowed[committing > 0]]),
                free.default_cost,
                np.concatenate([free.exceptions[kept], allowed]),
                np.concatenate([free.costs[kept], costs]),
                costs.max(initial=free.worst),
                free.doubtful + doubtful,
            )
        values, counts = np.unique(costs, return_counts=True)
        default_cost = values[counts.argmax()] if len(allowed) else math.inf
        differs = costs != default_cost
        return TokenTable(
            row,
            allowed[committing > 0],
            default_cost,
            allowed[differs],
            costs[differs],
            costs.max(initial=0),
            doubtful,
        )

    def _flags(self, tokens: Iterable[int]) -> NDArray[np.bool_]:
        return to_flags(self._ids.bits(list(tokens)))

    def _by_group(
        self, state: State, first: bool, quoted: SortedTokens | None
    ) -> tuple[NDArray[np.intp], NDArray[np.float64], list[int], list[int]]:
        """Ids with their costs and commits; ids that need a look of their own; doubtful ids."""
        vocabulary = self._ids.vocabulary
        spelt = spellings(vocabulary, first)
        labels, examples = (
            quoted[:2] if quoted else spelt.sort(_Key(state, NOTHING, False, False), _steps)
        )
        by_label = np.full((len(examples) + 1, 2), math.nan)
        alone = list(vocabulary.openings) if first and state.part else []
        alone += spelt.blank_ids.tolist() if first else []
        alone += quoted.alone if quoted else []
        if quoted and quoted.costs is not None:
            by_label[1:, 0], by_label[1:, 1], examples = quoted.costs, False, []
        doubtful: list[int] = []
        for label, data in enumerate(map(spelt.data.__getitem__, examples), 1):
            if _needs_backend(state, data):
                alone += np.flatnonzero(labels == label).tolist()
                continue
            by_label[label] = _cost_and_commit(state, walk(state, data, 0, False))
            doubtful += (
                np.flatnonzero(labels == label).tolist() if _is_doubtful(state, data) else []
            )
        grouped = np.flatnonzero(labels)
        return grouped, by_label[labels[grouped]], alone, doubtful


def _few_tokens(start: State, vocabulary: Vocabulary, in_text: bool = False) -> list[int] | None:
    """All that may come next, and some more; None if they are many. Fixed texts allow few."""
    ids, texts = _sorted_tokens(vocabulary)
    found: list[int] = []
    stack = [(start, b"", bisect(texts, b""), len(texts))]
    while stack:
        state, prefix, low, high = stack.pop()
        allowed = b"".join(byte_classes(state.heads))
        if len(allowed) > _FEW_BYTES or len(found) > _FEW_TOKENS:
            return None
        entering = state.part.inner.starts if state.part and prefix else b""
        for byte in {*allowed, *entering}:
            longer = prefix + bytes([byte])
            begin = bisect_left(texts, longer, low, high)
            end = bisect(texts, longer, begin, high, key=lambda text: text[: len(longer)])
            following = state.after(byte) if begin < end else None
            # Behind a commit, a token that free text would take may be refused.
            if byte in entering or (in_text and begin < end and (not following or following.event)):
                found += ids[begin:end]
            elif following:
                whole = bisect(texts, longer, begin, end)
                found += ids[begin:whole]
                stack += [(following, longer, whole, end)] if whole < end else []
    return found if len(found) <= _FEW_TOKENS else None


@per_vocabulary(1)
def _sorted_tokens(vocabulary: Vocabulary) -> tuple[list[int], list[bytes]]:
    ids = sorted(range(len(vocabulary.table)), key=vocabulary.table.__getitem__)
    return ids, [vocabulary.table[token] for token in ids]


def _cost_and_commit(start: State, transition: Transition | None) -> tuple[float, bool]:
    """The cost, NaN for a refusal; and whether a commit was passed."""
    if transition is None:
        return math.nan, False
    cost = transition.state.cost if transition.state else math.inf
    if transition.active:
        part, part_state, _ = transition.active
        cost = min(cost, part.inner.cost_after(part_state) + start.automaton.cost(part.next))
    return cost, transition.committed


class _Key(NamedTuple):
    """What tells tokens apart, some bytes in."""

    state: State | None
    term: Term  # what is left of a regex or choice that the token has entered
    may_enter: bool
    committed: bool
    is_doubtful: bool = False


_BACKEND = "backend"  # the token has entered a grammar that only its backend can follow


def _steps(key: _Key | str) -> Iterator[tuple[NDArray[np.uint8], Hashable]]:
    if isinstance(key, str):
        yield np.arange(256, dtype=np.uint8), key
        return
    state, term, may_enter, committed, was_doubtful = key
    inner = state.part.inner if state and state.part and may_enter else None
    heads = term.heads | (state.heads if state else set())
    if inner:
        heads |= {sum(1 << byte for byte in inner.starts)}
        heads |= inner.term.heads if inner.term else set()
    for group in byte_classes(heads):
        byte, members = group[0], np.frombuffer(group, np.uint8)
        following, rest = state.after(byte) if state else None, term.after(byte)
        if inner and byte in inner.starts:
            if inner.term is None:
                yield members, _BACKEND
                continue
            rest = inner.term.after(byte)
        is_doubtful = was_doubtful or bool(following and following.is_doubtful)
        if following and following.event:
            yield members, _Key(following, NOTHING, True, True, is_doubtful)
        elif following or rest is not NOTHING:
            yield members, _Key(following, rest, True, committed, is_doubtful)


def _is_doubtful(state: State | None, data: bytes) -> bool:
    for byte in data:
        state = state and state.after(byte)
        if state and state.is_doubtful:
            return True
    return False


def _needs_backend(state: State | None, data: bytes) -> bool:
    for index, byte in enumerate(data):
        if state is None:
            break
        inner = state.part.inner if state.part and index else None
        if inner and inner.term is None and byte in inner.starts:
            return True
        state = state.after(byte)
    return False
