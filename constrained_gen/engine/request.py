"""What the engine is asked for, one prompt at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from constrained_gen.chat import media
from constrained_gen.chat.messages import standardized, text_of
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.grammar import CompiledConstraint

T = TypeVar("T")
Constraints = list[CompiledConstraint | None]


class Request(NamedTuple):
    """A reply to write. Images and audio are inside the prompt's messages."""

    prompt: Prompt
    constraint: CompiledConstraint | None = None
    seed: int | None = None
    source: str | None = None  # the text that quotes come from, and that spans point into
    most_tokens: int | None = None  # limits the default budget, and not one that is given


class ScoreRequest(NamedTuple):
    """Given replies, whose log-probabilities are wanted."""

    prompt: Prompt
    replies: tuple[str, ...]
    biases: tuple[float, ...] | None = None  # one to add to each


def requests_for(
    prompts: list[Prompt], constraints: Constraints, options: GenerationOptions
) -> list[Request]:
    """Each prompt with its own share of the options."""
    seeds = _one_each(options.seed, len(prompts), "seeds")
    sources = _sources(prompts, constraints, options)
    return list(map(Request, with_media(prompts, options), constraints, seeds, sources))


def with_media(prompts: list[Prompt], options: GenerationOptions) -> Sequence[Prompt]:
    if not options.has_media:
        return prompts
    pictured = media.with_media(prompts, options.images, "image")
    return media.with_media(pictured, options.audio, "audio")


def _one_each(given: T | tuple[T | None, ...] | None, count: int, name: str) -> list[T | None]:
    values = list(given) if isinstance(given, tuple) else [given] * count
    if len(values) != count:
        raise ValueError(
            f"There are {len(values)} {name} for {count} prompts. Give one for all, or one each."
        )
    return values


def _sources(
    prompts: list[Prompt], constraints: Constraints, options: GenerationOptions
) -> list[str | None]:
    """The caller's source, or else the constraint's own, or else the last user message."""
    if options.top_logprobs is None and not any(one and one.has_quotes for one in {*constraints}):
        if options.source is not None and prompts:
            raise ValueError(
                "source is the text that quotes come from and that spans point into, and this call "
                "has neither. Use cg.Quote in the schema, pass logprobs=True, or leave source out."
            )
        return [None] * len(prompts)
    sources = _one_each(options.source, len(prompts), "sources")
    for index, constraint in enumerate(constraints):
        if sources[index] is None:
            own = constraint.source if constraint else None
            sources[index] = _last_user_text(prompts[index]) if own is None else own
    return sources


def _last_user_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    last = next((one for one in reversed(prompt) if one.get("role") == "user"), None)
    return text_of(standardized([last])[0]) if last else ""
