"""Our Earley parser as a backend, for Lark and GBNF grammars: llguidance would split their
terminals otherwise.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from constrained_gen.automata.context_free.boundaries import Boundaries, banned_after
from constrained_gen.automata.context_free.earley import Column, Lexeme, Parser, State, matched
from constrained_gen.automata.context_free.first_match import within
from constrained_gen.automata.context_free.rules import Rules, Symbol, grouped, members
from constrained_gen.automata.regular.shortest import byte_classes, shortest
from constrained_gen.automata.regular.terms import NOTHING, Term, byte_sets, first_bytes
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar, Matcher, StackMatcher, TokenBitmask
from constrained_gen.masks.bits import pack
from constrained_gen.vocabulary import TokenIndex, Vocabulary, token_index
from constrained_gen.vocabulary.index import AlikeTokens, LazyDfa, Offsets, alike_tokens

# Past these, the caches start afresh.
_PARSER_SIZE = 200_000
_TREE_BYTES = 128 << 20
_MASKS = 512  # the most recently used are kept
# A row's allowed work under an ambiguous grammar: per byte, per mask, and unused work carried over.
_BYTE_WORK, _MASK_WORK, _MOST_WORK = 250, 10_000, 1_500_000
# For one token or mask, which other rows must wait out. Ordinary grammars need under 100,000.
_STEP_WORK = 500_000

T = TypeVar("T")
_DENSE = 1000  # from this many ids, a bitmask is the quicker form
_WIDE = 20_000  # from this many tokens, it pays to step only one of those that act alike
_VISIT_WORK, _RUN_WORK = 3, 150  # in the parser's units

End = tuple[tuple[Symbol, ...], Term]  # the terminals that are `matched`, and what is then banned


class EarleyGrammar(Grammar):
    def __init__(self, rules: Rules, vocabulary: Vocabulary):
        self._rules, self._vocabulary = rules, vocabulary
        self._boundaries = Boundaries(rules)
        texts = (shortest(terminal.term) or b"" for terminal in rules.terminals)
        self.literals = [text for text in texts if len(text) > 1][:200]
        self.lock = threading.Lock()  # for its parsers and its caches
        self.first_fault: str | None = None  # why the first mask failed, as it would for every row
        self.renew()

    def renew(self) -> None:
        self._parser = Parser(self._rules, self._boundaries)
        self._tree: TokenTree | None = None
        # An `lru_cache` would refer back to `self`, and so keep the large tree until a collection.
        self._masks: LRUCache[State, TokenBitmask] = LRUCache(_MASKS)

    def matcher(self) -> Matcher:
        return EarleyMatcher(self, self._vocabulary.table, self._parser.start)

    def bitmask(self, state: State) -> TokenBitmask:
        """The caller holds `lock`."""
        if (row := self._masks.get(state)) is None:
            if self._tree is None or self._tree.size > _TREE_BYTES:
                self._tree = TokenTree(self._rules, self._vocabulary)
            row = self._masks[state] = self._tree.bitmask(state)
        return row


class EarleyMatcher(StackMatcher[State]):
    def __init__(self, grammar: EarleyGrammar, table: list[bytes], start: State):
        self._grammar, self._table, self._stack = grammar, table, [start]
        self._credit: float = _MOST_WORK

    def accept_token(self, token: int) -> bool:
        data = self._table[token]
        if state := self._metered(_BYTE_WORK * len(data), lambda state: state.after(data)):
            self._stack.append(state)
        return state is not None

    def fill_bitmask(self, row: TokenBitmask) -> None:
        grammar = self._grammar
        is_first = len(self._stack) == 1 and self._credit == _MOST_WORK
        if is_first and grammar.first_fault:
            raise ConstraintError(grammar.first_fault)
        try:
            row[:] = self._metered(_MASK_WORK, grammar.bitmask)
        except ConstraintError as error:
            if is_first:
                grammar.first_fault = str(error)
            raise

    @property
    def accepting(self) -> bool:
        return self._stack[-1].accepting

    @property
    def ending(self) -> bytes | None:
        return self._metered(0, lambda state: state.completion)

    def _metered(self, allowance: int, work: Callable[[State], T]) -> T:
        """Run `work` on the current state, within what is left of this row's limit."""
        state = self._stack[-1]
        with self._grammar.lock:
            if state.parser.size > _PARSER_SIZE:
                state.parser.forget()
            credit = min(self._credit + allowance, _MOST_WORK)
            state.parser.credit, saved = min(credit, _STEP_WORK), max(credit - _STEP_WORK, 0)
            try:
                found = work(state)
            except ConstraintError:
                # Cached work is free, so with it the same text would get further at each try.
                self._credit = -math.inf
                self._grammar.renew()
                raise
            self._credit = state.parser.credit + saved
            return found


