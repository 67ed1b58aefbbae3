"""The steps of a reply, as a graph. Each stage names what follows it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from constrained_gen.reply.inner import Inner
from constrained_gen.schema.regular.terms import Term


class Event(Enum):
    THINKING = auto()
    THOUGHT = auto()
    CALL = auto()
    PART_END = auto()


@dataclass(eq=False)
class Text:
    """Along its shortest match, the term's shortest rest must be that match's rest."""

    term: Term
    next: Stage
    imitation: bool = False  # a tag spelt in pieces, though it has a token of its own


@dataclass(eq=False)
class Tag:
    token: int
    next: Stage


@dataclass(eq=False)
class Either:
    options: list[Stage]
    loops: bool = False  # then only the first option leads out


@dataclass(eq=False)
class Free:
    """Any text, at any point of which an exit may begin."""

    exits: list[Stage]
    thinking: bool = False


@dataclass(eq=False)
class Commit:
    """The first reading of the text to get here is the only one from then on."""

    event: Event
    next: Stage


@dataclass(eq=False)
class Part:
    """Text under a grammar: the answer, which ends the reply, or a call's JSON object."""

    inner: Inner
    next: Stage


class End:
    pass


END = End()
Stage = Text | Tag | Either | Free | Commit | Part | End
