"""A reply as a backend's `Matcher`, so that `GrammarState` treats it like any grammar."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.state import GrammarState
from constrained_gen.grammar.structural.automaton import TAG, State
from constrained_gen.grammar.structural.stages import Part
from constrained_gen.grammar.structural.tables import TokenTable, TokenTables
from constrained_gen.grammar.structural.transitions import (
    ActivePart,
    Exit,
    Exits,
    Mark,
    Transition,
    advance_part,
    enter,
    walk,
)
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.masks.bits import put
from constrained_gen.schema.language.guessing import Guess
from constrained_gen.schema.language.scanner import Scan


class ReplyContext(NamedTuple):
    """What the modes of one reply have in common."""

    ids: TokenClasses
    names: Mapping[int, bytes]  # of the tags that are tokens
    cap: float  # on the tokens of thinking
    tables: TokenTables
    exits: Exits


class ReplyGrammar(Grammar):
    def __init__(self, start: State, context: ReplyContext):
        self.start, self.context = start, context

    def matcher(self) -> ReplyMatcher:
        return ReplyMatcher(self.start, self.context)


class PartPosition(NamedTuple):
    """An `ActivePart` at one step. Its state moves on, so the matcher keeps that under `key`."""

    part: Part
    key: int  # the hash of the tokens before the part
    steps: int
    scan: Scan


class Checkpoint(NamedTuple):
    """The matcher after one token. Rollback drops checkpoints."""

    state: State | None
    position: PartPosition | None = None
    thinking_tokens: int = 0
    size: int = 0  # bytes
    marks: tuple[Mark, ...] = ()
    key: int = 0  # a hash of the history


class ReplyMatcher(Matcher):
    """It reads a first token as SentencePiece does, so `GrammarState` must not."""

    def __init__(self, start: State, context: ReplyContext):
        self._automaton, self._context = start.automaton, context
        self._vocabulary = context.ids.vocabulary
        self._checkpoints = [Checkpoint(self._capped(start, 0))]
        self._part_states: dict[int, GrammarState] = {}
        self._entry: ActivePart | None = None
        self._exits: list[Exit] | None = None

    @property
    def current(self) -> Checkpoint:
        return self._checkpoints[-1]

    def spelling(self, token: int) -> bytes:
        """What `token` would add to the text."""
        if (state := self.current.state) and token in state.tags:
            return self._context.names[token]
        return self._vocabulary.spelling(token, first=len(self._checkpoints) == 1)

    def accept_token(self, token: int) -> bool:
        current, data = self.current, self.spelling(token)
        key, size = hash((current.key, token)), current.size + len(data)
        transition, part_key = self._transition(token, data, key)
        if transition is None:
            return False
        position = None
        if transition.active:
            part, part_state, scan = transition.active
            self._part_states[part_key] = part_state
            position = PartPosition(part, part_key, len(part_state.tokens), scan)
        thinking_tokens = current.thinking_tokens + bool(current.state and current.state.thinking)
        state = transition.state and self._capped(transition.state, thinking_tokens)
        self._checkpoints.append(
            Checkpoint(
                state, position, thinking_tokens, size, current.marks + transition.marks, key
            )
        )
        self._entry = self._exits = None
        return True

    def _transition(self, token: int, data: bytes, key: int) -> tuple[Transition | None, int]:
        """Where the token leads, and the key of the part that is active there."""
        current, state = self.current, self.current.state
        if state and token in state.tags:
            following = state.after(TAG + token)
            event = following and following.event
            return Transition(
                following, None, ((event, current.size + len(data)),) if event else ()
            ), key
        if not self._vocabulary.table[token]:
            return None, key
        shifted = self._is_first and token in self._vocabulary.openings
        outer = walk(state, data, current.size, enter_at_once=shifted) if state else None
        active = None if shifted or (outer and outer.committed) else self.active_part()
        if active is None or not (current.position or data[0] in active.part.inner.starts):
            return outer, key
        moved = advance_part(self._automaton, active, data, current.size, token)
        if moved is None:
            return outer, key
        begun = () if current.position else ((active.part.inner, current.size),)
        transition = Transition(
            moved.state or (outer and outer.state), moved.active, begun + moved.marks
        )
        return transition, key if moved.marks else self.part_key

    def rollback(self, count: int) -> None:
        del self._checkpoints[len(self._checkpoints) - count :]
        self._entry = self._exits = None
        if position := self.current.position:
            part = self._part_states[position.key]
            part.rollback(max(0, len(part.tokens) - position.steps))

    def fork(self) -> Matcher:
        other = copy.copy(self)
        other._checkpoints, other._entry = self._checkpoints.copy(), None
        other._part_states = {
            key: part_state.fork() for key, part_state in self._part_states.items()
        }
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self.fill_from_part(row)
        for token, _ in self.exits:
            put(row, token, True)
        if table := self.table():
            row |= table.row[: len(row)]

    def fill_from_part(self, row: TokenBitmask) -> None:
        """Only the tokens that lie within the part that is active, or may begin."""
        active = self.active_part()
        if active is None:
            row[:] = 0
            return
        active.state.matcher.fill_bitmask(row)
        for token in self._context.names:
            if not self._vocabulary.tokens[token]:
                put(row, token, False)
        if self._is_first:
            row &= ~self._context.ids.bits(list(self._vocabulary.openings))[: len(row)]

    @property
    def accepting(self) -> bool:
        state, position = self.current[:2]
        if state and state.accepting:
            return True
        return bool(
            position
            and not position.part.inner.tool
            and self._part_states[position.key].matcher.accepting
        )

    @property
    def exits(self) -> list[Exit]:
        if self._exits is None:
            active = self.active_part()
            self._exits = self._context.exits.of(active) if active else []
        return self._exits

    def table(self) -> TokenTable | None:
        state = self.current.state
        return self._context.tables.of(state, self._is_first) if state else None

    def active_part(self) -> ActivePart | None:
        """The part that is active, or else the one that may begin here."""
        state, position = self.current[:2]
        if position:
            return ActivePart(position.part, self._part_states[position.key], position.scan)
        if self._entry is None and state and state.part:
            self._entry = enter(state.part)
        return self._entry

    @property
    def part_key(self) -> int:
        return self.current.position.key if self.current.position else self.current.key

    @property
    def _is_first(self) -> bool:
        return len(self._checkpoints) == 1 and bool(self._vocabulary.openings)

    def _capped(self, state: State, thinking_tokens: int) -> State:
        return state.closing if state.thinking and thinking_tokens >= self._context.cap else state


class ReplyState(GrammarState):
    matcher: ReplyMatcher

    def likely_text(self) -> Guess | None:
        part = self.matcher.active_part() if self.matcher.current.position else None
        return part.state.likely_text() if part else None
