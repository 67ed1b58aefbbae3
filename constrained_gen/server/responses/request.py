"""The body of a request for a response, and the chat request that it stands for."""

# ruff: noqa: RUF012  # pydantic copies defaults
from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from constrained_gen.server import limits
from constrained_gen.server.protocol import (
    ApiError,
    BaseRequest,
    ChatRequest,
    Detail,
    Echoed,
    Effort,
    Function,
    JsonSchema,
    Object,
    Schema,
    Verbosity,
    chat_request,
    or_text,
    validated,
)

_STORED = {
    "previous_response_id": "Send the earlier input and output items in input.",
    "conversation": "Send the earlier input and output items in input.",
    "prompt": "Send its text in instructions.",
    "background": "Leave it out, or stream the response.",
}
_NEEDED = {
    "message": ("role",),
    "function_call": ("name",),
    "function_call_output": ("output",),
}
_Summary = Literal["auto", "concise", "detailed"]


def not_stored(param: str | None, remedy: str, status: int = 400) -> ApiError:
    return ApiError(f"This server stores nothing. {remedy}", param, "not_stored", status)


class Part(Echoed):
    type: Literal[
        "input_text", "output_text", "refusal", "input_image", "reasoning_text", "summary_text"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Detail = "auto"

    @model_validator(mode="after")
    def _has_its_field(self) -> Part:
        name = {"refusal": "refusal", "input_image": "image_url"}.get(self.type, "text")
        if getattr(self, name) is None:
            raise ValueError(f"A part of type {self.type!r} needs the field {name!r}")
        return self

    def for_chat(self) -> dict[str, Any]:
        if self.type != "input_image":
            return {"type": "text", "text": self.refusal if self.type == "refusal" else self.text}
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


Parts = Annotated[list[Part], or_text(lambda text: [{"type": "input_text", "text": text}])]


class Item(Echoed):
    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"]
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: list[Part] = []
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] = ""
    output: Parts | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_its_type(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("type"):
            return data
        return data | {"type": "item_reference" if data.keys() == {"id"} else "message"}

    @model_validator(mode="after")
    def _has_its_fields(self) -> Item:
        for name in _NEEDED.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"An item of type {self.type!r} needs the field {name!r}")
        return self


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Object):
    format: Format = Format(type="text")
    verbosity: Verbosity = "medium"


class Reasoning(Object):
    effort: Effort | None = None
    # The thinking comes whole, and the chat template decides how much of it later turns see.
    summary: _Summary = "auto"
    generate_summary: _Summary = "auto"
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class _Typed(Object):
    type: Literal["function"]


class Tool(Function, _Typed):  # in this order, another type is the first error
    # These concern features that only OpenAI's own tools have.
    output_schema: Schema | None = None
    allowed_callers: list[str] = []
    defer_loading: Literal[False] = False

    def for_chat(self) -> dict[str, Any]:
        return {"function": {name: getattr(self, name) for name in Function.model_fields}}


class ToolChoice(Object):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: str | None = None
    tools: list[Tool] | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> ToolChoice:
        needed = {"function": {"name"}, "allowed_tools": {"mode", "tools"}}.get(self.type, set())
        if self.model_fields_set - {"type"} != needed:
            raise ValueError(f"The type {self.type!r} goes with the fields {sorted(needed)}")
        return self

    def for_chat(self) -> dict[str, Any]:
        if self.tools is None:
            return {"type": self.type, "function": self.name and {"name": self.name}}
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class ResponseRequest(BaseRequest):
    input: Annotated[
        list[Item],
        Field(max_length=limits.MESSAGES),
        or_text(lambda text: [{"role": "user", "content": text}]),
    ] = []
    instructions: str = ""
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: list[Tool] = []
    tool_choice: Annotated[ToolChoice, or_text(lambda text: {"type": text})] = ToolChoice(
        type="auto"
    )
    max_output_tokens: int | None = None
    include: list[str] = []

    truncation: Literal["auto", "disabled"] = "disabled"  # too long an input is refused either way
    max_tool_calls: int | None = None  # of OpenAI's own tools
    background: Literal[False] = False


def as_chat_request(data: dict[str, Any]) -> ChatRequest:
    """Errors name the fields of either kind of request."""
    for name, remedy in _STORED.items():
        if data.get(name):
            raise not_stored(name, remedy)
    given = validated(ResponseRequest, data)
    format = given.text.format
    named = format.model_dump(by_alias=True, exclude={"type"}, exclude_unset=True)
    has_schema = named or format.type == "json_schema"
    return chat_request(
        {name: getattr(given, name) for name in BaseRequest.model_fields}
        | {
            "messages": _messages(given),
            "response_format": {"type": format.type, "json_schema": named if has_schema else None},
            "verbosity": given.text.verbosity,
            "reasoning_effort": given.reasoning.effort,
            "tools": [tool.for_chat() for tool in given.tools],
            "tool_choice": given.tool_choice.for_chat(),
            "max_completion_tokens": given.max_output_tokens,
            "logprobs": bool(given.top_logprobs) or "message.output_text.logprobs" in given.include,
        }
    )


def _messages(given: ResponseRequest) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    if given.instructions:
        found.append({"role": "system", "content": given.instructions})
    for index, item in enumerate(given.input):
        if item.type == "item_reference":
            raise not_stored(f"input[{index}]", "Send the item itself, or set store to false.")
        if item.type == "function_call_output":
            content = [part.for_chat() for part in item.output or ()]
            found.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif item.type == "message" and item.role != "assistant":
            found.append({"role": item.role, "content": [part.for_chat() for part in item.content]})
        elif item.type != "reasoning" or item.content or item.summary:
            # The thinking, words and calls of one turn come as several items.
            if not (found and found[-1]["role"] == "assistant"):
                found.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_turn(found[-1], item)
    return found


def _add_to_turn(turn: dict[str, Any], item: Item) -> None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    elif item.type == "reasoning":
        texts = [turn.get("reasoning"), *(part.text for part in item.content or item.summary)]
        turn["reasoning"] = "\n\n".join(filter(None, texts))
    else:
        gap = [{"type": "text", "text": "\n\n"}] if turn["content"] else []
        turn["content"] += gap + [part.for_chat() for part in item.content]
