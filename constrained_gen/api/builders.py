"""The functions that make constraints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from constrained_gen.api.constraint import Constraint
from constrained_gen.schema import sources
from constrained_gen.schema.specs import ChoiceSpec, LarkSpec, RegexSpec, Spec
from constrained_gen.vocabulary import Vocabulary, head_width, stops

EosIds = int | Sequence[int] | None


def json_schema(
    schema: Any,
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str = "llguidance",
    whitespace: Literal["flexible", "single_line", "compact"] = "flexible",
    key_order: Literal["declared", "any"] = "declared",
    documents: Mapping[str, Any] | None = None,
) -> Constraint:
    """JSON that fits `schema`: a dict, JSON text, a path, or any type that pydantic adapts.

    `documents` holds, by URI, the other schemas that it refers to. Nothing is ever fetched.
    """
    spec = sources.json_spec(schema, whitespace, key_order, documents)
    return build(spec, tokenizer, model, eos_token_id, engine)


def regex(
    pattern: str | re.Pattern[str],
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str = "llguidance",
) -> Constraint:
    """Text that `pattern` matches in full."""
    if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
        flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
        pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    if not isinstance(pattern, str):
        raise TypeError(f"regex() takes a pattern as text, got {type(pattern).__name__}.")
    return build(RegexSpec(pattern), tokenizer, model, eos_token_id, engine)


def choice(
    options: Iterable[str],
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str = "llguidance",
) -> Constraint:
    """Exactly one of `options`, each taken literally."""
    if isinstance(options, str):
        raise TypeError("choice() takes a list of strings, not one string.")
    texts = list(options)
    if not texts:
        raise ValueError("choice() needs at least one option.")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(
                f"choice() takes strings, got {text!r}. For other values, pass a Literal or an "
                "Enum to json_schema()."
            )
    # `str.__str__` gives the value of a string enum member, not its name.
    spec = ChoiceSpec(tuple(dict.fromkeys(map(str.__str__, texts))))
    return build(spec, tokenizer, model, eos_token_id, engine)


def lark(
    grammar: str,
    tokenizer: Any,
    *,
    model: Any = None,
    eos_token_id: EosIds = None,
    engine: str = "llguidance",
) -> Constraint:
    """Text in the language of a grammar in llguidance's dialect of Lark."""
    if not isinstance(grammar, str):
        raise TypeError(f"lark() takes the grammar's text, got {type(grammar).__name__}.")
    return build(LarkSpec(grammar), tokenizer, model, eos_token_id, engine)


def build(spec: Spec, tokenizer: Any, model: Any, eos_token_id: EosIds, engine: str) -> Constraint:
    width = None if model is None else head_width(model)
    ends = stops(tokenizer, model, eos_token_id)
    return Constraint(spec, Vocabulary.of(tokenizer), engine, ends, width)
