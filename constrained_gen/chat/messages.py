"""Messages as clients send them, brought into one form and then into the one a template expects.

In the first, `content` is text unless it has media, no field is None, and calls are as transformers
documents them: each has an id and a dict of arguments. Each result has its call's id and name.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

from constrained_gen.chat.templates import (
    ANSWER,
    QUESTION,
    REASONING_FIELDS,
    THOUGHT,
    ChatTemplate,
    Message,
    message,
    remembered,
)
from constrained_gen.chat.tool_formats import NAMES, TOOLS, VALUE, CallShape, call_shape, own_format
from constrained_gen.concurrency import checkpoint
from constrained_gen.schema.replies import CallFormat, Calling
from constrained_gen.structural.formats import write_calls

MEDIA = ("image", "audio", "input_audio", "video")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_WORD = re.compile(r"[A-Za-z0-9]{2,}")
_SAMPLED = 60  # characters at either end of a message, in which a word is looked for
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def standardized(messages: str | Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies; text is a user's message. Raises ValueError for what no template could be given."""
    if isinstance(messages, str):
        return [message("user", messages)]
    found: list[Message] = []
    unanswered: dict[str, str] = {}  # names by id
    for index, given in enumerate(messages):
        checkpoint()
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
        checkpoint()
        part = dict(part) if isinstance(part, Mapping) else {"type": "text", "text": str(part)}
        kind = part.get("type") or ("text" if "text" in part else None)
        if kind in REASONING_FIELDS and isinstance(text := part.get(kind, part.get("text")), str):
            one["reasoning_content"] = one.get("reasoning_content", "") + text
        elif kind not in _TEXT_PARTS:
            parts.append(part)
        else:
            parts.append({"type": "text", "text": part.get(_TEXT_PARTS[kind]) or ""})
    merged: list[dict[str, Any]] = []
    for is_text, group in groupby(parts, lambda part: part.get("type") == "text"):
        some = list(group)
        merged += [{"type": "text", "text": "".join(p["text"] for p in some)}] if is_text else some
    is_text = all(part.get("type") == "text" for part in merged)
    return "".join(part["text"] for part in merged) if is_text else merged


def _are_parts(content: Any) -> bool:
    """Whether it is a list of content parts, and not data that a tool has returned."""
    kinds = (*_TEXT_PARTS, *MEDIA)
    return (
        isinstance(content, list | tuple)
        and bool(content)
        and all(isinstance(p, Mapping) and str(p.get("type")).startswith(kinds) for p in content)
    )


def _call(given: Any, index: int, at: int) -> dict[str, Any]:
    checkpoint()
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


class Roles(NamedTuple):
    """Which roles for instructions a template writes."""

    system: bool
    later_system: bool  # a system message that is not the first
    developer: bool


class CallSupport(NamedTuple):
    """What a template writes of a turn with calls, and of their results."""

    shape: CallShape
    several: bool
    content: bool
    separate_content: bool  # in a turn of its own, before that with the calls
    content_and_reasoning: bool
    long_ids: bool


def adapted(
    messages: list[Message], template: ChatTemplate, format: str | CallFormat | None
) -> list[Message]:
    """Messages of which the template drops none. `format` is that of the calls asked for."""
    _check_parts(messages, template)
    messages = [_with_reasoning(one, template) for one in messages]
    if any("tool_calls" in one or one["role"] == "tool" for one in messages):
        format = format or own_format(template) or "json"
        if support := _call_support(template):
            messages = list(_with_own_calls(messages, support))
        else:
            messages = [_with_calls_as_text(one, format) for one in messages]
        if not _writes_results(template):
            messages = _with_results_as_text(messages, format)
    if any(one["role"] in ("system", "developer") for one in messages):
        messages = _with_roles(messages, _roles(template))
    return messages


def instructions(calling: Calling, tools: Sequence[Mapping[str, Any]]) -> str:
    """Tells the model of its tools, where the template does not."""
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


