"""PEFT adapters that act on a model's inputs, and not only inside the layers that they replace."""

from __future__ import annotations

from typing import Any


def adapter_kind(model: Any) -> str | None:
    """PEFT's name for the active adapter's kind, such as PREFIX_TUNING."""
    config = _config(model)
    if getattr(config, "alora_invocation_tokens", None):
        return "ALORA"
    return getattr(getattr(config, "peft_type", None), "value", None)


def virtual_tokens(model: Any) -> int:
    """How many learnt embeddings a prompt-tuning adapter puts before each prompt."""
    config = _config(model)
    return config.num_virtual_tokens if getattr(config, "is_prompt_learning", False) else 0


def padding_shifts_prompts(model: Any) -> bool:
    """Whether left padding changes a prompt's positions.

    PEFT puts its virtual tokens before the padding, and discards the position ids that skip it.
    """
    is_causal = not getattr(model.config, "is_encoder_decoder", False)
    in_cache = adapter_kind(model) in ("PREFIX_TUNING", "CARTRIDGE")
    return is_causal and virtual_tokens(model) > 0 and not in_cache


def _config(model: Any) -> Any:
    return getattr(model, "active_peft_config", None)
