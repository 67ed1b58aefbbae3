"""The steps of a reply, as a graph. Each stage names what follows it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from operator import itemgetter

from constrained_gen.automata.regular.terms import Term, literal, words
from constrained_gen.grammar.tokens import Speller
from constrained_gen.structural.arguments import Cursor
from constrained_gen.structural.inner import InnerGrammar


class Event(Enum):
    THINKING_START = auto()
    THINKING_END = auto()
    ANSWER_START = auto()
    ANSWER_END = auto()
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
    is_trie: bool = False  # a node of one, in the middle of a text


@dataclass(eq=False)
class FreeText:
    """Any text, at any point of which an exit may begin."""

    exits: list[Stage]
    thinking: bool = False


@dataclass(eq=False)
class Commit:
    """The first thread to get here drops all others, like a cut in a PEG."""

    event: Event | Arguments
    next: Stage


@dataclass(eq=False)
class Part:
    """Text under a grammar: the answer, which ends the reply, or a call's JSON object."""

    inner: InnerGrammar
    next: Stage


@dataclass(eq=False)
class Arguments:
    """A call's arguments in a style other than JSON, from behind their first byte or tag."""

    tool: str
    delimiter: bytes  # that byte or tag
    cursor: Cursor
    cost: float  # of the shortest arguments
    tags: Tags
    next: Stage


class End:
    pass


END = End()
Stage = Text | Tag | Alternatives | FreeText | Commit | Part | Arguments | End


def one_of(texts: Mapping[str, Stage]) -> Stage:
    """Any of the texts, and then its stage. As a trie, hundreds of names are a few threads."""

    def branch(entries: list[tuple[bytes, Stage]], depth: int) -> Stage:
        shared = os.path.commonprefix([entries[0][0], entries[-1][0]])  # noqa: RUF071
        end, (text, then) = len(shared), entries[0]
        if len(entries) > 1:
            groups = groupby(entries, key=lambda entry: entry[0][end : end + 1])
            then = Alternatives([branch(list(same), end) for _, same in groups], is_trie=True)
        return Text(words([text[depth:end]]), then) if end > depth else then

    return branch(
        sorted(((text.encode(), then) for text, then in texts.items()), key=itemgetter(0)), 0
    )


class Tags:
    """Makes the stages that match a tag. `ids` has the tags that are tokens of their own."""

    def __init__(self, ids: Mapping[str, int], speller: Speller, eos: Collection[str] = ()):
        self._ids, self._speller, self._eos = ids, speller, eos
        self.names = {token: name.encode() for name, token in ids.items()}
        names = sorted(ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._bytes_splitter = re.compile(self._splitter.pattern.encode())

    def before_eos(self, text: str) -> str:
        for name in self._eos:
            text = text.partition(name)[0]
        return text

    def starting(self, texts: Iterable[bytes]) -> set[int]:
        """The tokens with which any of `texts` begins."""
        found = filter(None, map(self._bytes_splitter.match, texts))
        return {self._ids[match[0].decode()] for match in found}

    def count(self, text: bytes) -> float:
        """The tokens that `text` takes."""
        pieces = self._bytes_splitter.split(text)
        return len(pieces) // 2 + sum(map(self._speller.count, pieces[::2]))

    def first(self, text: bytes) -> tuple[int, bytes]:
        """As `Speller.first`."""
        plain, *tags = self._bytes_splitter.split(text, maxsplit=1)
        if not plain:
            return self._ids[tags[0].decode()], tags[1]
        token, rest = self._speller.first(plain)
        return token, text[len(plain) - len(rest) :]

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
