"""The keywords of a call, parsed once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, TypeVar

from constrained_gen.chat import audio
from constrained_gen.errors import is_whole_number
from constrained_gen.grammar.confidence import ALTERNATIVES
from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.sequence import NO_SALT

T = TypeVar("T")

_SCHEMA_KEYWORDS = ("engine", "whitespace", "key_order", "documents", "thinking")
_SET_BY_US = ("tokenize", "return_dict", "return_tensors", "padding")
_MOST_TOP_LOGPROBS = 100


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    settings: Settings
    """The keywords that `model.generate` has too, such as the budget and sampling."""
    stream: bool
    """Whether outputs are reported as they grow."""
    fast: bool
    guard_kernels: bool
    top_logprobs: int | None
    """None without log-probabilities."""
    cache_salt: bytes
    chat_template_kwargs: Mapping[str, Any]
    split_special_tokens: bool
    given: frozenset[str]
    """The names of all keywords that were passed."""

    # Tasks put these into their requests. A tuple has one value for each prompt.
    schema_keywords: Mapping[str, Any]
    reason_first: int
    seed: int | tuple[int | None, ...] | None
    source: str | tuple[str | None, ...] | None
    images: Any
    audio: Any
    locale: Any = None  # of `extract`: a `babel.Locale`

    @staticmethod
    def parse(model: Any, keywords: Mapping[str, Any], stream: bool = False) -> GenerationOptions:
        rest = dict(keywords)
        options = GenerationOptions(
            given=frozenset(keywords),
            stream=stream,
            fast=rest.pop("fast", True),
            guard_kernels=rest.pop("guard_kernels", True),
            top_logprobs=_top_logprobs(rest.pop("logprobs", None), rest.pop("top_logprobs", None)),
            cache_salt=_cache_salt(rest.pop("cache_salt", None)),
            chat_template_kwargs=_template_keywords(rest.pop("chat_template_kwargs", None) or {}),
            split_special_tokens=_split_special_tokens(rest.pop("split_special_tokens", True)),
            schema_keywords={name: rest.pop(name) for name in _SCHEMA_KEYWORDS if name in rest},
            reason_first=_reason_first(rest.pop("reason_first", None)),
            seed=_one_or_each(_seed, rest.pop("seed", None)),
            source=_one_or_each(_source, rest.pop("source", None)),
            images=rest.pop("images", None),
            audio=audio.entries(rest.pop("audio", None)),
            settings=Settings(model, rest),  # last, as it takes all that is left
        )
        if stream:
            _check_streamable(options.settings)
        return options

    @property
    def alternatives(self) -> int:
        """The best tokens to record at each step; 0 without log-probabilities."""
        return 0 if self.top_logprobs is None else max(self.top_logprobs, ALTERNATIVES)

    @property
    def has_media(self) -> bool:
        return self.images is not None or self.audio is not None

    def without_media(self) -> GenerationOptions:
        """For a later stage of a task, whose prompts hold their media already."""
        return replace(self, images=None, audio=None)

    def with_settings(self, changes: Mapping[str, Any]) -> GenerationOptions:
        return replace(self, settings=self.settings.changed(changes))

    def refuse_schema_keywords(self) -> None:
        """For a call that has no schema to apply them to."""
        if self.schema_keywords:
            raise TypeError(
                f"{', '.join(self.schema_keywords)} cannot change a Constraint that is already "
                "built. Pass it where the Constraint is made."
            )


def _top_logprobs(is_on: Any, count: Any) -> int | None:
    if not isinstance(is_on, bool | None):
        raise TypeError(
            f"logprobs is True or False, got {is_on!r:.60}. For each step's best tokens, pass "
            "top_logprobs."
        )
    if count is None:
        return 0 if is_on else None
    if is_on is False:
        raise ValueError("top_logprobs needs logprobs=True.")
    if type(count) is not int or not 0 <= count <= _MOST_TOP_LOGPROBS:
        raise ValueError(f"top_logprobs is from 0 to {_MOST_TOP_LOGPROBS}, got {count!r:.60}.")
    return count


def _cache_salt(given: Any) -> bytes:
    if not isinstance(given, str | None):
        raise TypeError(f"cache_salt is text, such as a user's id; got {given!r:.60}.")
    if not given:
        return NO_SALT
    return blake2b(given.encode(errors="surrogatepass"), digest_size=len(NO_SALT)).digest()


def _template_keywords(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"chat_template_kwargs must be a dict, got {given!r:.60}.")
    if taken := [name for name in _SET_BY_US if name in given]:
        raise TypeError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.")
    return dict(given)


def _split_special_tokens(given: Any) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"split_special_tokens is True or False, got {given!r:.60}.")
    return given


def _reason_first(given: Any) -> int:
    if given is None or given == 0:
        return 0
    if not is_whole_number(given):
        raise TypeError(f"reason_first is a number of tokens, such as 256; got {given!r:.60}.")
    if given < 0:
        raise ValueError(f"reason_first must be 0 or more, got {given}.")
    return int(given)


def _one_or_each(checked: Callable[[Any], T], given: Any) -> T | tuple[T, ...]:
    return tuple(map(checked, given)) if isinstance(given, list | tuple) else checked(given)


def _seed(given: Any) -> int | None:
    if given is not None and not is_whole_number(given):
        raise TypeError(f"seed must be a whole number, got {given!r:.60}.")
    return None if given is None else int(given)


def _source(given: Any) -> str | None:
    if not isinstance(given, str | None):
        raise TypeError(f"source takes the text to quote from, got {type(given).__name__}.")
    return given


def _check_streamable(settings: Settings) -> None:
    if settings.beams > 1:
        raise ValueError(
            "Beam search changes its mind about text that is already written, so it cannot be "
            "streamed. Pass num_beams=1, or use generate()."
        )
    if settings.kwargs.get("streamer") is not None:
        raise TypeError("stream() is the streamer. Leave streamer= out, or use generate().")
