"""The functions that make constraints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from constrained_gen.api.constraint import Constraint, compiled_of, constraint_of
from constrained_gen.chat import building
from constrained_gen.chat.building import EosIds
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.chat.tool_formats import tool_format
from constrained_gen.schema.replies import Thinking
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import GbnfSpec, LarkSpec
from constrained_gen.schema.third_party import third_party_spec


def json_schema(
    schema: Any,
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
    whitespace: Literal["flexible", "single_line", "compact"] = "flexible",
    key_order: Literal["required", "declared", "any"] | None = None,
    documents: Mapping[str, Any] | None = None,
    source: str | None = None,
) -> Constraint:
    """JSON that fits `schema`: a dict, JSON text, a path, or any type that pydantic adapts.

    An outlines type or a parser of lm-format-enforcer serves too, here and in the other builders.
    `documents` holds, by URI, the other schemas that it refers to. Nothing is ever fetched.
    `source` is the text that its quotes come from. Required keys keep their order and optional ones
    come anywhere, unless `key_order` or a parser's own setting says otherwise.
    """
    spec = building.schema_spec(schema, whitespace, key_order, documents)
    compiled = building.build(spec, tokenizer, model, eos_token_id, engine, thinking, source=source)
    return constraint_of(compiled)


def regex(
    pattern: str | re.Pattern[str],
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
) -> Constraint:
    """Text that `pattern` matches in full."""
    spec = third_party_spec(pattern) or building.regex_spec(pattern)
    return constraint_of(building.build(spec, tokenizer, model, eos_token_id, engine, thinking))


def choice(
    options: Iterable[str],
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
) -> Constraint:
    """Exactly one of `options`, each taken literally."""
    spec = third_party_spec(options) or building.choice_spec(options)
    return constraint_of(building.build(spec, tokenizer, model, eos_token_id, engine, thinking))


def lark(
    grammar: str,
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
) -> Constraint:
    """Text that the `lark` package parses with this grammar. llguidance's dialect serves too."""
    spec = third_party_spec(grammar) or LarkSpec(building.grammar_text(grammar, "lark"))
    return constraint_of(building.build(spec, tokenizer, model, eos_token_id, engine, thinking))


def gbnf(
    grammar: str,
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str | None = None,
    thinking: Thinking | bool | None = None,
) -> Constraint:
    """Text in the language of a grammar in GBNF, the notation of llama.cpp."""
    spec = GbnfSpec(building.grammar_text(grammar, "gbnf"))
    return constraint_of(building.build(spec, tokenizer, model, eos_token_id, engine, thinking))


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
