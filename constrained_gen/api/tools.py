"""The constraint for tool calls."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from constrained_gen.api.builders import EosIds, build
from constrained_gen.api.constraint import Constraint, compiled_of
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.chat.tool_formats import tool_format
from constrained_gen.schema.replies import Calling, ReplySpec, Thinking, offered_tools
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import Spec
from constrained_gen.schema.tools import Tool


def tool_call(
    tools: Iterable[Any],
    tokenizer: Any,
    *,
    format: Literal["hermes", "llama3", "mistral", "json"] | None = None,
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel: bool = False,
    answer: Any = None,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
    whitespace: Literal["flexible", "single_line", "compact"] = "flexible",
    key_order: Literal["required", "declared", "any"] = "required",
    source: str | None = None,
) -> Constraint:
    """Calls of `tools`: typed functions, pydantic models or OpenAI-style dicts.

    `format` is read from the chat template when not given. `tool_choice` is "auto", "required",
    "none" or a tool's name. A reply that calls no tool is free text, or fits `answer`: a
    `Constraint`, or anything that `json_schema` takes. `source` is the text that quotes come from.
    """
    found = tool_format(ChatTemplate(tokenizer), format)
    offered = offered_tools(tools, found, whitespace, key_order)
    required = tool_choice not in ("auto", "none")
    if not isinstance(parallel, bool):
        raise TypeError(f"parallel must be True or False, got {parallel!r}.")
    if required and answer is not None:
        raise ValueError(
            f"With tool_choice={tool_choice!r} every reply is a call, so answer would never "
            'apply. Leave it out, or pass tool_choice="auto".'
        )
    allowed = () if tool_choice == "none" else offered
    if required and tool_choice != "required":
        allowed = (_named(offered, tool_choice),)
    calling = Calling(allowed, found, required, parallel, offered)
    spec = None if answer is None else _answer(answer, whitespace, key_order)
    own = compiled_of(answer).source if isinstance(answer, Constraint) else None
    if own is not None and source not in (None, own):
        raise ValueError("answer has another source, and a reply has one. Pass source= only once.")
    source = own if source is None else source
    return build(spec, tokenizer, model, eos_token_id, engine, thinking, calling, source)


def _named(tools: tuple[Tool, ...], choice: Any) -> Tool:
    if isinstance(choice, Mapping):  # as OpenAI's clients write it
        choice = choice.get("function", choice).get("name")
    by_name = {tool.name: tool for tool in tools}
    if isinstance(choice, str) and choice in by_name:
        return by_name[choice]
    nearest = difflib.get_close_matches(str(choice), by_name, n=1, cutoff=0)[0]
    raise ValueError(
        f'tool_choice must be "auto", "required", "none" or the name of a tool, such as '
        f"{nearest!r}; got {choice!r:.60}."
    )


def _answer(answer: Any, whitespace: str, key_order: str) -> Spec:
    if not isinstance(answer, Constraint):
        return json_spec(answer, whitespace, key_order)
    spec = compiled_of(answer).spec
    if isinstance(spec, ReplySpec):
        raise ValueError("answer cannot hold thinking or tools. Pass those to tool_call() itself.")
    return spec
