"""What `generate` returns."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, Literal

from constrained_gen.errors import ErrorCode
from constrained_gen.grammar import ToolCall


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt that came from the prefix cache, and were not read again."""
    completion_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Alternative:
    """Another value that a field may have."""

    value: Any
    """As JSON data, so a date is a string in ISO 8601."""
    confidence: float
    span: tuple[int, int] | None = None


@dataclass(frozen=True)
class Field:
    """One value of an output."""

    confidence: float
    """In `extract`, how likely it is to be right. Elsewhere, its probability before the mask."""
    forced: bool = False
    """Whether the mask or the budget overruled the model inside it."""
    span: tuple[int, int] | None = None
    """Its offsets in the source, if it stands there. In `generate`, only strings have them."""
    alternatives: tuple[Alternative, ...] = ()
    """In `extract`: other readings, and the answers of a long text's other parts, best first."""
    review: bool | None = None
    """Whether a person should check it. None without a profile that was fitted with `max_error`."""


@dataclass(frozen=True, kw_only=True)
class Result:
    value: Any
    """The parsed and validated output; None when `error` is set."""
    text: str
    """The output, without its thinking block."""
    token_ids: list[int]
    """The new tokens, with the EOS that ended them and without padding."""
    finish: Literal["complete", "closed", "truncated", "partial"]
    """"closed": the budget shaped the output. "truncated": it stops early and has no value.
    "partial": `stream` has more to come, and the value is not validated."""
    error: str | None = None
    """Why there is no value: the row failed, its output is truncated, a validator refused it, or
    the budget closed a tool call."""
    error_code: ErrorCode | None = field(default=None, compare=False, repr=False)
    """The kind of `error`, for code to act on."""
    cut_by: Literal["budget", "repetition"] | None = None
    """Why it is closed or truncated: its tokens ran out, or the model only repeated itself."""
    reasoning: str | None = None
    """The text of the thinking block, or the draft of `reason_first`."""
    calls: list[ToolCall] = field(default_factory=list)
    """The tools that the model called. If there are any, `value` is this list too."""
    closed_calls: list[ToolCall] = field(default_factory=list, repr=False)
    """In place of `calls` if the budget closed them. They may be cut short, so do not run them."""
    preface: str = field(default="", compare=False)
    """What it wrote before its first call."""
    path: Literal["fast", "stock"] = field(default="stock", compare=False)
    """What ran: our runtime, or `model.generate`."""
    path_reason: str | None = field(default=None, compare=False)
    """Why it was not ours."""
    usage: Usage = field(default=Usage(), compare=False)
    logprobs: list[float] | None = field(default=None, compare=False, repr=False)
    """With `logprobs=True`: one for each of `token_ids`, before the mask and the temperature."""
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False, repr=False)
    """With `top_logprobs=k`: at each step, the k best tokens by id, best first."""
    fields: dict[str, Field] = field(default_factory=dict, compare=False, repr=False)
    """With `logprobs=True`: each scalar and empty container of `value`, by JSON pointer."""
    source: str | None = field(default=None, compare=False, repr=False)
    """In `extract`: the text that was read, after a file's conversion. Spans point into it."""
    schema: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """In `extract`: the JSON Schema of `value`."""

    def message(self) -> dict[str, Any]:
        """The reply as an assistant's turn, to append to the chat. It holds only JSON data."""
        found: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            found["reasoning_content"] = self.reasoning
        if self.calls:
            found |= {"content": self.preface, "tool_calls": list(map(_as_data, self.calls))}
        return found


def _as_data(call: ToolCall) -> dict[str, Any]:
    arguments = json.loads(call.json) if call.json else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def failed(result: Result, code: ErrorCode, message: str) -> Result:
    return replace(result, value=None, error=message, error_code=code)
