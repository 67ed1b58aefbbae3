"""The functions that make constraints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from constrained_gen.api.constraint import Constraint, constraint_of
from constrained_gen.automata.regular.patterns import with_flags
from constrained_gen.chat.reply_shape import shape_of, thinking_of
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.grammar.backends import default_engine
from constrained_gen.schema import sources
from constrained_gen.schema.replies import Calling, ReplySpec, Thinking
from constrained_gen.schema.specs import ChoiceSpec, GbnfSpec, JsonSpec, LarkSpec, RegexSpec, Spec
from constrained_gen.schema.text import distinct_options
from constrained_gen.schema.third_party import foreign_spec
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.structural.layout import fixed_texts
from constrained_gen.vocabulary import Vocabulary, head_width, stops, tag_tokens

EosIds = int | Sequence[int] | None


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
    foreign = foreign_spec(schema)
    order = "required" if key_order is None else key_order
    spec: Spec = sources.json_spec(True if foreign else schema, whitespace, order, documents)
    if foreign:
        spec = _with_options(foreign, spec, key_order)
    return build(spec, tokenizer, model, eos_token_id, engine, thinking, source=source)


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
    if foreign := foreign_spec(pattern):
        return build(foreign, tokenizer, model, eos_token_id, engine, thinking)
    if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
        pattern = with_flags(pattern)
    if not isinstance(pattern, str):
        raise TypeError(f"regex() takes a pattern as text, got {type(pattern).__name__}.")
    return build(RegexSpec(pattern), tokenizer, model, eos_token_id, engine, thinking)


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
    if foreign := foreign_spec(options):
        return build(foreign, tokenizer, model, eos_token_id, engine, thinking)
    hint = "For other values, pass a Literal or an Enum to json_schema()."
    spec = ChoiceSpec(tuple(distinct_options(options, "choice", hint)))
    return build(spec, tokenizer, model, eos_token_id, engine, thinking)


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
    if foreign := foreign_spec(grammar):
        return build(foreign, tokenizer, model, eos_token_id, engine, thinking)
    if not isinstance(grammar, str):
        raise TypeError(f"lark() takes the grammar's text, got {type(grammar).__name__}.")
    return build(LarkSpec(grammar), tokenizer, model, eos_token_id, engine, thinking)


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
    if not isinstance(grammar, str):
        raise TypeError(f"gbnf() takes the grammar's text, got {type(grammar).__name__}.")
    return build(GbnfSpec(grammar), tokenizer, model, eos_token_id, engine, thinking)


def _with_options(foreign: Spec, options: Spec, key_order: str | None) -> Spec:
    """Keywords that differ from their defaults take the place of the object's own settings."""
    plain = JsonSpec("true")
    names = ("whitespace", "documents")
    given = {n: getattr(options, n) for n in names if getattr(options, n) != getattr(plain, n)}
    given |= {"key_order": key_order} if key_order else {}
    if isinstance(foreign, JsonSpec):
        return replace(foreign, **given)
    if given:
        raise TypeError(f"{', '.join(given)} applies only to a JSON schema. Leave it out.")
    return foreign


def build(
    spec: Spec | None,
    tokenizer: Any,
    model: Any,
    eos_token_id: EosIds,
    engine: str | None,
    thinking: Thinking | bool | None,
    calling: Calling | None = None,
    source: str | None = None,
) -> Constraint:
    if not isinstance(thinking, Thinking | bool | None):
        raise TypeError(
            f"thinking takes True or a Thinking(start, end, max_tokens), got {thinking!r:.60}."
        )
    if engine is None:
        engine = "llguidance" if spec is None else default_engine(spec)
    width = None if model is None else head_width(model)
    ends = stops(tokenizer, model, eos_token_id)
    whole: Spec | ReplySpec | None = spec
    if whole is None or thinking or calling:
        template = ChatTemplate(tokenizer)
        shape = shape_of(template)
        block = thinking_of(template) if thinking is True else thinking or None
        turn = shape.turn_marker(block) if block else ""
        whole = ReplySpec(spec, calling, block, (), turn, shape.lead, shape.trail, thinking is True)
        whole = replace(whole, tags=tag_tokens(tokenizer, fixed_texts(whole)))
    compiled = compile_constraint(whole, Vocabulary.of(tokenizer), engine, ends, width)
    compiled.check_quotes()
    return constraint_of(compiled if source is None else compiled.with_source(source))
