"""Tools, calls and results as text, for templates that have no place for them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from constrained_gen.chat.tool_formats.known import JSON_ARRAY, NAMED
from constrained_gen.schema.replies import CALL_ID, INDEX, NAME, CallFormat, Calling
from constrained_gen.structural.styles import rules_of, write


def instructions(calling: Calling, tools: Sequence[Mapping[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if not calling.tools:
        return f"You have these tools:\n{listed}\n\nDo not call one now."
    when = "Reply with a call" if calling.required else "To use one, reply with a call"
    example = write_calls(calling.format, [("NAME", {"KEY": "VALUE"})])
    example, is_json = re.subn(
        r'\{"KEY": "VALUE"\}', "ARGUMENTS", example.replace('"NAME"', "NAME")
    )
    where = ", where ARGUMENTS is a JSON object" if is_json else ""
    several = calling.parallel and calling.format == "json"
    return f"You have these tools:\n{listed}\n\n{when} of this form{where}:\n{example}" + (
        "\nFor several calls, reply with a JSON array of them." if several else ""
    )


def write_calls(format: str | CallFormat, calls: Sequence[tuple[str, Any]]) -> str:
    """Each call is a tool's name and its arguments."""
    if isinstance(format, str):
        format = JSON_ARRAY if format == "json" and len(calls) > 1 else NAMED[format]
    separator, text = format.separator or f"{format.endings[0]}\n{format.opening}", ""
    for index, (name, arguments) in enumerate(calls):
        slots = {ord(NAME): name, ord(INDEX): str(index), ord(CALL_ID): f"call{index:05}"}
        text += ((separator if index else format.opening) + format.head).translate(slots)
        text += _arguments(format, arguments) + format.close.translate(slots)
    return text + format.endings[0]


def write_result(format: str | CallFormat, name: str | None, text: str) -> str:
    if format == "hermes":
        return f"<tool_response>\n{text}\n</tool_response>"
    return f"Result of {name or 'the tool'}:\n{text}"


def _arguments(format: CallFormat, arguments: Any) -> str:
    if format.style:
        compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode()
        if text := write(rules_of(format.style, "single_line"), ("start",), compact):
            return text.decode()
    return json.dumps(arguments, ensure_ascii=False)
