"""Audio in prompts, and the inputs of speech models, which have no chat template."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.audio_utils import load_audio

from constrained_gen.vocabulary import text_tokenizer

_SOURCES = ("audio", "url", "path")  # where transformers looks in an audio part


def entries(given: Any) -> Any:
    """The keyword `audio`, where a list of numbers is one clip and not several."""
    if not isinstance(given, list | tuple):
        return given
    return np.array(given) if given and isinstance(given[0], Number) else list(map(entries, given))


def checked(chat: Any, processor: Any) -> list[dict[str, Any]]:
    """The chat with each clip as a processor takes it. Its messages hold lists of parts."""

    def converted(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") not in ("audio", "input_audio"):
            return part
        return {"type": "audio", "audio": _clip(_source(part), _extractor(processor).sampling_rate)}

    return [{**message, "content": list(map(converted, message["content"]))} for message in chat]


def context_ids(chat: Any, processor: Any) -> list[int]:
    """Checks a speech model's prompt, and encodes its text, which Whisper takes as said before."""
    _, text = _read(chat, processor)
    tokenizer = text_tokenizer(processor)
    if not text:
        return []
    if not hasattr(tokenizer, "get_prompt_ids"):
        raise ValueError('This model takes audio and no text. Pass "" as the prompt.')
    words = tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)["input_ids"]
    return [tokenizer.convert_tokens_to_ids("<|startofprev|>"), *words]


def encode(chats: list[Any], processor: Any, dtype: torch.dtype) -> dict[str, Any]:
    """What a speech model's `generate` takes for these prompts."""
    extractor = _extractor(processor)
    clips = [_read(chat, processor)[0] for chat in chats]
    padding = "max_length" if hasattr(extractor, "n_samples") else "longest"
    features = extractor(
        clips,
        sampling_rate=extractor.sampling_rate,
        padding=padding,
        return_attention_mask=True,
        return_tensors="pt",
    )
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in features.items()}
    context, *others = (context_ids(chat, processor) for chat in chats)
    if any(other != context for other in others):
        raise ValueError(
            "Whisper takes one prompt text for a batch, and a keyword of this call keeps the rows "
            "in one batch. Make a call for each text."
        )
    return inputs | ({"prompt_ids": torch.tensor(context)} if context else {})


def _read(chat: Any, processor: Any) -> tuple[NDArray[np.float32], str]:
    extractor = _extractor(processor)
    parts = [part for message in checked(chat, processor) for part in message["content"]]
    if others := [part.get("type") for part in parts if part.get("type") not in ("audio", "text")]:
        raise ValueError(f"A speech model cannot take a part of type {others[0]!r}. Leave it out.")
    clips = [part["audio"] for part in parts if part["type"] == "audio"]
    if len(clips) != 1:
        raise ValueError(
            f"A speech model takes one clip per prompt, got {len(clips)}. Pass audio=clip, or "
            'audio=clips with the prompts [""] * len(clips).'
        )
    rate = extractor.sampling_rate
    samples = load_audio(clips[0], sampling_rate=rate)
    if len(samples) > (window := getattr(extractor, "n_samples", len(samples))):
        raise ValueError(
            f"A clip lasts {len(samples) / rate:.2f} seconds. The model decodes {window / rate:g} "
            "at a time, and a constraint cannot span such windows. Cut the audio into clips."
        )
    return samples, " ".join(part["text"] for part in parts if part["type"] == "text").strip()


def _extractor(processor: Any) -> Any:
    for name in ("feature_extractor", "audio_processor"):
        if hasattr(extractor := getattr(processor, name, None), "sampling_rate"):
            return extractor
    raise TypeError(
        f"{type(processor).__name__} cannot encode audio. Pass the processor of a model that takes "
        "audio, from AutoProcessor.from_pretrained(name)."
    )


def _source(part: dict[str, Any]) -> Any:
    if part["type"] == "input_audio":  # OpenAI's spelling, in base64
        return (part.get("input_audio") or {}).get("data")
    return next((part[name] for name in _SOURCES if part.get(name) is not None), None)


def _clip(source: Any, rate: int) -> str | NDArray[np.float32]:
    """Where to load it from, or its samples. A processor would misread other samples silently."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    if isinstance(source, Mapping) or hasattr(source, "get_all_samples"):  # as `datasets` gives it
        try:
            source, given = source["array"], source["sampling_rate"]
        except (KeyError, TypeError):
            raise TypeError('Give a clip as {"array": samples, "sampling_rate": rate}.') from None
        if given != rate:
            raise ValueError(
                f"A clip's sampling_rate is {given}, and the model takes {rate}. Resample it, or "
                "pass its file."
            )
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    samples = np.asarray(source)
    if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size:
        raise ValueError(
            "A clip is a file, or an array with one channel of float samples between -1 and 1; got "
            f"{type(source).__name__} of {samples.dtype} with shape {samples.shape}."
        )
    if not np.isfinite(samples).all():
        raise ValueError("A clip holds NaN or infinite samples. Replace them with 0.")
    return samples.astype(np.float32, copy=False)
