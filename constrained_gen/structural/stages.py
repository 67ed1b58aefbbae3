"""The steps of a reply, as a graph. Each stage names what follows it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from operator import itemgetter

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.automata.regular.terms import Term, literal, words
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends import compile_grammar
from constrained_gen.grammar.backends.languages import has_quotes
from constrained_gen.grammar.budget.endings import SearchedBudget
from constrained_gen.grammar.budget.planner import BudgetPlanner, planner_for
from constrained_gen.grammar.state import Budget, GrammarState
from constrained_gen.grammar.tokens import TokenClasses, TokenCounter
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.schema.tools import Tool, blaming, simple_output
from constrained_gen.structural.arguments import Cursor
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_LARGE = 20_000  # characters; llguidance compiles every schema below this that we can read


class Event(Enum):
    THINKING_START = auto()
    THINKING_END = auto()
    ANSWER_START = auto()
    ANSWER_END = auto()
    CALL = auto()
    PART_START = auto()
    PART_END = auto()
    ARGUMENTS_START = auto()  # of those in a style
    ARGUMENTS_END = auto()


@dataclass(eq=False)
class Text:
    """Text that a term matches. Costs assume that its shortest match stays so at every byte."""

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
    loops: bool = False  # whether all options but the first come back here
    is_trie: bool = False  # whether this is a branch of `one_of`, which a token may span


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


@dataclass(eq=False)
class Arguments:
    """A call's arguments in a style other than JSON, from after their first byte or tag."""

    tool: str
    delimiter: bytes  # that byte or tag
    cursor: Cursor
    cost: float  # of the shortest arguments
    tags: Tags
    next: Stage


class End:
    """The reply may end here."""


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

    def __init__(self, ids: Mapping[str, int], counter: TokenCounter, eos: Collection[str]):
        self._ids, self._counter, self._eos = ids, counter, eos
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
        return len(pieces) // 2 + sum(map(self._counter.count, pieces[::2]))

    def first(self, text: bytes) -> tuple[int, bytes]:
        """The first of the tokens that `count` counts, and the text that is left."""
        before, *tags = self._bytes_splitter.split(text, maxsplit=1)
        if not before:
            return self._ids[tags[0].decode()], tags[1]
        token, rest = self._counter.first(before)
        return token, text[len(before) - len(rest) :]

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


class InnerGrammar:
    """A grammar inside a reply, which a backend matches. This base class is the answer's."""

    tool: str | None = None

    def __init__(self, spec: Spec, engine: str, ids: TokenClasses, source: Source | None):
        self._spec, self._engine, self._ids = spec, engine, ids
        quotes = source and isinstance(spec, JsonSpec) and has_quotes(spec, ids.vocabulary)
        self._source = source if quotes else None

    @cached_property
    def planner(self) -> BudgetPlanner:
        grammar = compile_grammar(self._ids.vocabulary, self._spec, self._engine)
        return planner_for(grammar, self._ids, self._source)

    @cached_property
    def output(self) -> bytes | None:
        """A short whole text, if one is known."""
        return self.planner.output

    @cached_property
    def starts(self) -> bytes:
        """The bytes that may come first."""
        matcher = self.planner.grammar.backend.matcher()
        steps = self._ids.vocabulary.byte_ids(bytes(range(256)))
        return bytes(byte for byte, step in enumerate(steps) if matcher.allows([step]))

    @cached_property
    def may_be_empty(self) -> bool:
        return self.planner.grammar.backend.matcher().accepting

    @cached_property
    def term(self) -> Term | None:
        """The whole language, for a regex or a choice."""
        language = self.planner.language
        term = language.root.options[0] if language and language.whitespace is None else None
        return term if isinstance(term, Term) else None

    @cached_property
    def cost(self) -> float:
        """The tokens that a whole text takes."""
        return 0 if self.may_be_empty else self._ids.counter.count(self.output or b"")

    def budget(self, limit: float) -> Budget:
        """Its first planned ending is the text that `cost` counted."""
        return self.planner.budget(limit, self.output)

    def cost_after(self, state: GrammarState) -> float:
        """The tokens that are enough to finish a text that has just begun."""
        if (language := self.planner.language) is None:
            return self.cost + SearchedBudget.MARGIN + len(self.output or b"")
        position = language.start().feed(self._ids.vocabulary.decode(state.tokens))
        ending = position.finish() if position else None
        return float("inf") if ending is None else self._ids.counter.count(ending)


class ArgumentsGrammar(InnerGrammar):
    """A tool's grammar. It is compiled when the model calls the tool; a budget needs no engine."""

    def __init__(self, tool: Tool, engine: str, ids: TokenClasses, source: Source | None):
        super().__init__(tool.arguments, engine, ids, source)
        self.tool = tool.name
        self.starts, self.may_be_empty, self.term = b"{", False, None
        with blaming(tool.name):
            lazy = engine == "llguidance" and len(tool.arguments.schema) < _LARGE
            lazy = lazy and not self._source
            self.output = _shortest(ids.vocabulary, tool.arguments) if lazy else self.planner.output
            if not ids.counter.has_bytes(self.output or b"") and self.cost == float("inf"):
                raise ConstraintError(
                    f"The tokenizer cannot spell {self.output!r:.60}. Use another model."
                )


@per_vocabulary(4096)
def _shortest(vocabulary: Vocabulary, spec: JsonSpec) -> bytes | None:
    return simple_output(spec) or schema_language(spec).root.text
