"""A reply's stages, put together from its description."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Enum, auto

from constrained_gen.automata.json.quotes import UnsatisfiedQuote
from constrained_gen.automata.regular.substrings import Source
from constrained_gen.automata.regular.terms import EMPTY, repeat, words
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.languages import has_quotes, json_language
from constrained_gen.grammar.budget.planner import Prompt
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.schema.replies import CallFormat, Calling, ReplySpec
from constrained_gen.schema.tools import blaming
from constrained_gen.structural.automaton import Automaton
from constrained_gen.structural.formats import TAGS, CallFormats, CallStarts, openers
from constrained_gen.structural.inner import ArgumentsGrammar, InnerGrammar
from constrained_gen.structural.learnt_formats import call_starts
from constrained_gen.structural.stages import (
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
from constrained_gen.vocabulary import Vocabulary


class Mode(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # inside a thinking block
    UNDECIDED = auto()  # the model may open one, or reply at once
    CLOSED = auto()  # right behind the end tag
    REPLYING = auto()


def required_texts(spec: ReplySpec) -> list[str]:
    """The fixed texts that a reply may have to get past."""
    texts = [spec.lead, *([spec.thinking.start, spec.thinking.end] if spec.thinking else [])]
    format = spec.calling.format if spec.calling else "json"
    return [*texts, *(TAGS[format] if isinstance(format, str) else format.required_texts)]


def fixed_texts(spec: ReplySpec) -> list[str]:
    """Those, and the ones that an EOS token may cut short."""
    texts, format = [*required_texts(spec), spec.trail], spec.calling and spec.calling.format
    if isinstance(format, CallFormat):
        texts += [format.separator or "", *format.endings]
    return texts


class ReplyLayout:
    """`eos` has the names of EOS tokens. `for_text`: an answer may come without its lead."""

    def __init__(
        self,
        spec: ReplySpec,
        engine: str,
        ids: TokenClasses,
        tag_ids: Mapping[str, int],
        eos: Collection[str],
        source: Source | None,
        for_text: bool = False,
    ):
        self._source = source
        self.automaton = Automaton(ids.speller)
        self.answer = (
            None if spec.answer is None else InnerGrammar(spec.answer, engine, ids, source)
        )
        tags = Tags(tag_ids, ids.speller, eos)
        calls = self._calls(spec, spec.calling, engine, ids, tags) if spec.calling else None
        exits: list[Stage] = [*(calls.in_text if calls else []), END]
        if spec.trail and tags.before_eos(spec.trail):
            exits += tags.triggers(spec.trail, Commit(Event.ANSWER_END, END))
        reply: Stage = Part(self.answer, END) if self.answer else FreeText(exits)
        if spec.lead:
            led = tags.exact(spec.lead, Commit(Event.ANSWER_START, reply))
            reply = Alternatives([led, reply]) if for_text else led
        if spec.calling and calls:
            reply = Alternatives(calls.at_start + ([] if spec.calling.required else [reply]))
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

    def _calls(
        self, spec: ReplySpec, calling: Calling, engine: str, ids: TokenClasses, tags: Tags
    ) -> CallStarts:
        source = self._source
        calling = _callable(calling, source, ids.vocabulary) if source else calling
        if not calling.tools:  # text that opens a call leads nowhere
            banned = Commit(Event.CALL, Alternatives([]))
            texts = () if spec.lead else openers(calling.format)
            return CallStarts([], [one for text in texts for one in tags.triggers(text, banned)])
        if isinstance(calling.format, CallFormat):
            starts = call_starts(
                calling, calling.format, engine, ids, tags, bool(spec.lead), source
            )
        else:
            tools = [ArgumentsGrammar(tool, engine, ids, source) for tool in calling.tools]
            whitespace, beside_answer = calling.tools[0].arguments.whitespace, bool(self.answer)
            formats = CallFormats(
                tools, tags, whitespace, calling.parallel, calling.required, beside_answer
            )
            starts = formats.call_starts(calling.format)
        if (
            not ids.speller.complete
            and self.automaton.cost(Alternatives(starts.at_start)) == math.inf
        ):
            raise ConstraintError("The tokenizer cannot spell a tool call. Use another model.")
        return starts


def _callable(calling: Calling, source: Source, vocabulary: Vocabulary) -> Calling:
    """Without the tools that need a quote which the source lacks."""
    tools, failure = [], None
    for tool in calling.tools:
        try:
            with blaming(tool.name):
                if has_quotes(tool.arguments, vocabulary):
                    json_language(vocabulary, tool.arguments).with_source(source)
            tools.append(tool)
        except UnsatisfiedQuote as error:
            failure = error
    if failure and calling.required and not tools:
        raise failure
    return replace(calling, tools=tuple(tools))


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
