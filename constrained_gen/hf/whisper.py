"""Whisper's own `generate`, made to decode each clip once and to return what the stock one does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Setting = Callable[[str], Any]

_TIMESTAMPS = 1501  # tokens, one for every 20 ms of a window
_REFUSED = {
    **dict.fromkeys(
        ("return_timestamps", "return_token_timestamps", "return_segments"),
        "a constrained text has no timestamps or segments",
    ),
    **dict.fromkeys(
        ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
        "Whisper would decode a clip again or drop its text",
    ),
}


def is_whisper(model: Any) -> bool:
    return hasattr(model, "generate_with_fallback")


def checked_keywords(given: Setting, value: Setting) -> dict[str, Any]:
    """Keywords that override the caller's. The arguments are the methods of `Settings`."""
    ours = {"return_timestamps": False}  # some checkpoints turn them on by default
    for name, reason in _REFUSED.items():
        if (found := (given if name in ours else value)(name)) is not None and found is not False:
            raise ValueError(f"{name} cannot be used with a constraint: {reason}. Leave it unset.")
    temperature = given("temperature")
    if isinstance(temperature, list | tuple):
        raise ValueError(
            "Several values of temperature would have Whisper decode a clip again. Give one."
        )
    # Whisper samples if and only if it is given a temperature, whatever `do_sample` says.
    samples = value("do_sample") or (temperature and given("do_sample") is None)
    if not samples or temperature == 0:
        return ours | {"do_sample": False, "temperature": None}
    if (given("num_beams") or 1) > 1:
        raise ValueError("Whisper cannot sample with num_beams. Use one or the other.")
    return ours | {"do_sample": True, "temperature": value("temperature") or 1.0, "num_beams": 1}


def start_length(value: Setting) -> int:
    """The number of start tokens: start, language, task, no-timestamps. English models have 2."""
    return 2 if value("is_multilingual") is False else 4


def call_keywords(
    config: Any, given: Setting, eos: tuple[int, ...], is_constrained: bool
) -> dict[str, Any]:
    """More keywords for one batch. `config` is the model's generation config."""
    # Whisper compares tokens with `eos_token_id` directly, which fails for a list.
    keywords: dict[str, Any] = {"eos_token_id": eos[0]} if len(eos) == 1 else {}
    if is_constrained and given("suppress_tokens") is None:
        # The default list bans quotes and brackets, so a JSON string could never close.
        first = getattr(config, "no_timestamps_token_id", None)
        stamps = [] if first is None else list(range(first, first + 1 + _TIMESTAMPS))
        keywords["suppress_tokens"] = stamps or None
    return keywords
