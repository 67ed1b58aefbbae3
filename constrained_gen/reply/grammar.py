"""A reply behind the engines' contract, so that rows are tracked as under any constraint."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

from constrained_gen.engines.contract import Grammar, Matcher, Row
from constrained_gen.masks.bits import put
from constrained_gen.reply.automaton import TAG, State
from constrained_gen.reply.exits import Exit, Exits
from constrained_gen.reply.moves import Inside, Landing, Mark, enter, go_on, walk
from constrained_gen.reply.stages import Part
from constrained_gen.reply.tables import Table, Tables
from constrained_gen.schema.language.scanner import Scan
from constrained_gen.tracking.cursor import Cursor
from constrained_gen.tracking.rules import Emittable


class Shared(NamedTuple):
    """What the modes of one reply have in common."""

    ids: Emittable
    names: Mapping[int, bytes]  # of the tags that are tokens
    cap: float  # on the tokens of thinking
    tables: Tables
    exits: Exits


class ReplyGrammar(Grammar):
    def __init__(self, start: State, shared: Shared):
        self.start, self.shared = start, shared

    def matcher(self) -> ReplyMatcher:
        return ReplyMatcher(self.start, self.shared)


class Run(NamedTuple):
    """An `Inside` at one step. Its cursor moves on, so the matcher keeps that under `key`."""

    part: Part
    key: int  # the history at which the cursor's own history begins
    steps: int
    scan: Scan


class Place(NamedTuple):
    state: State | None
    run: Run | None = None
    thoughts: int = 0  # tokens
    size: int = 0  # bytes
    marks: tuple[Mark, ...] = ()
    key: int = 0  # a hash of the history


class ReplyMatcher(Matcher):
    """It reads a first token as SentencePiece does, so the tracker must not."""

    def __init__(self, start: State, shared: Shared):
        self._automaton, self._shared = start.automaton, shared
        self._vocabulary = shared.ids.vocabulary
        self._places = [Place(self._capped(start, 0))]
        self._cursors: dict[int, Cursor] = {}
        self._entry: Inside | None = None
        self._exits: list[Exit] | None = None

    @property
    def here(self) -> Place:
        return self._places[-1]

    def spelling(self, token: int) -> bytes:
        """What `token` would add to the text."""
        if (state := self.here.state) and token in state.tags:
            return self._shared.names[token]
        return self._vocabulary.spelling(token, first=len(self._places) == 1)

    def advance(self, token: int) -> bool:
        here, data = self.here, self.spelling(token)
        key, size = hash((here.key, token)), here.size + len(data)
        landing, run_key = self._land(token, data, key)
        if landing is None:
            return False
        run = None
        if landing.inside:
            part, cursor, scan = landing.inside
            self._cursors[run_key] = cursor
            run = Run(part, run_key, len(cursor.tokens), scan)
        thoughts = here.thoughts + bool(here.state and here.state.thinking)
        state = landing.state and self._capped(landing.state, thoughts)
        self._places.append(Place(state, run, thoughts, size, here.marks + landing.marks, key))
        self._entry = self._exits = None
        return True

    def _land(self, token: int, data: bytes, key: int) -> tuple[Landing | None, int]:
        """Where the token leads, and the key of the run there."""
        here, state = self.here, self.here.state
        if state and token in state.tags:
            following = state.after(TAG + token)
            event = following and following.event
            return Landing(following, None, ((event, here.size + len(data)),) if event else ()), key
        if not self._vocabulary.table[token]:
            return None, key
        shifted = self._is_first and token in self._vocabulary.openings
        frame = walk(state, data, here.size, enter_at_once=shifted) if state else None
        inside = None if shifted or (frame and frame.committed) else self.inside()
        if inside is None or not (here.run or data[0] in inside.part.inner.starts):
            return frame, key
        moved = go_on(self._automaton, inside, data, here.size, token)
        if moved is None:
            return frame, key
        begun = () if here.run else ((inside.part.inner, here.size),)
        landing = Landing(moved.state or (frame and frame.state), moved.inside, begun + moved.marks)
        return landing, key if moved.marks else self.run_key

    def rollback(self, count: int) -> None:
        del self._places[len(self._places) - count :]
        self._entry = self._exits = None
        if run := self.here.run:
            self._cursors[run.key].truncate(run.steps)

    def fork(self) -> Matcher:
        other = copy.copy(self)
        other._places, other._entry = self._places.copy(), None
        other._cursors = {key: cursor.fork() for key, cursor in self._cursors.items()}
        return other

    def fill(self, row: Row) -> None:
        self.fill_from_part(row)
        for token, _ in self.exits:
            put(row, token, True)
        if table := self.table():
            row |= table.row[: len(row)]

    def fill_from_part(self, row: Row) -> None:
        """Only the tokens that lie within the part that is under way, or may begin."""
        inside = self.inside()
        if inside is None:
            row[:] = 0
            return
        inside.cursor.matcher.fill(row)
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
        return bool(run and not run.part.inner.tool and self._cursors[run.key].matcher.accepting)

    @property
    def exits(self) -> list[Exit]:
        if self._exits is None:
            inside = self.inside()
            self._exits = self._shared.exits.of(inside) if inside else []
        return self._exits

    def table(self) -> Table | None:
        state = self.here.state
        return self._shared.tables.of(state, self._is_first) if state else None

    def inside(self) -> Inside | None:
        """The part that is under way, or else the one that may begin here."""
        state, run = self.here[:2]
        if run:
            return Inside(run.part, self._cursors[run.key], run.scan)
        if self._entry is None and state and state.part:
            self._entry = enter(state.part)
        return self._entry

    @property
    def run_key(self) -> int:
        return self.here.run.key if self.here.run else self.here.key

    @property
    def _is_first(self) -> bool:
        return len(self._places) == 1 and bool(self._vocabulary.openings)

    def _capped(self, state: State, thoughts: int) -> State:
        return state.closing if state.thinking and thoughts >= self._shared.cap else state
