"""From a tree of lm-format-enforcer's parser objects to one parser of bytes."""

from __future__ import annotations

import copy
import heapq
import string
from functools import cached_property

from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    SequenceParser,
    UnionParser,
)

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import NOTHING, Term, alt, cat, chars, literal
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.lmfe.parsers import LanguageParser, Utf8Origin, Utf8Parser
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.specs import Automaton, Combination, JsonSpec, OpaqueParser, Part
from constrained_gen.vocabulary import Vocabulary


def regular_language(part: Part) -> Language | None:
    """The language of a tree of strings and regexes; None if it holds anything else."""
    term = _term(part)
    if term is NOTHING:
        raise ConstraintError("The parser accepts no text at all. Check its patterns.")
    return None if term is None else Language.of_text(term)


def byte_parser(part: Part, vocabulary: Vocabulary) -> CharacterLevelParser:
    if isinstance(part, OpaqueParser):
        return Utf8Parser(_with_alphabet(part.parser, vocabulary), Utf8Origin())
    language = schema_language(part) if isinstance(part, JsonSpec) else regular_language(part)
    if language is not None:
        return LanguageParser(language.start(), language.whitespace)
    assert isinstance(part, Combination)
    parsers = [byte_parser(inner, vocabulary) for inner in part.parts]
    return SequenceParser(parsers) if part.in_sequence else UnionParser(parsers)


def _term(part: Part) -> Term | None:
    if isinstance(part, str):
        return literal(part)
    if isinstance(part, Automaton):
        return _automaton_term(part)
    if not isinstance(part, Combination):
        return None
    terms = [term for term in map(_term, part.parts) if term is not None]
    if len(terms) < len(part.parts):
        return None
    return cat(*terms) if part.in_sequence else alt(*terms)


def _with_alphabet(parser: CharacterLevelParser, vocabulary: Vocabulary) -> CharacterLevelParser:
    """lm-format-enforcer tells a parser, through its config, which characters there are."""
    texts = (data.decode(errors="ignore") for data in vocabulary.tokens)
    alphabet = {text for text in texts if len(text) == 1} | set(string.printable)
    config = copy.copy(getattr(parser, "_config", None)) or CharacterLevelParserConfig()
    config.alphabet = "".join(sorted(alphabet))
    parser = copy.copy(parser)
    parser.config = config
    return parser


def _automaton_term(automaton: Automaton) -> Term:
    """States from which no text is accepted are left out, so there are no dead ends."""
    edges = [[(chars(ranges), to) for ranges, to in state] for state in automaton.edges]
    sources: list[list[tuple[bytes, int]]] = [[] for _ in edges]
    for source, state in enumerate(edges):
        for step, target in state:
            if (text := shortest(step)) is not None:
                sources[target].append((text, source))
    terms: dict[int, Term] = {}
    queue = [(0, final, b"") for final in sorted(automaton.finals)]
    while queue:
        _, number, ending = heapq.heappop(queue)
        if number not in terms:
            terms[number] = _From(edges[number], terms, ending)
            for text, source in sources[number]:
                heapq.heappush(queue, (len(text + ending), source, text + ending))
    return terms.get(0, NOTHING)


class _From(Term):
    """What is accepted from one state."""

    simple = False

    def __init__(self, edges: list[tuple[Term, int]], terms: dict[int, Term], ending: bytes):
        super().__init__()
        self._edges, self._terms, self._ending = edges, terms, ending
        self.nullable, self.least = not ending, len(ending)

    def find(self) -> bytes:
        return self._ending

    @cached_property
    def heads(self) -> frozenset[int]:
        return self._steps.heads

    @cached_property
    def _steps(self) -> Term:
        return alt(*(cat(step, self._terms.get(to, NOTHING)) for step, to in self._edges))

    def _derive(self, byte: int) -> Term:
        return self._steps.after(byte)
