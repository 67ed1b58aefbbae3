"""Messages as clients send them, brought into one form.

In it, `content` is text unless it has media, no field is None, and calls are as transformers
documents them: each has an id and a dict of arguments. Each result has its call's id and name.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from constrained_gen.chat.reply_shape import REASONING_FIELDS
from constrained_gen.chat.templates import Message

MEDIA = ("image", "audio", "input_audio", "video")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def standardized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies. Raises ValueError for what no template could be given."""
    found: list[Message] = []
    unanswered: dict[str, str] = {}  # names by id
    for index, given in enumerate(messages):
        one = {key: value for key, value in given.items() if value is not None}
        if not isinstance(one.get("role"), str):
            raise ValueError(f"Message {index} has no role. Give it one, such as 'user'.")
        one["role"] = "tool" if one["role"] == "function" else one["role"]
        one["content"] = _content(one.get("content", ""), one)
        calls = one.pop("tool_calls", None) or []
        calls = [*calls, one.pop("function_call")] if "function_call" in one else calls
        if calls:
            one["tool_calls"] = [_call(call, index, at) for at, call in enumerate(calls)]
            unanswered = {call["id"]: call["function"]["name"] for call in one["tool_calls"]}
        elif one["role"] == "tool":
            _match_call(one, unanswered)
        found.append(one)
    return found


def text_of(one: Message) -> str:
    content = one.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    """Two contents as one."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    parts = ([one] if isinstance(one, str) else one for one in (first, gap, second))
    return _content([part for some in parts for part in some], {})


def _content(content: Any, one: Message) -> Any:
    """Thinking in a part moves to a field of `one`."""
    if isinstance(content, str):
        return content or one.pop("refusal", "")
    is_data = one.get("role") == "tool" and not _are_parts(content)
    if is_data or not isinstance(content, list | tuple | Mapping):
        return json.dumps(content, ensure_ascii=False, default=str)
    parts: list[dict[str, Any]] = []
    for part in [content] if isinstance(content, Mapping) else content:
        part = dict(part) if isinstance(part, Mapping) else {"type": "text", "text": str(part)}
        kind = part.get("type") or ("text" if "text" in part else None)
        if kind in REASONING_FIELDS and isinstance(text := part.get(kind, part.get("text")), str):
            one["reasoning_content"] = one.get("reasoning_content", "") + text
        elif kind not in _TEXT_PARTS:
            parts.append(part)
        elif parts and parts[-1].get("type") == "text":
            parts[-1]["text"] += part.get(_TEXT_PARTS[kind]) or ""
        else:
            parts.append({"type": "text", "text": part.get(_TEXT_PARTS[kind]) or ""})
    is_text = all(part.get("type") == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _are_parts(content: Any) -> bool:
    """As against a list that a tool has returned."""
    kinds = (*_TEXT_PARTS, *MEDIA)
    return (
        isinstance(content, list | tuple)
        and bool(content)
        and all(isinstance(p, Mapping) and str(p.get("type")).startswith(kinds) for p in content)
    )


def _call(given: Any, index: int, at: int) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"Call {at} of message {index} has no name. Give it as {{'type': 'function', "
            "'function': {'name': ..., 'arguments': {...}}}."
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = (
            json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        )
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(
            f"The arguments of call {at} in message {index} are {function['arguments']!r:.60}. "
            "Give a dict, or the JSON text of one."
        )
    function = {"name": function["name"], "arguments": dict(arguments)}
    id = str(given.get("id") or f"c{index:05}{at:03}")
    return {"id": id, "type": "function", "function": function}


def _match_call(result: Message, unanswered: dict[str, str]) -> None:
    """Without an id, it answers the first call that is still open, of its tool if it names one."""
    fitting = (id for id, name in unanswered.items() if result.get("name", name) == name)
    id = result.get("tool_call_id") or next(fitting, None)
    if id in unanswered:
        result["tool_call_id"] = id
        result.setdefault("name", unanswered.pop(id))
