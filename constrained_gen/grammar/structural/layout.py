"""A reply's stages, put together from its description."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.budget.planner import Prompt
from constrained_gen.grammar.structural.automaton import Automaton
from constrained_gen.grammar.structural.formats import CallFormats
from constrained_gen.grammar.structural.inner import ArgumentsGrammar, InnerGrammar
from constrained_gen.grammar.structural.spec import Calling, ReplySpec
from constrained_gen.grammar.structural.stages import (
    END,
    Alternatives,
    Commit,
    Event,
    FreeText,
    Part,
    Stage,
    Tags,
    Text,
)
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.schema.regular.terms import EMPTY, repeat, words
from constrained_gen.vocabulary import Vocabulary


class Mode(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # inside a thinking block
    UNDECIDED = auto()  # the model may open one, or reply at once
    CLOSED = auto()  # right behind the end tag
    REPLYING = auto()


class ReplyLayout:
    def __init__(self, spec: ReplySpec, engine: str, ids: TokenClasses, tag_ids: Mapping[str, int]):
        self.automaton = Automaton(ids.speller)
        self.answer = None if spec.answer is None else InnerGrammar(spec.answer, engine, ids)
        tags = Tags(tag_ids)
        reply: Stage = Part(self.answer, END) if self.answer else END
        if spec.calling:
            reply = self._with_calls(spec.calling, engine, ids, tags)
        self.starts: dict[Mode, Stage] = {Mode.REPLYING: reply}
        if spec.thinking is None:
            return
        # Models write a blank line here. Where the answer may begin with one, it is the answer's.
        blanks = b" \n".translate(None, self.answer.starts if self.answer else b"")
        gap = repeat(words(bytes([byte]) for byte in blanks), 0, 2) if blanks else EMPTY
        closed = Text(gap, reply)
        block = FreeText(
            tags.triggers(spec.thinking.end, Commit(Event.THINKING_END, closed)), thinking=True
        )
        opening = tags.exact(spec.thinking.start, Commit(Event.THINKING_START, block))
        # Text is read in the first of these that fits, and a thinking block may hold anything.
        self.starts = {
            Mode.OPEN: block,
            Mode.UNDECIDED: Alternatives([opening, reply]),
            Mode.CLOSED: closed,
            Mode.REPLYING: reply,
        }

    def _with_calls(self, calling: Calling, engine: str, ids: TokenClasses, tags: Tags) -> Stage:
        tools = [ArgumentsGrammar(tool, engine, ids) for tool in calling.tools]
        whitespace = calling.tools[0].arguments.whitespace
        formats = CallFormats(tools, tags, whitespace, calling.parallel, self.answer is not None)
        at_start, in_text = formats.call_starts(calling.format)
        if not ids.speller.complete and self.automaton.cost(Alternatives(at_start)) == float("inf"):
            raise ConstraintError(
                f'The tokenizer cannot spell a call in the "{calling.format}" format. '
                "Use another model."
            )
        if calling.required:
            return Alternatives(at_start)
        return Alternatives(
            [*at_start, Part(self.answer, END) if self.answer else FreeText([*in_text, END])]
        )


def mode_after(
    prompt: Prompt, spec: ReplySpec, vocabulary: Vocabulary, names: Mapping[int, bytes]
) -> Mode:
    if spec.thinking is None:
        return Mode.REPLYING
    turn = _last_turn(prompt, vocabulary, names, spec.turn.encode())
    start, end = spec.thinking.start.encode(), spec.thinking.end.encode()
    # Templates differ from the model, and from each other, in the line breaks around a tag.
    start, end = start.strip() or start, end.strip() or end
    rest, closed = turn, False
    while start in rest:
        _, closed_by, rest = rest.partition(start)[2].partition(end)
        if not closed_by:
            return Mode.OPEN
        closed = True
    if not closed and end.strip():  # some templates switch thinking off by the end tag alone
        _, closed_by, rest = turn.rpartition(end)
        closed = bool(closed_by)
    if not closed or rest.strip():
        return Mode.UNDECIDED
    return Mode.REPLYING if rest else Mode.CLOSED


def _last_turn(
    prompt: Prompt, vocabulary: Vocabulary, names: Mapping[int, bytes], marker: bytes
) -> bytes:
    """The text behind the last special token that is no tag, and behind the last `marker`."""
    pieces, tokens = [], vocabulary.tokens
    for token in map(int, prompt[::-1]):
        piece = (tokens[token] or names.get(token)) if 0 <= token < len(tokens) else None
        if not piece:
            break
        pieces.append(piece)
    text = b"".join(reversed(pieces))
    return text.rpartition(marker)[2] if marker else text
