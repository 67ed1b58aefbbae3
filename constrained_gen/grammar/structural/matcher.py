"""A reply behind the engines' contract, so that rows are tracked as under any constraint."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.state import GrammarState
from constrained_gen.grammar.structural.automaton import TAG, State
from constrained_gen.grammar.structural.stages import Part
from constrained_gen.grammar.structural.tables import Table, Tables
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
    tables: Tables
    exits: Exits


class ReplyGrammar(Grammar):
    def __init__(self, start: State, shared: ReplyContext):
        self.start, self.shared = start, shared

    def matcher(self) -> ReplyMatcher:
        return ReplyMatcher(self.start, self.shared)


class PartPosition(NamedTuple):
    """An `ActivePart` at one step. Its state moves on, so the matcher keeps that under `key`."""

    part: Part
    key: int  # the history at which the state's own history begins
    steps: int
    scan: Scan


class Checkpoint(NamedTuple):
    state: State | None
    run: PartPosition | None = None
    thoughts: int = 0  # tokens
    size: int = 0  # bytes
    marks: tuple[Mark, ...] = ()
    key: int = 0  # a hash of the history


class ReplyMatcher(Matcher):
    """It reads a first token as SentencePiece does, so the tracker must not."""

    def __init__(self, start: State, shared: ReplyContext):
        self._automaton, self._shared = start.automaton, shared
        self._vocabulary = shared.ids.vocabulary
        self._checkpoints = [Checkpoint(self._capped(start, 0))]
        self._grammar_states: dict[int, GrammarState] = {}
        self._entry: ActivePart | None = None
        self._exits: list[Exit] | None = None

    @property
    def here(self) -> Checkpoint:
        return self._checkpoints[-1]

    def spelling(self, token: int) -> bytes:
        """What `token` would add to the text."""
        if (state := self.here.state) and token in state.tags:
            return self._shared.names[token]
        return self._vocabulary.spelling(token, first=len(self._checkpoints) == 1)

    def accept_token(self, token: int) -> bool:
        here, data = self.here, self.spelling(token)
        key, size = hash((here.key, token)), here.size + len(data)
        transition, run_key = self._transition(token, data, key)
        if transition is None:
            return False
        run = None
        if transition.inside:
            part, grammar_state, scan = transition.inside
            self._grammar_states[run_key] = grammar_state
            run = PartPosition(part, run_key, len(grammar_state.tokens), scan)
        thoughts = here.thoughts + bool(here.state and here.state.thinking)
        state = transition.state and self._capped(transition.state, thoughts)
        self._checkpoints.append(
            Checkpoint(state, run, thoughts, size, here.marks + transition.marks, key)
        )
        self._entry = self._exits = None
        return True

    def _transition(self, token: int, data: bytes, key: int) -> tuple[Transition | None, int]:
        """Where the token leads, and the key of the run there."""
        here, state = self.here, self.here.state
        if state and token in state.tags:
            following = state.after(TAG + token)
            event = following and following.event
            return Transition(
                following, None, ((event, here.size + len(data)),) if event else ()
            ), key
        if not self._vocabulary.table[token]:
            return None, key
        shifted = self._is_first and token in self._vocabulary.openings
        frame = walk(state, data, here.size, enter_at_once=shifted) if state else None
        inside = None if shifted or (frame and frame.committed) else self.inside()
        if inside is None or not (here.run or data[0] in inside.part.inner.starts):
            return frame, key
        moved = advance_part(self._automaton, inside, data, here.size, token)
        if moved is None:
            return frame, key
        begun = () if here.run else ((inside.part.inner, here.size),)
        transition = Transition(
            moved.state or (frame and frame.state), moved.inside, begun + moved.marks
        )
        return transition, key if moved.marks else self.run_key

    def rollback(self, count: int) -> None:
        del self._checkpoints[len(self._checkpoints) - count :]
        self._entry = self._exits = None
        if run := self.here.run:
            part = self._grammar_states[run.key]
            part.rollback(max(0, len(part.tokens) - run.steps))

    def fork(self) -> Matcher:
        other = copy.copy(self)
        other._checkpoints, other._entry = self._checkpoints.copy(), None
        other._grammar_states = {
            key: grammar_state.fork() for key, grammar_state in self._grammar_states.items()
        }
        return other

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self.fill_from_part(row)
        for token, _ in self.exits:
            put(row, token, True)
        if table := self.table():
            row |= table.row[: len(row)]

    def fill_from_part(self, row: TokenBitmask) -> None:
        """Only the tokens that lie within the part that is under way, or may begin."""
        inside = self.inside()
        if inside is None:
            row[:] = 0
            return
        inside.grammar_state.matcher.fill_bitmask(row)
        for token in self._shared.names:
            if not self._vocabulary.tokens[token]:
                put(row, token, False)
        if self._is_first:
            row &= ~self._shared.ids.bits(list(self._vocabulary.openings))[: len(row)]

    @property
    def accepting(self) -> bool:
        state, run = self.here[:2]
        if state and state.accepting:
            return True
        return bool(
            run and not run.part.inner.tool and self._grammar_states[run.key].matcher.accepting
        )

    @property
    def exits(self) -> list[Exit]:
        if self._exits is None:
            inside = self.inside()
            self._exits = self._shared.exits.of(inside) if inside else []
        return self._exits

    def table(self) -> Table | None:
        state = self.here.state
        return self._shared.tables.of(state, self._is_first) if state else None

    def inside(self) -> ActivePart | None:
        """The part that is under way, or else the one that may begin here."""
        state, run = self.here[:2]
        if run:
            return ActivePart(run.part, self._grammar_states[run.key], run.scan)
        if self._entry is None and state and state.part:
            self._entry = enter(state.part)
        return self._entry

    @property
    def run_key(self) -> int:
        return self.here.run.key if self.here.run else self.here.key

    @property
    def _is_first(self) -> bool:
        return len(self._checkpoints) == 1 and bool(self._vocabulary.openings)

    def _capped(self, state: State, thoughts: int) -> State:
        return state.closing if state.thinking and thoughts >= self._shared.cap else state


class ReplyState(GrammarState):
    matcher: ReplyMatcher

    def likely_text(self) -> Guess | None:
        part = self.matcher.inside() if self.matcher.here.run else None
        return part.grammar_state.likely_text() if part else None
