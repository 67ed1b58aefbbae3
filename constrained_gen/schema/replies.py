"""A picklable description of a reply: its thinking block, its tool calls and their format."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from constrained_gen.errors import is_whole_number
from constrained_gen.schema.specs import Spec
from constrained_gen.schema.text import is_unicode
from constrained_gen.schema.tools import Tool, read_tools

_LONGEST_TAG = 200
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_ ]{3,}\]|\u25c1/?\w+\u25b7")
# Slots in the texts of a format: the tool's name, the call's id, and its index among the calls.
NAME, CALL_ID, INDEX = "\ue000", "\ue001", "\ue002"


def leading_tag(text: str) -> str:
    return found[0] if (found := TAG.match(text)) else ""


@dataclass(frozen=True)
class Thinking:
    """A block of free text before the answer, of at most `max_tokens` tokens. None: no cap."""

    start: str = "<think>"
    end: str = "</think>"
    max_tokens: int | None = 256

    def __post_init__(self) -> None:
        for name, tag in (("start", self.start), ("end", self.end)):
            if not isinstance(tag, str):
                raise TypeError(f"Thinking's {name} is the tag's text, got {tag!r}.")
            if not 0 < len(tag) <= _LONGEST_TAG or not is_unicode(tag):
                raise ValueError(
                    f"Thinking's {name} must be text of 1 to {_LONGEST_TAG} characters, "
                    f"got {tag!r:.80}."
                )
        cap = self.max_tokens
        if cap is not None and not is_whole_number(cap):
            raise TypeError(f"Thinking's max_tokens must be a whole number or None, got {cap!r}.")
        if cap is not None and cap < 0:
            raise ValueError(f"Thinking's max_tokens must be 0 or more, got {cap}.")


@dataclass(frozen=True)
class Frame:
    """The text around an argument's value, for one of JSON's types."""

    kind: str
    before: str  # from the key on
    after: tuple[str, str]  # up to the next key, and up to the end of the call


@dataclass(frozen=True)
class ArgumentStyle:
    """Arguments that are written one by one, and not as a JSON object."""

    first: str  # from the tool's name to the first key
    empty: str  # from the name to the end of a call without arguments
    frames: tuple[Frame, ...]
    escapes: bool  # whether strings have quotes and backslashes
    nested: str  # inside arrays and objects: "json", "python", or the text around strings
    capitalized: bool = False  # whether an argument is rather True than true


@dataclass(frozen=True)
class CallFormat:
    """`opening`, a call, then `separator` and another call at will, and one of `endings`.

    A call is `head`, and then either JSON and `close`, or arguments in a `style`.
    """

    opening: str
    head: str  # from the name on
    close: str = ""
    separator: str | None = None  # None: there is one call
    endings: tuple[str, ...] = ("",)
    style: ArgumentStyle | None = None
    sorts_keys: bool = False
    variants: tuple[tuple[str, str], ...] = ()  # other pairs of `opening` and `head`

    @property
    def required_texts(self) -> list[str]:
        texts = [self.opening, self.head, self.close, *sum(self.variants, ())]
        if style := self.style:
            frames = (text for one in style.frames for text in (one.before, *one.after))
            texts += [style.first, style.empty, style.nested, *frames]
        return texts


@dataclass(frozen=True)
class Calling:
    tools: tuple[Tool, ...]  # those that may be called
    format: str | CallFormat
    required: bool
    parallel: bool
    offered: tuple[Tool, ...] = field(compare=False)  # those that the prompt lists


@dataclass(frozen=True)
class ReplySpec:
    answer: Spec | None  # None: free text
    calling: Calling | None
    thinking: Thinking | None
    tags: tuple[tuple[str, int], ...]  # the tokens of their own that the reply's tags hold
    turn: str = ""  # what the chat template writes just before a reply
    lead: str = ""  # what it writes before an answer but not before a call, such as a channel
    trail: str = ""  # a tag that it writes between an answer and EOS
    asks_to_think: bool = False  # whether the template's switch for thinking is to be on
    prefill: str = ""  # how the reply begins, which the prompt holds already


def offered_tools(
    tools: Iterable[Any],
    format: str | CallFormat,
    whitespace: str = "flexible",
    key_order: str = "required",
) -> tuple[Tool, ...]:
    """A template that sorts the arguments taught the model its own order, so any is allowed."""
    is_sorted = isinstance(format, CallFormat) and format.sorts_keys
    if is_sorted and key_order in ("required", "declared"):
        key_order = "any"
    return read_tools(tools, whitespace, key_order)
