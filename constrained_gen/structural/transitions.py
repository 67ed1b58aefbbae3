"""Where some bytes lead: through the automaton, into an inner grammar, and out of it."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from constrained_gen.automata.json.scanner import Scan
from constrained_gen.grammar.state import GrammarState
from constrained_gen.structural.automaton import Automaton, State
from constrained_gen.structural.inner import InnerGrammar
from constrained_gen.structural.stages import Arguments, Event, Part
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

# What ended or began, at which byte of the reply. Bytes are the JSON of `Arguments` that ended.
Mark = tuple[Event | InnerGrammar | Arguments | bytes, int]
_START_SCAN = Scan(items=False)


class ActivePart(NamedTuple):
    """A part that is being matched."""

    part: Part
    state: GrammarState
    scan: Scan  # for arguments, which end where their object closes


class Transition(NamedTuple):
    """Both are set while the text may yet turn out to be the answer or something else."""

    state: State | None
    active: ActivePart | None
    marks: tuple[Mark, ...] = ()

    @property
    def committed(self) -> bool:
        return any(isinstance(what, Event | Arguments) for what, _ in self.marks)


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
            marks.append((current.event, offset + index + 1))
            entry = None
    outer = Transition(current, None, tuple(marks)) if current else None
    if entry is None:
        return outer
    part, index = entry
    begun: tuple[Mark, ...] = (*marks, (part.inner, offset + index))
    moved = advance_part(automaton, enter(part), data[index:], offset + index)
    if moved is None:
        return outer
    return Transition(moved.state or current, moved.active, begun + moved.marks)


def enter(part: Part) -> ActivePart:
    return ActivePart(part, GrammarState(part.inner.planner.grammar), _START_SCAN)


def advance_part(
    automaton: Automaton, active: ActivePart, data: bytes, offset: int, token: int | None = None
) -> Transition | None:
    """Move the part's state, by `token` if that is what spells `data`. It stays on refusal."""
    part, part_state, scan = active
    end = _object_end(scan, data) if part.inner.tool else None
    if end is None or end == len(data):
        steps = part_state.ids.vocabulary.byte_ids(data) if token is None else [token]
    else:
        steps = part_state.ids.vocabulary.byte_ids(data[:end])
    if end is None:
        after = scan.feed(data)[0] if part.inner.tool else scan
        return (
            Transition(None, ActivePart(part, part_state, after))
            if after and part_state.accept_steps(steps)
            else None
        )
    rest = walk(automaton.at(part.next), data[end:], offset + end)
    if rest is None or not part_state.accept_steps(steps):
        return None
    return rest._replace(marks=((Event.PART_END, offset + end), *rest.marks))


def _object_end(scan: Scan, data: bytes) -> int | None:
    """How many bytes of `data` close the outermost object, if any do."""
    end = data.find(b"}") + 1
    while end:
        after, _ = scan.feed(data[:end])
        if after is not None and not after.depth:
            return end
        end = data.find(b"}", end) + 1
    return None


Exit = tuple[int, float]  # a token, and the tokens that are enough to finish after it
Nesting = tuple[int, bool, bool]  # the depth, and whether a string and an escape are open


class Exits:
    """Finds the tokens that close a call's arguments and go on past them, such as `}}`."""

    def __init__(self, automaton: Automaton, vocabulary: Vocabulary):
        self._automaton, self._vocabulary = automaton, vocabulary
        self._by_head = lru_cache(maxsize=256)(self._group)

    def of(self, active: ActivePart) -> list[Exit]:
        part, part_state, scan = active
        if part.inner.tool is None:
            return []
        nesting = scan.depth, scan.string >= 0, scan.escaped
        found = []
        for steps, exits in self._by_head(self._automaton.at(part.next), nesting):
            if part_state.matcher.accept_tokens(steps):
                part_state.matcher.rollback(len(steps))
                found += exits
        return found

    def _group(self, state: State, nesting: Nesting) -> list[tuple[list[int], list[Exit]]]:
        """By the piece that belongs to the arguments, the tokens whose rest `state` takes."""
        groups: dict[bytes, list[Exit]] = {}
        for token, head, tail in _splits(self._vocabulary, nesting):
            if (transition := walk(state, tail, 0)) and transition.state:
                groups.setdefault(head, []).append((token, transition.state.cost))
        return [(self._vocabulary.byte_ids(head), exits) for head, exits in groups.items()]


@per_vocabulary(128)
def _splits(vocabulary: Vocabulary, nesting: Nesting) -> list[tuple[int, bytes, bytes]]:
    depth, quoted, escaped = nesting
    scan, _ = _START_SCAN.feed(b"[" * depth + b'"' * quoted + b"\\" * escaped)
    assert scan is not None
    ends = (
        (token, data, _object_end(scan, data)) for token, data in _with_closing_brace(vocabulary)
    )
    return [(token, data[:end], data[end:]) for token, data, end in ends if end and data[end:]]


@per_vocabulary(4)
def _with_closing_brace(vocabulary: Vocabulary) -> list[tuple[int, bytes]]:
    return [(token, data) for token, data in enumerate(vocabulary.tokens) if b"}" in data[:-1]]