def check_nothing_is_lost(messages: list[Message], rendered: str) -> None:
    """Templates trim and quote, so only a word from either end of each text is looked for."""
    for one in messages:
        text, role = text_of(one), one["role"]
        words = _WORD.findall(text[:_SAMPLED])[:1] + _WORD.findall(text[-_SAMPLED:])[-1:]
        # Earlier thinking is left out by design.
        if words and not any(word in rendered for word in words) and "think" not in text.lower():
            warnings.warn(
                f"The chat template leaves out the {role} message {text!r:.60}. Give it another "
                "role or place.",
                stacklevel=2,
            )
        if role != "tool" and str(one.get("name", "")) not in rendered:
            warnings.warn(
                f"The chat template has no place for the name {one['name']!r} of a {role} message. "
                "Put it in the content.",
                stacklevel=2,
            )


def _check_parts(messages: list[Message], template: ChatTemplate) -> None:
    for index, one in enumerate(messages):
        for part in () if isinstance(one["content"], str) else one["content"]:
            kind = str(part.get("type"))
            is_named = re.search(f"""['"]{re.escape(kind)}['"]""", template.source)
            if not (kind.startswith(("text", *MEDIA)) or is_named or template.is_code):
                raise ValueError(
                    f"Message {index} has a part of type {kind!r}, which the chat template does "
                    "not know. Give it as text. Calls go in tool_calls, and results in messages "
                    "with the role 'tool'."
                )


def _with_reasoning(one: Message, template: ChatTemplate) -> Message:
    text = next((one[name] for name in REASONING_FIELDS if one.get(name)), None)
    if text is None:
        return one
    rest = {key: value for key, value in one.items() if key not in REASONING_FIELDS}
    return rest | dict.fromkeys(_reasoning_fields(template), text)


@remembered
def _reasoning_fields(template: ChatTemplate) -> list[str]:
    named = (f for f in REASONING_FIELDS if re.search(rf"""[.'"]{f}\b""", template.source))
    return list(named) or [REASONING_FIELDS[0]]


@remembered
def _roles(template: ChatTemplate) -> Roles:
    if template.is_code:
        return Roles(system=True, later_system=False, developer=False)
    question, reply = message("user", QUESTION), message("assistant", "a")

    def writes(*turns: Message) -> bool:
        text = template.probe([*turns, question], add_generation_prompt=True)
        return all(one["content"] in text for one in turns)

    system, other = message("system", ANSWER), message("system", VALUE)
    is_named = re.search("""['"]developer['"]""", template.source) is not None
    return Roles(
        writes(system),
        writes(system, other) and writes(system, question, reply, other),
        is_named and writes(message("developer", ANSWER)),
    )


def _with_roles(messages: list[Message], roles: Roles) -> list[Message]:
    """Instructions that have no place of their own join the first ones, or the user's words."""
    found: list[Message] = []
    is_moved = False  # whether the last message was an instruction, and is now the user's
    for one in messages:
        role = one["role"]
        if role == "developer" and not (roles.developer and (roles.later_system or not found)):
            role = "system"
        last = found[-1]["role"] if found else None
        follows_instruction = len(found) == 1 and last in ("system", "developer")
        moves = role == "system" and not (roles.later_system or (roles.system and not found))
        if (moves and (follows_instruction or last == "user")) or (is_moved and role == "user"):
            found[-1] = one | found[-1] | {"content": joined(found[-1]["content"], one["content"])}
        else:
            found.append({**one, "role": "user" if moves else role})
        is_moved = moves and found[-1]["role"] == "user"
    return found


@remembered
def _call_support(template: ChatTemplate) -> CallSupport | None:
    if template.is_code:
        return CallSupport(CallShape(False, False, None), True, False, True, False, False)
    if (shape := call_shape(template)) is None:
        return None

    def writes(text: str, *turns: Message) -> bool:
        found = template.after_question(*turns, tools=TOOLS)
        return text in found and NAMES[0] in found

    turn, long_id = shape.turn([{}]), shape.turn([{}], ["call_" + "a" * 24])
    spoken = turn | {"content": ANSWER}
    return CallSupport(
        shape,
        writes(NAMES[1], shape.turn([{}, {}])),
        writes(ANSWER, spoken),
        writes(ANSWER, message("assistant", ANSWER), turn),
        writes(ANSWER, spoken | dict.fromkeys(REASONING_FIELDS, THOUGHT)),
        writes("", long_id),
    )


