"""A reply, as a plain picklable description."""

from __future__ import annotations

from dataclasses import dataclass, field

from constrained_gen.schema.specs import Spec
from constrained_gen.schema.text import is_unicode
from constrained_gen.schema.tools import Tool

_LONGEST_TAG = 200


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
        if cap is not None and (isinstance(cap, bool) or not hasattr(cap, "__index__")):
            raise TypeError(f"Thinking's max_tokens must be a whole number or None, got {cap!r}.")
        if cap is not None and cap < 0:
            raise ValueError(f"Thinking's max_tokens must be 0 or more, got {cap}.")


@dataclass(frozen=True)
class Calling:
    tools: tuple[Tool, ...]  # those that may be called
    format: str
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
