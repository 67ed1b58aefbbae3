"""How each family of models writes tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.terms import Term, cat, literal, optional
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.whitespace import PUNCTUATION
from constrained_gen.schema.replies import CALL_ID, INDEX, CallFormat, leading_tag
from constrained_gen.structural.inner import ArgumentsGrammar
from constrained_gen.structural.stages import (
    END,
    Alternatives,
    Commit,
    Event,
    Part,
    Stage,
    Tags,
    Text,
    one_of,
)

TAGS = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "llama3": ("<|python_tag|>",),
    "mistral": ("[TOOL_CALLS]",),
    "mistral-v11": ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    "json": (),
}
_CALL_ID = "[a-zA-Z0-9]{9}"


def openers(format: str | CallFormat) -> list[str]:
    """The texts with which a call mostly begins, in the middle of free text."""
    if isinstance(format, CallFormat):
        text = leading_tag(format.opening) or re.split(f"[{CALL_ID}{INDEX}]", format.opening)[0]
        return [text] if text.strip() else []
    return [*TAGS[format][:1], *(['{"name":'] if format in ("llama3", "json") else [])]


class CallStarts(NamedTuple):
    """The stages that begin a call: as the whole reply, and in the middle of free text."""

    at_start: list[Stage]
    in_text: list[Stage]


class CallFormats:
    """With `beside_answer`, bare JSON counts as a call only when nothing else can be meant."""

    def __init__(
        self,
        tools: list[ArgumentsGrammar],
        tags: Tags,
        whitespace: str,
        parallel: bool,
        required: bool,
        beside_answer: bool,
    ):
        self._tools, self._tags = tools, tags
        self._parallel, self._beside_answer = parallel, beside_answer
        self._beside_text = not required and not beside_answer
        self._gap, self._comma, colon = map(parse, PUNCTUATION[whitespace])
        self._spacing = colon.after(ord(":"))
        self._brace = cat(literal("{"), self._gap)
        self._head = cat(self._brace, self._key("name"))
        self._tail = cat(self._gap, literal("}"))

    def call_starts(self, name: str) -> CallStarts:
        builders: dict[str, Callable[[], CallStarts]] = {
            "hermes": self._hermes,
            "llama3": self._llama3,
            "mistral": self._mistral,
            "mistral-v11": self._mistral_v11,
            "json": self._json,
        }
        return builders[name]()

    def _hermes(self) -> CallStarts:
        newline = optional(literal("\n"))
        after = Alternatives([Text(newline, END)], loops=True)
        close = Text(cat(self._tail, newline), self._tags.exact("</tool_call>", after))
        call = Text(cat(newline, self._head), self._named("arguments", close))
        if self._parallel:
            after.options.append(Text(newline, self._tags.exact("<tool_call>", call)))
        return self._after_tag("<tool_call>", call)

    def _llama3(self) -> CallStarts:
        kind = optional(cat(self._key("type"), self._spacing, literal('"function"'), self._comma))
        head = cat(self._brace, kind, self._key("name"))
        after = Alternatives([END], loops=True)
        named = self._named("parameters", Text(self._tail, after))
        if self._parallel:
            after.options.append(Text(cat(parse("; ?"), head), named))
        tagged, bare = self._after_tag("<|python_tag|>", Text(head, named)), self._bare(head, named)
        return CallStarts(tagged.at_start + bare.at_start, tagged.in_text + bare.in_text)

    def _mistral(self) -> CallStarts:
        call_id = optional(cat(self._comma, self._key("id"), self._spacing, parse(f'"{_CALL_ID}"')))
        head, named = self._array(cat(call_id, self._tail))
        return self._after_tag("[TOOL_CALLS]", Text(cat(optional(literal(" ")), head), named))

    def _mistral_v11(self) -> CallStarts:
        after = Alternatives([END], loops=True)
        call_id, names = parse(_CALL_ID), dict[str, Stage]()
        for tool in self._tools:
            if "[" in str(tool.tool):
                raise ConstraintError(f"Mistral's format has no [ in a name. Rename {tool.tool!r}.")
            rest = self._tags.exact("[ARGS]", Part(tool, after))
            with_id = self._tags.exact("[CALL_ID]", Text(call_id, rest))
            names[str(tool.tool)] = Alternatives([rest, with_id])
        named = one_of(names)
        if self._parallel:
            after.options.append(self._tags.exact("[TOOL_CALLS]", named))
        return self._after_tag("[TOOL_CALLS]", named)

    def _json(self) -> CallStarts:
        # A model that has left out the array's bracket may still have more calls in mind. But
        # where no free text is allowed, callers may count on one JSON document.
        run_on, gap = self._parallel and self._beside_text, parse(r"[ \n]{0,2}")
        after = Alternatives([Text(gap, END)], loops=True)
        named = self._named("arguments", Text(self._tail, after if run_on else END))
        after.options.append(Text(cat(optional(literal(",")), gap, self._head), named))
        one = self._bare(self._head, named)
        if not self._parallel:
            return one
        many = self._bare(*self._array(self._tail))
        return CallStarts(one.at_start + many.at_start, many.in_text + one.in_text)

    def _array(self, tail: Term) -> tuple[Term, Stage]:
        """An array of calls: the text up to the first name, and the stage from there."""
        after = Alternatives([Text(cat(self._gap, literal("]")), END)], loops=True)
        named = self._named("arguments", Text(tail, after))
        if self._parallel:
            after.options.append(Text(cat(self._comma, self._head), named))
        return cat(literal("["), self._gap, self._head), named

    def _named(self, key: str, then: Stage) -> Stage:
        """A tool's name, then `key` and that tool's arguments."""
        between = cat(self._comma, self._key(key))
        names: dict[str, Stage] = {}
        for tool in self._tools:
            name = json.dumps(tool.tool, ensure_ascii=False)
            part = Text(self._spacing, Part(tool, then))
            if self._beside_answer:
                names[name] = Text(between, Commit(Event.CALL, part))
            else:
                names[name] = Commit(Event.CALL, Text(between, part))
        return Text(self._spacing, one_of(names))

    def _after_tag(self, tag: str, call: Stage) -> CallStarts:
        call = Commit(Event.CALL, call)
        return CallStarts([self._tags.exact(tag, call)], self._tags.triggers(tag, call))

    def _bare(self, head: Term, named: Stage) -> CallStarts:
        """A reply that begins like a call is one. Later in the text it takes a known name."""
        at_start = named if self._beside_answer else Commit(Event.CALL, named)
        return CallStarts([Text(head, at_start)], [Text(head, named)])

    def _key(self, name: str) -> Term:
        """Up to its colon. A commit there would cut off optional whitespace."""
        return cat(literal(f'"{name}"'), self._gap, literal(":"))
