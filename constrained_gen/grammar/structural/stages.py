"""The steps of a reply, as a graph. Each stage names what follows it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from constrained_gen.grammar.structural.inner import InnerGrammar
from constrained_gen.schema.regular.terms import Term, literal


class Event(Enum):
    THINKING_START = auto()
    THINKING_END = auto()
    CALL = auto()
    PART_END = auto()


@dataclass(eq=False)
class Text:
    """Along its shortest match, the term's shortest rest must be that match's rest."""

    term: Term
    next: Stage
    spelt_out: bool = False  # a tag spelt in pieces, though it has a token of its own


@dataclass(eq=False)
class Tag:
    token: int
    next: Stage


@dataclass(eq=False)
class Alternatives:
    options: list[Stage]
    loops: bool = False  # then only the first option leads out


@dataclass(eq=False)
class FreeText:
    """Any text, at any point of which an exit may begin."""

    exits: list[Stage]
    thinking: bool = False


@dataclass(eq=False)
class Commit:
    """The first thread to get here drops all others, like a cut in a PEG."""

    event: Event
    next: Stage


@dataclass(eq=False)
class Part:
    """Text under a grammar: the answer, which ends the reply, or a call's JSON object."""

    inner: InnerGrammar
    next: Stage


class End:
    pass


END = End()
Stage = Text | Tag | Alternatives | FreeText | Commit | Part | End


class Tags:
    """Makes the stages that match a tag. `ids` has the tags that are tokens of their own."""

    def __init__(self, ids: Mapping[str, int]):
        self._ids = ids
        names = sorted(ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def exact(self, tag: str, then: Stage) -> Stage:
        """The tag as the model learnt it: a token of its own is never spelt in pieces."""
        for piece in filter(None, reversed(self._splitter.split(tag))):
            then = Tag(self._ids[piece], then) if piece in self._ids else Text(literal(piece), then)
        return then

    def triggers(self, tag: str, then: Stage) -> list[Stage]:
        """The tag as an exit from free text, where pieces that spell it must count too."""
        if not self._splitter.search(tag):
            return [self.exact(tag, then)]
        return [self.exact(tag, then), Text(literal(tag), then, spelt_out=True)]
