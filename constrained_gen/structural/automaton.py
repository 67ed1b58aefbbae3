"""A lazily built DFA over a reply's stages. Each state is a set of NFA threads.

`walk` takes bytes through it, into a part's own grammar, and out again.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term
from constrained_gen.concurrency import cached_property
from constrained_gen.grammar.state import GrammarState
from constrained_gen.grammar.tokens import TokenCounter
from constrained_gen.structural.arguments import ANY_BYTE, Cursor
from constrained_gen.structural.stages import (
    END,
    Alternatives,
    Arguments,
    Commit,
    Event,
    FreeText,
    Part,
    Stage,
    Tag,
    Text,
)

Thread = tuple[Stage, Any]  # with a `Text`, the term that remains; with `Arguments`, a `Cursor`
TAG = 256  # symbols are bytes, then token ids from here up
_STATES = 50_000  # that are kept: lengths and nesting in styled arguments make ever new ones
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
_BEFORE_OPEN_STRING = re.compile(rb'(?:[^"]+|%s)*' % _STRING.pattern, re.DOTALL)


class Automaton:
    def __init__(self, counter: TokenCounter):
        self._counter = counter
        self._states: dict[tuple[tuple[Thread, ...], Event | None], State] = {}
        self._costs: dict[Stage, float] = {}

    def at(self, stage: Stage) -> State:
        return self.state([_entering(stage)])

    def state(self, threads: Iterable[Thread], event: Event | None = None) -> State:
        """The state of these threads and of all that they lead to without a symbol."""
        found: dict[Thread, None] = {}
        stack = list(threads)[::-1]
        while stack:
            stage, term = thread = stack.pop()
            if isinstance(stage, Commit):
                return self.state([_entering(stage.next)], stage.event)
            if isinstance(stage, Alternatives):
                stack += map(_entering, reversed(stage.options))
            elif thread not in found:
                if not isinstance(stage, Text) or term is not EMPTY:
                    found[thread] = None
                if isinstance(stage, FreeText):
                    stack += map(_entering, reversed(stage.exits))
                elif isinstance(stage, Text | Arguments) and _may_end(stage, term):
                    stack.append(_entering(stage.next))
        if len(self._states) > _STATES:
            old, self._states = self._states, {}
            for state in list(old.values()):
                state.forget_transitions()
        key = tuple(found), event
        return self._states.get(key) or self._states.setdefault(key, State(self, *key))

    def cost(self, stage: Stage) -> float:
        """Tokens that are enough to get from `stage` to the end."""
        if stage not in self._costs:
            self._costs[stage] = self._cost(stage)
        return self._costs[stage]

    def cost_from(self, state: State | None, active: ActivePart | None) -> float:
        """The same from a state or from inside a part, whichever is less."""
        cost = state.cost if state else math.inf
        if active is None:
            return cost
        return min(cost, active.part.inner.cost_after(active.state) + self.cost(active.part.next))

    def text_cost(self, term: Term, stage: Stage) -> float:
        """The same for a match of `term` and then `stage`. Adjacent texts count as one."""
        text = shortest(term) or b""
        while True:
            if isinstance(stage, Text | Commit):
                text += shortest(stage.term) or b"" if isinstance(stage, Text) else b""
                stage = stage.next
            elif isinstance(stage, Alternatives) and stage.is_trie:
                stage = min(stage.options, key=self.cost)
            else:
                return self._counter.count(text) + self.cost(stage)

    def _cost(self, stage: Stage) -> float:
        if isinstance(stage, Text | Commit):
            return math.inf if _is_spelt_out(stage) else self.text_cost(EMPTY, stage)
        if isinstance(stage, Tag):
            return 1 + self.cost(stage.next)
        if isinstance(stage, Part):
            return stage.inner.cost + self.cost(stage.next)
        if isinstance(stage, Arguments):
            return stage.cost + self.cost(stage.next)
        if isinstance(stage, Alternatives):
            return min(map(self.cost, stage.options[:1] if stage.loops else stage.options))
        if isinstance(stage, FreeText) and END not in stage.exits:
            return min(map(self.cost, stage.exits))
        return 0


class State:
    """Threads come oldest first. Equal states are one object, which caches its transitions."""

    def __init__(self, automaton: Automaton, threads: tuple[Thread, ...], event: Event | None):
        self.automaton = automaton
        self.event = event  # that of the commit which the last symbol passed
        self._threads = threads
        self._next: dict[int, State | None] = {}
        stages = [stage for stage, _ in threads]
        self.part = next((stage for stage in stages if isinstance(stage, Part)), None)
        self.tags = {stage.token for stage in stages if isinstance(stage, Tag)}
        self.cursor: Cursor | None = None  # of the arguments that are being read
        self.arguments: Arguments | None = None  # and their stage
        self.may_have_repeated = False  # a key or an item, with the last symbol
        for stage, cursor in threads:
            if isinstance(stage, Arguments):
                self.tags |= stage.tags.starting(cursor.literals)
                self.cursor = None if cursor.is_done else cursor
                self.arguments = stage
                self.may_have_repeated = cursor.may_have_repeated
        self._free = [stage for stage in stages if isinstance(stage, FreeText)]
        self.thinking = any(stage.thinking for stage in self._free)
        self.accepting = END in stages or bool(self.part and self.part.inner.may_be_empty)

    def after(self, symbol: int) -> State | None:
        try:
            return self._next[symbol]
        except KeyError:
            moved = [new for old in self._threads_for(symbol) if (new := _step(old, symbol))]
            # Free text spawns the newest threads, so it goes last.
            moved.sort(key=lambda thread: isinstance(thread[0], FreeText))
            state = self.automaton.state(moved) if moved else None
            state = self._next[symbol] = state if state and state._threads else None
            return state

    def mark(self, offset: int) -> Mark:
        assert self.event is not None
        begun = self.arguments if self.event is Event.ARGUMENTS_START else None
        return Mark(self.event, offset, arguments=begun)

    def forget_transitions(self) -> None:
        self._next = {}

    def _threads_for(self, symbol: int) -> Iterable[Thread]:
        """Of hundreds of tools' names, few go on with any one byte."""
        if symbol >= TAG:
            return self._threads
        groups = (group for head, group in self._by_head.items() if head >> symbol & 1)
        return [self._threads[index] for index in sorted(set().union(*groups))]

    @cached_property
    def _by_head(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for index, (stage, term) in enumerate(self._threads):
            for head in [ANY_BYTE] if isinstance(stage, FreeText) else term.heads:
                found[head].append(index)
        return found

    @cached_property
    def heads(self) -> frozenset[int]:
        """Bitmasks of bytes. Bytes that are in the same masks lead to the same state."""
        return frozenset(self._by_head)

    def after_plain(self, data: bytes) -> State | None:
        """None if `data` meets a commit, a part or arguments, or begins or ends thinking."""
        state: State | None = self
        for byte in data:
            if state is None or state.part or state.arguments:
                return None
            if (state := state.after(byte)) and state.event:
                return None
        is_plain = state and not state.arguments and state.thinking == self.thinking
        return state if is_plain else None

    def split(self) -> tuple[State, State] | None:
        """The free text alone, and the exits that have begun in it; None unless it has both."""
        free = self.automaton.state(map(_entering, self._free))
        begun = [thread for thread in self._threads if thread not in free._threads]
        return (free, self.automaton.state(begun)) if self._free and begun else None

    @cached_property
    def closing(self) -> State:
        """This state once the cap on thinking is reached: only the end tag can go on."""
        return self.automaton.state(
            thread
            for thread in self._threads
            if not isinstance(thread[0], FreeText) and not _is_spelt_out(thread[0])
        )

    @cached_property
    def cost(self) -> float:
        """Tokens that are enough to finish. Some token leads to a state that costs one less."""
        if self.accepting:
            return 0
        # Of a tag begun twice, the older would be complete first, and cut the other short.
        oldest = dict(reversed(self._threads))
        return min(
            self._thread_cost(stage, term)
            for stage, term in oldest.items()
            if not isinstance(stage, FreeText) and not _is_spelt_out(stage)
        )

    def _thread_cost(self, stage: Stage, term: Any) -> float:
        if isinstance(stage, Text):
            return self.automaton.text_cost(term, stage.next)
        if isinstance(stage, Arguments):
            return float(term.cost) + self.automaton.cost(stage.next)
        return self.automaton.cost(stage)


def _entering(stage: Stage) -> Thread:
    if isinstance(stage, Arguments):
        return stage, stage.cursor
    return stage, stage.term if isinstance(stage, Text) else EMPTY


def _may_end(stage: Text | Arguments, term: Any) -> bool:
    return bool(term.nullable if isinstance(stage, Text) else term.is_done)


def _is_spelt_out(stage: Stage) -> bool:
    return isinstance(stage, Text) and stage.spelt_out


def _step(thread: Thread, symbol: int) -> Thread | None:
    stage, term = thread
    if isinstance(stage, Arguments):
        is_expected = symbol < TAG or symbol - TAG in stage.tags.starting(term.literals)
        if term.is_done or not is_expected:
            return None
        cursor = term.feed(bytes([symbol]) if symbol < TAG else stage.tags.names[symbol - TAG])
        return (stage, cursor) if cursor else None
    if symbol >= TAG:
        matches = isinstance(stage, Tag) and stage.token == symbol - TAG
        return _entering(stage.next) if matches else None  # type: ignore[union-attr]
    if isinstance(stage, Text) and (rest := term.after(symbol)) is not NOTHING:
        return stage, rest
    return thread if isinstance(stage, FreeText) else None


class Mark(NamedTuple):
    """Where in a reply something began or ended."""

    event: Event
    offset: int  # in bytes
    tool: str | None = None  # whose JSON arguments begin, or whose styled arguments end
    json: bytes = b""  # of those that end
    arguments: Arguments | None = None  # the styled ones that begin


class Nesting(NamedTuple):
    """What is open in a JSON text."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def after(self, data: bytes) -> Nesting:
        text = b'"' * self.quoted + b"\\" * self.escaped + data
        found = _BEFORE_OPEN_STRING.match(text)
        assert found
        outside, string = _STRING.sub(b"", found[0]), text[found.end() :]
        change = sum(map(outside.count, b"[{")) - sum(map(outside.count, b"]}"))
        backslashes = len(string) - len(string.rstrip(b"\\"))
        return Nesting(self.depth + change, bool(string), backslashes % 2 == 1)

    def object_end(self, data: bytes) -> int | None:
        """How many bytes of `data` close the outermost object, if any do."""
        end = data.find(b"}") + 1
        while end and self.after(data[:end]).depth > 0:
            end = data.find(b"}", end) + 1
        return end or None


class ActivePart(NamedTuple):
    """A part that is being matched."""

    part: Part
    state: GrammarState
    nesting: Nesting  # for arguments, which end where their object closes


class Transition(NamedTuple):
    """Where bytes lead. Both fields are set while the text may be the answer or a call."""

    state: State | None
    active: ActivePart | None
    marks: tuple[Mark, ...] = ()

    @property
    def committed(self) -> bool:
        return any(mark.event is not Event.PART_START for mark in self.marks)


def walk(state: State, data: bytes, offset: int, enter_at_once: bool = True) -> Transition | None:
    """None if `data`, which begins at byte `offset` of the reply, is not allowed."""
    automaton = state.automaton
    marks: list[Mark] = []
    current: State | None = state
    entry: tuple[Part, int] | None = None
    for index, byte in enumerate(data):
        if current is None:
            break
        if current.part and (index or enter_at_once) and byte in current.part.inner.starts:
            entry = current.part, index
        current = current.after(byte)
        if current and current.event:
            marks.append(current.mark(offset + index + 1))
            entry = None
    outer = Transition(current, None, tuple(marks)) if current else None
    if entry is None:
        return outer
    part, index = entry
    begun = *marks, Mark(Event.PART_START, offset + index, part.inner.tool)
    moved = advance_part(automaton, enter(part), data[index:], offset + index)
    if moved is None:
        return outer
    return Transition(moved.state or current, moved.active, begun + moved.marks)


def enter(part: Part) -> ActivePart:
    return ActivePart(part, GrammarState(part.inner.planner.grammar), Nesting())


def advance_part(
    automaton: Automaton, active: ActivePart, data: bytes, offset: int, token: int | None = None
) -> Transition | None:
    """Feeds `data` to the part, as `token` if one is given. A refusal leaves the part unchanged."""
    part, part_state, nesting = active
    end = nesting.object_end(data) if part.inner.tool else None
    if token is not None and end in (None, len(data)):
        steps = [token]
    else:
        steps = part_state.ids.vocabulary.byte_ids(data[:end])
    if end is None:
        if not part_state.accept_steps(steps):
            return None
        after = nesting.after(data) if part.inner.tool else nesting
        return Transition(None, ActivePart(part, part_state, after))
    rest = walk(automaton.at(part.next), data[end:], offset + end)
    if rest is None or not part_state.accept_steps(steps):
        return None
    return rest._replace(marks=(Mark(Event.PART_END, offset + end), *rest.marks))