class Suffixes:
    """A node of the tree: what is left of some tokens, sorted by first byte."""

    def __init__(self, offsets: Offsets, tokens: TokenIndex):
        self.offsets = offsets
        self.depth = int((offsets - tokens.starts[tokens.owners[offsets]]).min())  # in its tokens
        self.counts = np.bincount(tokens.flat[offsets], minlength=256)
        self.first_bytes = _as_mask(self.counts > 0)
        self.runs: dict[Lexeme, Run] = {}


class Run(NamedTuple):
    """What one terminal does with the suffixes of a node."""

    ids: Offsets | None  # the tokens that end inside it, or with it
    bitmask: TokenBitmask | None  # the same, where they are many
    exits: list[tuple[End, Suffixes]]  # the rest of the others, by how the terminal ends


class TokenTree:
    """The vocabulary, sorted by the terminals that each token passes through.

    What a terminal does with a token does not depend on the parser's stack. So it is worked out
    once, for all tokens together, and a mask takes one step of the parser for each sequence of
    terminals. The tree is built as masks ask for it, and belongs to one thread at a time.
    """

    def __init__(self, rules: Rules, vocabulary: Vocabulary):
        self._rules, self._vocabulary, self._tokens = rules, vocabulary, token_index(vocabulary)
        self._root = Suffixes(self._tokens.sorted_starts, self._tokens)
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
        return self._size + 4000 * len(self._lexer.states)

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
            # The ways to split a token into terminals could double with every terminal. So those
            # that reach the same node are merged, and then those that reach the same column.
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
        row, alike = lexer.row((term, banned)), None
        is_whole = node is self._root and banned is NOTHING
        if is_whole and node.counts[row > 0].sum() > _WIDE:
            alike, node = self._examples(terminal)
        offsets = node.offsets[np.repeat(row > 0, node.counts)]
        states = np.repeat(row, node.counts * (row > 0))
        ended, left, ends = [], [], []
        while len(offsets):
            last = tokens.is_last.take(offsets)
            ended.append(offsets[last])
            offsets, states = offsets[~last] + 1, states[~last]
            data = tokens.flat.take(offsets)
            cells = states << 8 | data
            following = lexer.step(cells)  # this also fills in how these states may end
            if len(leaving := np.flatnonzero(lexer.may_end.take(cells) & follows.take(data))):
                left.append(offsets[leaving])
                ends.append(lexer.end[states[leaving]])
            offsets, states = offsets[following > 0], following[following > 0]
        expand = alike.expand if alike else np.asarray
        exits, inside = [], np.concatenate(ended or [offsets[:0]])
        if left:
            offsets, numbers = np.concatenate(left), np.concatenate(ends)
            # A token that ends inside the terminal is allowed, however else it may be read.
            is_open = np.ones(len(tokens.starts), bool)
            is_open[tokens.owners[inside]] = False
            kept = is_open[tokens.owners[offsets]]
            offsets, numbers = offsets[kept], numbers[kept]
            for number in np.flatnonzero(np.bincount(numbers)).tolist():
                exits.append((lexer.ends[number], self._node(expand(offsets[numbers == number]))))
        ids = tokens.owners.take(expand(inside))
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


class _Lexer(LazyDfa):
    """Its states are pairs of a term and what is banned. It also knows how the term may end."""

    def __init__(self) -> None:
        super().__init__(_lexer_steps)
        self._end_numbers: dict[End, int] = {}
        self.ends: list[End] = []
        self.may_end = np.zeros((0, 256), bool)  # whether the terminal may end before that byte
        self.end = np.zeros(0, np.int32)  # if it ends: an index of `ends`

    def _fill(self, number: int) -> None:
        super()._fill(number)
        if more := len(self._table) - len(self.end):
            self.may_end = np.pad(self.may_end, ((0, more), (0, 0)))
            self.end = np.pad(self.end, (0, more))
        term, banned = self.states[number]
        if term.nullable:
            ban, self.may_end[number] = banned_after(term, banned), True
            for group in byte_classes(ban.heads):
                if ban.after(group[0]).nullable:
                    self.may_end[number, np.frombuffer(group, np.uint8)] = False
            if (end := (matched(term), ban)) not in self._end_numbers:
                self._end_numbers[end] = len(self.ends)
                self.ends.append(end)
            self.end[number] = self._end_numbers[end]


def _lexer_steps(state: tuple[Term, Term]) -> Iterator[tuple[NDArray[np.uint8], tuple[Term, Term]]]:
    term, banned = state
    for group in byte_classes(term.heads | banned.heads):
        after = term.after(group[0]), banned.after(group[0])
        if after[0] is not NOTHING and not after[1].nullable:
            yield np.frombuffer(group, np.uint8), after


def _as_mask(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
