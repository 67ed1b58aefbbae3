"""The text that each prompt's quotes come from, and that its spans point into."""

from __future__ import annotations

from functools import cache
from typing import Any

from constrained_gen.chat.messages import standardized, text_of
from constrained_gen.chat.prompts import Prompt
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint

Constraints = list[CompiledConstraint | None]


def _default_source(prompt: Prompt) -> str:
    """The last user message."""
    if isinstance(prompt, str):
        return prompt
    last = next((one for one in reversed(prompt) if one.get("role") == "user"), None)
    return text_of(standardized([last])[0]) if last else ""


def _is_used(constraints: Constraints, kwargs: dict[str, Any]) -> bool:
    has_fields = bool(kwargs.get("logprobs")) or kwargs.get("top_logprobs") is not None
    return has_fields or any(one and one.has_quotes for one in {*constraints})


def sources_for(
    prompts: list[Prompt], constraints: Constraints, kwargs: dict[str, Any]
) -> list[str | None]:
    """Takes `source` out of the keywords. Without it, a constraint's own serves, or the default."""
    given = kwargs.pop("source", None)
    if not _is_used(constraints, kwargs):
        if given is not None and prompts:
            raise ValueError(
                "source is the text that quotes come from and that spans point into, and this call "
                "has neither. Use cg.Quote in the schema, pass logprobs=True, or leave source out."
            )
        return [None] * len(prompts)
    sources = list(given) if isinstance(given, list | tuple) else [given] * len(prompts)
    if len(sources) != len(prompts):
        raise ValueError(
            f"There are {len(sources)} sources for {len(prompts)} prompts. Give one for all, or "
            "one each."
        )
    for index, (source, constraint) in enumerate(zip(sources, constraints, strict=True)):
        if source is None:
            own = constraint.source if constraint else None
            sources[index] = _default_source(prompts[index]) if own is None else own
        elif not isinstance(source, str):
            raise TypeError(f"source takes the text to quote from, got {type(source).__name__}.")
    return sources


def with_sources(
    constraints: Constraints, sources: list[str | None]
) -> tuple[Constraints, list[str | None]]:
    """Each row's constraint, and why a row has none: its source lacks a quote that is required."""

    @cache
    def bound(
        constraint: CompiledConstraint | None, source: str | None
    ) -> tuple[CompiledConstraint | None, str | None]:
        if not constraint or source in (None, constraint.source) or not constraint.has_quotes:
            return constraint, None
        assert source is not None
        try:
            return constraint.with_source(source), None
        except (ConstraintError, ValueError) as error:
            return None, str(error)

    pairs = list(map(bound, constraints, sources))
    return [one for one, _ in pairs], [error for _, error in pairs]
