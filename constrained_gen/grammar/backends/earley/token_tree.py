"""The vocabulary, sorted by the terminals that each token passes through.

What a terminal does with a token does not depend on the parser's stack. So it is worked out once,
for all tokens together, and a mask takes one step of the parser for each sequence of terminals.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.context_free.boundaries import banned_after
from constrained_gen.automata.context_free.earley import Lexeme, Parser, State, matched
from constrained_gen.automata.context_free.first_match import within
from constrained_gen.automata.context_free.rules import Rules, Symbol, members
from constrained_gen.automata.context_free.stacks import Column, grouped
from constrained_gen.automata.regular.shortest import byte_classes
from constrained_gen.automata.regular.terms import NOTHING, Term, byte_sets, first_bytes
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.earley.token_bytes import (
    AlikeTokens,
    Offsets,
    TokenBytes,
    alike_tokens,
    token_bytes,
)
from constrained_gen.masks.bits import pack
from constrained_gen.vocabulary import Vocabulary

_DENSE = 1000  # from this many ids, a bitmask is the quicker form
_WIDE = 20_000  # from this many tokens, it pays to step only one of those that act alike
_VISIT_WORK, _RUN_WORK = 3, 150  # in the parser's units

End = tuple[tuple[Symbol, ...], Term]  # the terminals that are `matched`, and what is then banned


class Suffixes:
    """A node of the tree: what is left of some tokens, sorted by first byte."""

    def __init__(self, offsets: Offsets, tokens: TokenBytes):
        self.offsets = offsets
        self.depth = int((offsets - tokens.start[tokens.token[offsets]]).min())  # in its tokens
        self.counts = np.bincount(tokens.data[offsets], minlength=256)
        self.first_bytes = _as_mask(self.counts > 0)
        self.runs: dict[Lexeme, Run] = {}


class Run(NamedTuple):
    """What one terminal does with the suffixes of a node."""

    ids: Offsets | None  # the tokens that end inside it, or with it
    bitmask: TokenBitmask | None  # the same, where they are many
    exits: list[tuple[End, Suffixes]]  # the rest of the others, by how the terminal ends


class TokenTree:
    """Built as masks ask for it. It belongs to one thread at a time."""

    def __init__(self, rules: Rules, vocabulary: Vocabulary):
        self._rules, self._vocabulary, self._tokens = rules, vocabulary, token_bytes(vocabulary)
        self._root = Suffixes(self._tokens.root, self._tokens)
        self._nodes: dict[bytes, Suffixes] = {}
        self._lexer = _Lexer()
        self._unions: dict[frozenset[Suffixes], Suffixes] = {}
        longest = self._tokens.longest
        self._begun = cache(lambda term: (within(term, longest), first_bytes(term)))
        self._follow_bytes: dict[Symbol, NDArray[np.bool_]] = {}
        self._alike: dict[Symbol, tuple[AlikeTokens, Suffixes]] = {}
        self._size = 0

    @property
    def size(self) -> int:
        """About the bytes that it holds."""
        return self._size + self._lexer.size

    def bitmask(self, state: State) -> TokenBitmask:
        row, listed = np.zeros(self._tokens.width // 32, np.int32), []
        parser, longest = state.parser, self._tokens.longest
        queue = [
            (self._root, (terminal, within(term, longest), within(banned, longest)), column)
            for (terminal, term, banned), column in state.lexemes.items()
        ]
        for banned, column in state.ends.items():
            queue += self._starts(parser, self._root, within(banned, longest), column)
        by_depth: dict[int, list[tuple[tuple[Suffixes, Term], Column]]] = defaultdict(list)
        while queue or by_depth:
            parser.spend(_VISIT_WORK * len(queue))
            for node, lexeme, column in queue:
                if (run := node.runs.get(lexeme)) is None:
                    parser.spend(_RUN_WORK)
                    run = node.runs[lexeme] = self._run(node, *lexeme)
                if run.bitmask is not None:
                    row |= run.bitmask
                elif run.ids is not None:
                    listed.append(run.ids)
                for (terminals, banned), rest in run.exits:
                    after = column.after(terminals or lexeme[0])
                    by_depth[rest.depth].append(((rest, banned), after))
            # Kept apart, the ways through a token could double with every terminal. So those that
            # come to one node go on together, and then those that come to one column.
            columns = parser.merged(by_depth.pop(min(by_depth, default=0), ()))
            nodes = grouped(((banned, column), node) for (node, banned), column in columns.items())
            queue = []
            for (banned, column), some in nodes.items():
                queue += self._starts(parser, self._union(some), banned, column)
        return row | pack(np.concatenate(listed), self._tokens.width) if listed else row

    def _starts(
        self, parser: Parser, node: Suffixes, banned: Term, column: Column
    ) -> list[tuple[Suffixes, Lexeme, Column]]:
        return [
            (node, (terminal, begun[0], banned), column)
            for terminal, term in parser.starts(column)
            if (begun := self._begun(term))[1] & node.first_bytes
        ]

    def _run(self, node: Suffixes, terminal: Symbol, term: Term, banned: Term) -> Run:
        tokens, lexer, follows = self._tokens, self._lexer, self._followers(terminal)
        start, alike = lexer.number(term, banned), None
        is_whole = node is self._root and banned is NOTHING
        if is_whole and node.counts[lexer.table[start] > 0].sum() > _WIDE:
            alike, node = self._examples(terminal)
        offsets = node.offsets[np.repeat(lexer.table[start] > 0, node.counts)]
        states = np.repeat(lexer.table[start], node.counts * (lexer.table[start] > 0))
        ended, left, ends = [], [], []
        while len(offsets):
            last = tokens.is_last.take(offsets)
            ended.append(offsets[last])
            offsets, states = offsets[~last] + 1, states[~last]
            lexer.fill(states)
            data = tokens.data.take(offsets)
            cells = states << 8 | data
            if len(leaving := np.flatnonzero(lexer.may_end.take(cells) & follows.take(data))):
                left.append(offsets[leaving])
                ends.append(lexer.end[states[leaving]])
            states = lexer.table.take(cells)
            offsets, states = offsets[states > 0], states[states > 0]
        expand = alike.expand if alike else np.asarray
        exits, inside = [], np.concatenate(ended or [offsets[:0]])
        if left:
            offsets, numbers = np.concatenate(left), np.concatenate(ends)
            # A token that ends inside the terminal is allowed, however else it may be read.
            is_open = np.ones(len(tokens.start), bool)
            is_open[tokens.token[inside]] = False
            kept = is_open[tokens.token[offsets]]
            offsets, numbers = offsets[kept], numbers[kept]
            for number in np.flatnonzero(np.bincount(numbers)).tolist():
                exits.append((lexer.ends[number], self._node(expand(offsets[numbers == number]))))
        ids = tokens.token.take(expand(inside))
        self._size += 300 + (4 * len(ids) if len(ids) < _DENSE else tokens.width // 8)
        if len(ids) >= _DENSE:
            return Run(None, pack(ids, tokens.width), exits)
        return Run(ids if len(ids) else None, None, exits)

    def _examples(self, terminal: Symbol) -> tuple[AlikeTokens, Suffixes]:
        if terminal not in self._alike:
            sets = byte_sets(self._rules.term(terminal)) | {_as_mask(self._followers(terminal))}
            alike = alike_tokens(self._vocabulary, byte_classes(sets))
            self._alike[terminal] = alike, Suffixes(alike.examples, self._tokens)
            self._size += 12 * self._tokens.width
        return self._alike[terminal]

    def _union(self, nodes: list[Suffixes]) -> Suffixes:
        if len(nodes) == 1:
            return nodes[0]
        if (key := frozenset(nodes)) not in self._unions:
            self._unions[key] = self._node(np.concatenate([node.offsets for node in nodes]))
            self._size += 300
        return self._unions[key]

    def _node(self, offsets: Offsets) -> Suffixes:
        offsets = np.sort(offsets)
        distinct = np.ones(len(offsets), bool)
        distinct[1:] = offsets[1:] != offsets[:-1]
        if (key := offsets[distinct].tobytes()) not in self._nodes:
            self._nodes[key] = Suffixes(self._tokens.by_first_byte(offsets[distinct]), self._tokens)
            self._size += 2 * len(key) + 2500
        return self._nodes[key]

    def _followers(self, terminal: Symbol) -> NDArray[np.bool_]:
        """The bytes that may come after the terminal, anywhere in the grammar."""
        if terminal not in self._follow_bytes:
            rules, mask = self._rules, 0
            anything = (1 << len(rules.terminals)) - 1
            is_free = terminal in (*rules.ignored, rules.joint)
            followers = anything if is_free else rules.follow[terminal]
            for follower in (*members(followers), *rules.ignored):
                mask |= self._begun(rules.term(follower))[1]
            flags = np.frombuffer(mask.to_bytes(32, "little"), np.uint8)
            self._follow_bytes[terminal] = np.unpackbits(flags, bitorder="little").view(bool)
        return self._follow_bytes[terminal]


class _Lexer:
    """Transitions between pairs of a term and what is banned, filled in on demand. 0 is dead."""

    def __init__(self) -> None:
        self._states = [(NOTHING, NOTHING)]
        self._numbers = {self._states[0]: 0}
        self._end_numbers: dict[End, int] = {}
        self.ends: list[End] = []
        self.table = np.zeros((64, 256), np.int32)
        self.may_end = np.zeros((64, 256), bool)  # whether the terminal may end before that byte
        self.end = np.full(64, -1, np.int32)  # if it ends: an index of `ends`; -1 until filled in

    @property
    def size(self) -> int:
        return 4000 * len(self._states)

    def number(self, term: Term, banned: Term) -> int:
        number = self._add(term, banned)
        self.fill(np.array([number]))
        return number

    def fill(self, states: NDArray[np.int32]) -> None:
        if len(new := states[self.end.take(states) < 0]):
            for state in set(new.tolist()):
                self._fill(state)

    def _fill(self, state: int) -> None:
        term, banned = self._states[state]
        for group in byte_classes(term.heads | banned.heads):
            after = term.after(group[0]), banned.after(group[0])
            if after[0] is not NOTHING and not after[1].nullable:
                number = self._add(*after)
                self.table[state, np.frombuffer(group, np.uint8)] = number
        ban = banned_after(term, banned) if term.nullable else NOTHING
        if term.nullable:
            self.may_end[state] = True
            for group in byte_classes(ban.heads):
                if ban.after(group[0]).nullable:
                    self.may_end[state, np.frombuffer(group, np.uint8)] = False
        if (end := (matched(term), ban)) not in self._end_numbers:
            self._end_numbers[end] = len(self.ends)
            self.ends.append(end)
        self.end[state] = self._end_numbers[end]

    def _add(self, term: Term, banned: Term) -> int:
        if (term, banned) not in self._numbers:
            count = self._numbers[term, banned] = len(self._states)
            self._states.append((term, banned))
            if count == len(self.table):
                self.table = np.pad(self.table, ((0, count), (0, 0)))
                self.may_end = np.pad(self.may_end, ((0, count), (0, 0)))
                self.end = np.pad(self.end, (0, count), constant_values=-1)
        return self._numbers[term, banned]


def _as_mask(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
