"""The constraint for tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from constrained_gen.api.constraint import Constraint, compiled_of, constraint_of
from constrained_gen.chat import building
from constrained_gen.chat.building import EosIds
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.chat.tool_formats import tool_format
from constrained_gen.schema.replies import Thinking
from constrained_gen.schema.sources import json_spec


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
    calling = building.calling_of(tools, found, tool_choice, parallel, whitespace, key_order)
    if calling.required and answer is not None:
        raise ValueError(
            f"With tool_choice={tool_choice!r} every reply is a call, so answer would never "
            'apply. Leave it out, or pass tool_choice="auto".'
        )
    if isinstance(answer, Constraint):
        answer, source = building.answer_spec(compiled_of(answer), source)
    elif answer is not None:
        answer = json_spec(answer, whitespace, key_order)
    return constraint_of(
        building.build(answer, tokenizer, model, eos_token_id, engine, thinking, calling, source)
    )