@remembered
def _writes_results(template: ChatTemplate) -> bool:
    """Many templates would write any role, though the model has seen no tool's."""
    if template.is_code:
        return True
    shape = call_shape(template)
    turn = shape.turn([{}]) if shape else message("assistant", ANSWER)
    id = turn["tool_calls"][0]["id"] if shape else ""
    result = message("tool", VALUE, name=NAMES[0], tool_call_id=id)
    is_known = shape or re.search("""['"]tool['"]|tools""", template.source)
    return bool(is_known) and VALUE in template.after_question(turn, result, tools=TOOLS)


def _with_own_calls(messages: list[Message], support: CallSupport) -> Iterator[Message]:
    shape, ids, count = support.shape, dict[str, str](), 0
    waiting: list[Message] = []  # turns of one call each, until its result comes
    for one in messages:
        if one["role"] == "tool":
            id = ids.get(one.get("tool_call_id", ""))
            own = [turn for turn in waiting if turn["tool_calls"][0]["id"] == id] or waiting[:1]
            waiting = [turn for turn in waiting if turn not in own]
            yield from (*own, one if id is None else {**one, "tool_call_id": id})
            continue
        yield from waiting
        waiting, calls = [], []
        for call in one.get("tool_calls", ()):
            name, id = call["function"]["name"], call["id"]
            if not (support.long_ids or _SHORT_ID.fullmatch(id)):
                id = blake2b(id.encode()).hexdigest()[:9]
            ids[call["id"]], count = shape.id(name, count, id), count + 1
            calls.append(shape.call(name, call["function"]["arguments"], ids[call["id"]]))
        if not calls:
            yield one
            continue
        *before, turn = _with_words(one, support)
        yield from before
        if support.several or len(calls) == 1:
            yield turn | {"tool_calls": calls}
        else:
            bare = message("assistant", shape.no_content)
            waiting = [(bare if at else turn) | {"tool_calls": [c]} for at, c in enumerate(calls)]
    yield from waiting


def _with_words(one: Message, support: CallSupport) -> list[Message]:
    """A turn with calls, after one for its text if it cannot hold that."""
    if not one["content"]:
        return [one | {"content": support.shape.no_content}]
    if support.content:
        fields = () if support.content_and_reasoning else REASONING_FIELDS
        return [{key: value for key, value in one.items() if key not in fields}]
    if not support.separate_content:
        warnings.warn(
            f"The chat template has no place for the text {text_of(one)!r:.60} beside tool calls.",
            stacklevel=2,
        )
    spoken = [message("assistant", one["content"])] if support.separate_content else []
    return [*spoken, one | {"content": support.shape.no_content}]


def _with_calls_as_text(one: Message, format: str | CallFormat) -> Message:
    if "tool_calls" not in one:
        return one
    functions: list[dict[str, Any]] = [call["function"] for call in one["tool_calls"]]
    text = write_calls(format, [(call["name"], call["arguments"]) for call in functions])
    rest = {key: value for key, value in one.items() if key != "tool_calls"}
    return rest | {"content": joined(one["content"], text, "\n")}


def _with_results_as_text(messages: list[Message], format: str | CallFormat) -> list[Message]:
    """They are the user's words. Neighbours are joined, since roles may have to alternate."""
    found: list[Message] = []
    was_result = False
    for one in messages:
        if is_result := one["role"] == "tool":
            media = [p for p in one["content"] if not isinstance(p, str) and p["type"] != "text"]
            text = f"Result of {one.get('name') or 'the tool'}:\n{text_of(one)}"
            if format == "hermes":
                text = f"<tool_response>\n{text_of(one)}\n</tool_response>"
            one = message("user", joined(media, text))
        if (is_result or was_result) and found and found[-1]["role"] == one["role"] == "user":
            found[-1] = found[-1] | {"content": joined(found[-1]["content"], one["content"])}
        else:
            found.append(one)
        was_result = is_result
    return found
