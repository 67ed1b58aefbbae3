"""A reply's stages, put together from its description."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import cache

from constrained_gen.automata.json.language import UnsatisfiedQuote
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.substrings import Source
from constrained_gen.automata.regular.terms import EMPTY, literal, repeat, words
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.languages import has_quotes, json_language
from constrained_gen.grammar.budget.planner import Prompt
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.schema import replies
from constrained_gen.schema.replies import CALL_ID, INDEX, NAME, CallFormat, Calling
from constrained_gen.schema.tools import Tool, blaming
from constrained_gen.structural.arguments import ArgumentsReader, Rules, rules_of
from constrained_gen.structural.automaton import Automaton
from constrained_gen.structural.formats import (
    COMMIT,
    EARLY_COMMIT,
    MARK,
    formats_of,
    openers,
    required_texts,
)
from constrained_gen.structural.stages import (
    END,
    Alternatives,
    Arguments,
    ArgumentsGrammar,
    Commit,
    Event,
    FreeText,
    InnerGrammar,
    Part,
    Stage,
    Tags,
    Text,
    one_of,
)
from constrained_gen.vocabulary import Vocabulary

_SLOTS = {CALL_ID: "[a-zA-Z0-9_-]{1,48}", INDEX: "[0-9]{1,4}"}
# A mark of `formats`, a run of fixed text, or a slot.
_PIECE = re.compile(f"{MARK.pattern}|(?P<fixed>[^\ue000-\ue009]+)|.", re.DOTALL)
_OPEN_TAG = re.compile(r"<[\w:]{4,}[^<>]*")  # with the name in it, as in <function=name>
_parsed = cache(parse)  # each tool has the same few patterns


class Mode(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # inside a thinking block
    UNDECIDED = auto()  # the model may open one, or reply at once
    CLOSED = auto()  # right after the end tag
    REPLYING = auto()


def fixed_texts(spec: replies.ReplySpec, required_only: bool = False) -> list[str]:
    """The texts in which tags may occur. Unless they are required, EOS may cut them short."""
    texts = [spec.lead, *([spec.thinking.start, spec.thinking.end] if spec.thinking else [])]
    format = spec.calling.format if spec.calling else "json"
    texts += required_texts(format)
    if isinstance(format, CallFormat) and not required_only:
        texts += [format.separator or "", *format.endings]
    return texts if required_only else [*texts, spec.trail]


class ReplyLayout:
    """`starts` has the first stage for each mode.

    `eos` has the names of EOS tokens. With `for_text`, an answer may come without its lead.
    """

    def __init__(
        self,
        spec: replies.ReplySpec,
        engine: str,
        ids: TokenClasses,
        source: Source | None,
        eos: Collection[str],
        tag_ids: Mapping[str, int],
        for_text: bool = False,
    ):
        self._spec, self._engine, self._ids, self._source = spec, engine, ids, source
        self._tags = tags = Tags(tag_ids, ids.counter, eos)
        self.automaton = Automaton(ids.counter)
        self.answer = InnerGrammar(spec.answer, engine, ids, source) if spec.answer else None
        # The stages that begin a call: as the whole reply, and in the middle of free text.
        self._calls_at_start: list[Stage] = []
        self._calls_in_text: list[Stage] = []
        if spec.calling:
            self._add_calls(spec.calling)
        exits: list[Stage] = [*self._calls_in_text, END]
        if spec.trail and tags.before_eos(spec.trail):
            exits += tags.triggers(spec.trail, Commit(Event.ANSWER_END, END))
        reply: Stage = Part(self.answer, END) if self.answer else FreeText(exits)
        if spec.lead:
            led = tags.exact(spec.lead, Commit(Event.ANSWER_START, reply))
            reply = Alternatives([led, reply]) if for_text else led
        if spec.calling:
            reply = Alternatives(self._calls_at_start + ([] if spec.calling.required else [reply]))
        # Text is read in the first of these that fits, and a thinking block may hold anything.
        self.starts = self._thinking(spec.thinking, reply) if spec.thinking else {}
        self.starts[Mode.REPLYING] = reply

    def _thinking(self, thinking: replies.Thinking, reply: Stage) -> dict[Mode, Stage]:
        # Models write a blank line here. Where the answer may begin with one, it is the answer's.
        blanks = b" \n".translate(None, self.answer.starts if self.answer else b"")
        gap = repeat(words(bytes([byte]) for byte in blanks), 0, 2) if blanks else EMPTY
        closed = Text(gap, reply)
        exits = self._tags.triggers(thinking.end, Commit(Event.THINKING_END, closed))
        block = FreeText(exits, thinking=True)
        opening = self._tags.exact(thinking.start, Commit(Event.THINKING_START, block))
        return {
            Mode.OPEN: block,
            Mode.UNDECIDED: Alternatives([opening, reply]),
            Mode.CLOSED: closed,
        }

    def _add_calls(self, calling: Calling) -> None:
        ids, source = self._ids, self._source
        calling = _callable(calling, source, ids.vocabulary) if source else calling
        if not calling.tools:  # text that opens a call leads nowhere
            banned = Commit(Event.CALL, Alternatives([]))
            for text in () if self._spec.lead else openers(calling.format):
                self._calls_in_text += self._tags.triggers(text, banned)
            return
        formats = formats_of(calling, allows_text=not (calling.required or self.answer))
        tools = () if formats[0].style else calling.tools
        grammars = [ArgumentsGrammar(tool, self._engine, ids, source) for tool in tools]
        for format in formats:
            self._add_format(calling, format, grammars)
        calls = Alternatives(self._calls_at_start)
        if not ids.counter.complete and self.automaton.cost(calls) == math.inf:
            raise ConstraintError("The tokenizer cannot spell a tool call. Use another model.")

    def _add_format(
        self, calling: Calling, format: CallFormat, grammars: list[ArgumentsGrammar]
    ) -> None:
        """`grammars` has one for each tool, if arguments are JSON."""
        tags, early = self._tags, "" if self.answer else COMMIT
        endings = dict.fromkeys(map(tags.before_eos, format.endings))
        after = Alternatives([Alternatives([self._text(one, END) for one in endings])], loops=True)
        if format.style:
            rules = rules_of(format.style, calling.tools[0].arguments.whitespace)
            bodies = [self._styled(tool, rules, after) for tool in calling.tools]
        else:
            close = self._text(format.close, after)
            bodies = [Part(grammar, close) for grammar in grammars]
        _check_names(calling, format)

        @cache
        def any_tool(head: str) -> Stage:
            """From the name on. First and later calls share it, and so their tables."""
            is_json = not format.style
            is_quoted = is_json and (format.opening + head).partition(NAME)[0].endswith('"')
            rest = head[1:].replace(EARLY_COMMIT, early) + COMMIT * (is_json and COMMIT not in head)
            named = {}
            for tool, body in zip(calling.tools, bodies, strict=True):
                name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if is_quoted else tool.name
                named[name] = self._text(rest, body, name)
            return one_of(named)

        separator = format.separator
        if calling.parallel and separator is not None and tags.before_eos(separator) == separator:
            after.options.append(self._text(separator, any_tool(format.head)))
        is_learnt = format is calling.format
        # Where the template has a lead, an answer begins with a tag too, and then holds no call.
        has_lead = is_learnt and bool(self._spec.lead)
        for opening, head in ((format.opening, format.head), *format.variants):
            tag = replies.leading_tag(opening) or opening * bool(_OPEN_TAG.fullmatch(opening))
            if tag and not has_lead:
                call = Commit(Event.CALL, self._text(opening[len(tag) :], any_tool(head)))
                first = tags.exact(tag, call)
                self._calls_in_text += tags.triggers(tag, call)
                self._calls_at_start.append(
                    Text(_parsed("[ \n]{0,2}"), first) if is_learnt else first
                )
                continue
            # Without a tag, free text turns into a call only with the name of a tool.
            first = self._text(opening.replace(EARLY_COMMIT, early), any_tool(head))
            self._calls_at_start.append(first)
            if opening.strip() and not has_lead:
                self._calls_in_text.append(self._text(opening, any_tool(head)))

    def _text(self, text: str, then: Stage, name: str = "") -> Stage:
        """The stages for one of a format's texts. `name` fills the slot for the tool's name."""
        for piece in reversed(list(_PIECE.finditer(text))):
            if pattern := piece["pattern"] or _SLOTS.get(piece[0]):
                then = Text(_parsed(pattern), then)
            elif piece["optional"]:
                then = Alternatives([then, self._text(piece["optional"], then, name)])
            elif piece["fixed"]:
                then = self._tags.exact(piece[0], then)
            elif piece[0] == NAME:
                then = Text(literal(name), then)
            elif piece[0] == COMMIT:
                then = Commit(Event.CALL, then)
        return then

    def _styled(self, tool: Tool, rules: Rules, then: Stage) -> Stage:
        """A tool's arguments in a style. Their first byte or tag tells that the name is whole."""
        tags, source, options = self._tags, self._source, {}
        with blaming(tool.name):
            compact = replace(tool.arguments, whitespace="compact")
            language = json_language(self._ids.vocabulary, compact)
            language = language.with_source(source) if source and language.has_quotes else language
        start = ArgumentsReader(rules, language, tags.count).start(exact=False)
        for text in start.literals:
            token = min(tags.starting([text]), default=None)
            first = text.decode()[0].encode() if token is None else tags.names[token]
            cursor = start.feed(first)
            if cursor and (exact := start.reader.start(exact=True).feed(first)):
                stage = Arguments(
                    tool.name, first, cursor, max(cursor.cost, exact.cost), tags, then
                )
                options[first] = tags.exact(first.decode(), Commit(Event.ARGUMENTS_START, stage))
        return Alternatives(list(options.values()))


def _check_names(calling: Calling, format: CallFormat) -> None:
    """A name without quotes must not hold the text that ends it."""
    style = format.style
    following = style and (format.head[1:] or style.first + style.empty[:1])
    marks = {following[0], following[-1], "<"} - set("_-.") if following else set()
    for name in (tool.name for tool in calling.tools):
        if calling.format == "mistral-v11" and "[" in name:
            raise ConstraintError(f"Mistral's format has no [ in a name. Rename {name!r}.")
        if found := marks.intersection(name):
            raise ConstraintError(
                f"The model's calls have no {min(found)!r} in a name. Rename {name!r}."
            )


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
    prompt: Prompt, spec: replies.ReplySpec, vocabulary: Vocabulary, names: Mapping[int, bytes]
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
    """The text after the last special token that is no tag, and after the last `marker`."""
    pieces, tokens = [], vocabulary.tokens
    for token in map(int, prompt[::-1]):
        piece = (tokens[token] or names.get(token)) if 0 <= token < len(tokens) else None
        if not piece:
            break
        pieces.append(piece)
    text = b"".join(reversed(pieces))
    return text.rpartition(marker)[2] if marker else text
