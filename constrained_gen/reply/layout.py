"""A reply's stages, put together from its description."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from constrained_gen.errors import ConstraintError
from constrained_gen.reply.automaton import Automaton
from constrained_gen.reply.formats import Formats
from constrained_gen.reply.inner import Arguments, Inner
from constrained_gen.reply.spec import Calling, ReplySpec
from constrained_gen.reply.stages import END, Commit, Either, Event, Free, Part, Stage, Text
from constrained_gen.reply.tags import Tags
from constrained_gen.schema.regular.terms import EMPTY, repeat, words
from constrained_gen.tracking.rules import Emittable


class Mode(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # inside a thinking block
    UNDECIDED = auto()  # the model may open one, or reply at once
    CLOSED = auto()  # right behind the end tag
    REPLYING = auto()


class Layout:
    def __init__(self, spec: ReplySpec, engine: str, ids: Emittable, tag_ids: Mapping[str, int]):
        self.automaton = Automaton(ids.speller)
        self.answer = None if spec.answer is None else Inner(spec.answer, engine, ids)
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
        block = Free(tags.noticed(spec.thinking.end, Commit(Event.THOUGHT, closed)), thinking=True)
        opening = tags.written(spec.thinking.start, Commit(Event.THINKING, block))
        # Text is read in the first of these that fits, and a thinking block may hold anything.
        self.starts = {
            Mode.OPEN: block,
            Mode.UNDECIDED: Either([opening, reply]),
            Mode.CLOSED: closed,
            Mode.REPLYING: reply,
        }

    def _with_calls(self, calling: Calling, engine: str, ids: Emittable, tags: Tags) -> Stage:
        tools = [Arguments(tool, engine, ids) for tool in calling.tools]
        whitespace = calling.tools[0].arguments.whitespace
        formats = Formats(tools, tags, whitespace, calling.parallel, self.answer is not None)
        at_start, in_text = formats.openers(calling.format)
        if not ids.speller.complete and self.automaton.cost(Either(at_start)) == float("inf"):
            raise ConstraintError(
                f'The tokenizer cannot spell a call in the "{calling.format}" format. '
                "Use another model."
            )
        if calling.required:
            return Either(at_start)
        return Either([*at_start, Part(self.answer, END) if self.answer else Free([*in_text, END])])
