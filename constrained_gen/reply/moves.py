"""Where some bytes lead: through the automaton, into an inner grammar, and out of it."""

from __future__ import annotations

from typing import NamedTuple

from constrained_gen.reply.automaton import Automaton, State
from constrained_gen.reply.inner import Inner
from constrained_gen.reply.stages import Event, Part
from constrained_gen.schema.language.scanner import Scan
from constrained_gen.tracking.cursor import Cursor

Mark = tuple[Event | Inner, int]  # what ended or began, at which byte of the reply
FRESH = Scan(items=False)


class Inside(NamedTuple):
    """A part under way."""

    part: Part
    cursor: Cursor
    scan: Scan  # for arguments, which end where their object closes


class Landing(NamedTuple):
    """Both are set while the text may yet turn out to be the answer or something else."""

    state: State | None
    inside: Inside | None
    marks: tuple[Mark, ...] = ()

    @property
    def committed(self) -> bool:
        return any(isinstance(what, Event) for what, _ in self.marks)


def walk(state: State, data: bytes, offset: int, enter_at_once: bool = True) -> Landing | None:
    """None if `data`, which begins at byte `offset` of the reply, is not allowed."""
    automaton = state.automaton
    marks: list[Mark] = []
    here: State | None = state
    entry: tuple[Part, int] | None = None
    for index, byte in enumerate(data):
        if here is None:
            break
        if here.part and (index or enter_at_once) and byte in here.part.inner.starts:
            entry = here.part, index
        here = here.after(byte)
        if here and here.event:
            marks.append((here.event, offset + index + 1))
            entry = None
    frame = Landing(here, None, tuple(marks)) if here else None
    if entry is None:
        return frame
    part, index = entry
    begun: tuple[Mark, ...] = (*marks, (part.inner, offset + index))
    moved = go_on(automaton, enter(part), data[index:], offset + index)
    if moved is None:
        return frame
    return Landing(moved.state or here, moved.inside, begun + moved.marks)


def enter(part: Part) -> Inside:
    return Inside(part, Cursor(part.inner.plan.rules), FRESH)


def go_on(
    automaton: Automaton, inside: Inside, data: bytes, offset: int, token: int | None = None
) -> Landing | None:
    """Move the part's cursor, by `token` if that is what spells `data`. It stays on refusal."""
    part, cursor, scan = inside
    end = closing(scan, data) if part.inner.tool else None
    if end is None or end == len(data):
        steps = cursor.rules.ids.vocabulary.byte_ids(data) if token is None else [token]
    else:
        steps = cursor.rules.ids.vocabulary.byte_ids(data[:end])
    if end is None:
        after = scan.feed(data)[0] if part.inner.tool else scan
        return Landing(None, Inside(part, cursor, after)) if after and cursor.take(steps) else None
    rest = walk(automaton.at(part.next), data[end:], offset + end)
    if rest is None or not cursor.take(steps):
        return None
    return rest._replace(marks=((Event.PART_END, offset + end), *rest.marks))


def closing(scan: Scan, data: bytes) -> int | None:
    """How many bytes of `data` close the outermost object, if any do."""
    end = data.find(b"}") + 1
    while end:
        after, _ = scan.feed(data[:end])
        if after is not None and not after.depth:
            return end
        end = data.find(b"}", end) + 1
    return None
