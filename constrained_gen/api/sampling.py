"""The keywords of `generate` as the runtime's `SamplingParams`, where it covers them."""

from __future__ import annotations

from typing import Any

import transformers
from transformers import GenerationConfig

from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.sequence import SamplingParams

_COVERED = {
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "generation_config"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences", "num_beams", "renormalize_logits"),
    "stop_strings",
}
# In a generation config, these change nothing about a decoder's tokens with a single beam.
_WITHOUT_EFFECT = (
    *("_", "transformers_version", "bos_token_id", "decoder_start_token_id", "use_cache"),
    *("early_stopping", "length_penalty", "num_assistant", "assistant_confidence", "output_"),
    *("assistant_lookbehind", "target_lookbehind", "return_", "compile_config", "disable_compile"),
    *("cache_config", "max_cache_len", "is_assistant", "low_memory", "continuous_batching"),
)
_NEUTRAL = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "guidance_scale"), 1),
    "use_cache": True,
}


def uncovered_setting(settings: Settings) -> str | None:
    """Why only `model.generate` can serve these settings, if that is so."""
    if (settings.value("num_beams") or 1) > 1:
        return "beam search"
    known = (name for name in vars(GenerationConfig()) if not name.startswith(_WITHOUT_EFFECT))
    values = {name: settings.value(name) for name in known} | settings.kwargs
    if values.get("cache_implementation") in ("dynamic", "hybrid", "hybrid_chunked"):
        del values["cache_implementation"]  # checkpoints of Gemma and others name these
    for name, value in values.items():
        if name not in _COVERED and value is not None and not _is_neutral(name, value, settings):
            return f"the setting {name}"
    return None


def _is_neutral(name: str, value: Any, settings: Settings) -> bool:
    if name in _NEUTRAL:
        return bool(value == _NEUTRAL[name])
    return value is False and hasattr(settings.model.generation_config, name)


def sampling_params(settings: Settings) -> SamplingParams:
    """transformers' own classes check the values, so that both paths refuse the same."""

    def value(name: str, default: float) -> Any:
        return default if (found := settings.value(name)) is None else found

    if (penalty := value("repetition_penalty", 1.0)) != 1:
        transformers.RepetitionPenaltyLogitsProcessor(penalty)
    if not settings.value("do_sample"):
        if (copies := value("num_return_sequences", 1)) > 1:
            raise ValueError(
                f"Greedy decoding gives one output, so num_return_sequences={copies} needs "
                "do_sample=True or num_beams."
            )
        return SamplingParams(repetition_penalty=penalty, penalties=settings.penalties)
    if (temperature := value("temperature", 1.0)) != 1:
        transformers.TemperatureLogitsWarper(temperature)
    if top_k := value("top_k", 0):
        transformers.TopKLogitsWarper(top_k)
    if (top_p := min(value("top_p", 1.0), 1.0)) < 1:
        transformers.TopPLogitsWarper(top_p)
    transformers.MinPLogitsWarper(min_p := value("min_p", 0.0))
    warpers: list[Any] = []
    if (mass := value("typical_p", 1.0)) < 1:
        warpers.append(transformers.TypicalLogitsWarper(mass))
    if 0 < (cutoff := value("epsilon_cutoff", 0.0)) < 1:
        warpers.append(transformers.EpsilonLogitsWarper(cutoff))
    if 0 < (cutoff := value("eta_cutoff", 0.0)) < 1:
        warpers.append(transformers.EtaLogitsWarper(cutoff, device=settings.model.device))
    if not top_p:  # keeps the best token alone
        top_k, top_p = 1, 1.0
    return SamplingParams(
        temperature, top_k, top_p, min_p, penalty, tuple(warpers), settings.penalties
    )
