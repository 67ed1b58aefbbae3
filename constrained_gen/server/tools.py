"""A request's tools: which the prompt lists, which may be called, and what is enforced of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from constrained_gen.schema.relaxing import Unenforced
from constrained_gen.schema.repair import for_prompt
from constrained_gen.schema.replies import Calling, offered_tools
from constrained_gen.server.protocol import ApiError, ChatRequest, Function
from constrained_gen.server.sandbox import Passed


def offered(request: ChatRequest) -> tuple[list[Function], Any]:
    """The tools that the prompt lists, and the choice among them as `calling_of` takes it."""
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    allowed = choice.allowed_tools
    named = [tool.function for tool in allowed.tools] if allowed else [choice.function]
    names = {function.name for function in named if function}
    if unknown := names - {function.name for function in functions}:
        raise ApiError(f"There is no tool named {min(unknown)!r} in tools.", "tool_choice")
    if allowed:
        return [function for function in functions if function.name in names], allowed.mode
    return functions, {"name": choice.function.name} if choice.function else choice.type


def callable_tools(request: ChatRequest, calling: Calling) -> Iterator[tuple[str, Function]]:
    """The tools that may be called, each with the `param` of its parameters."""
    names = {tool.name for tool in calling.tools}
    for at, tool in enumerate(request.tools):
        if tool.function.name in names:
            yield f"tools[{at}].function.parameters", tool.function


def with_parameters(request: ChatRequest, calling: Calling, passed: dict[str, Passed]) -> Calling:
    """The prompt shows a tool's own parameters, even where fewer of their rules are enforced."""
    enforced = [
        {"name": one.name, "parameters": passed[param].parameters or one.parameters}
        for param, one in callable_tools(request, calling)
    ]
    read = offered_tools(enforced, calling.format) if enforced else ()
    specs = {tool.name: tool.arguments for tool in read}
    given = {tool.function.name: tool.function.parameters for tool in request.tools}
    listed = tuple(
        replace(
            tool,
            arguments=specs.get(tool.name, tool.arguments),
            source=json.dumps(for_prompt(own)) if (own := given[tool.name]) else tool.source,
        )
        for tool in calling.offered
    )
    tools = tuple(tool for tool in listed if tool.name in specs)
    return replace(calling, tools=tools, offered=listed)


def not_enforced(tool: Function, param: str, part: Unenforced) -> ApiError:
    what = f"{part.keyword!r} at" if part.keyword else "what is at"
    message = f"In {tool.name!r}, {what} {part.pointer or '/'} is not enforced: {part.reason}"
    return ApiError(message, param, "not_enforced")
