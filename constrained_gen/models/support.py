"""Which calls our own loop covers. Each function returns why not, or None."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from constrained_gen.kernels.forwards import method_of, swap_of

# Dense decoders with rotary positions, whose forward takes any mask and never reads a tensor.
FAMILIES = ("gemma", "granite", "llama", "mistral", "olmo", "olmo2", "qwen2", "qwen3", "smollm3")
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with a text's length
_KEYWORDS = {
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "generation_config"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences", "num_beams", "renormalize_logits"),
}
_NEUTRAL = {"use_cache": True, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0}
# Settings for which `generate` would do work, or need more, before we could see them.
_OTHER_WAYS = (
    *("cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha"),
    *("stop_strings", "token_healing", "max_time", "guidance_scale", "prefill_chunk_size"),
)
_HOMES = ("torch.", "transformers.")


def of_arguments(kwargs: Mapping[str, Any], value: Any) -> str | None:
    """`value` gives a setting by name, from the arguments or the model."""
    if (value("num_beams") or 1) > 1:
        return "beam search"
    others = {name: given for name, given in kwargs.items() if name not in _KEYWORDS}
    unknown = (name for name, given in others.items() if not _is_neutral(name, given))
    name = next(chain(unknown, filter(value, _OTHER_WAYS)), None)
    return None if name is None else f"the setting {name}"


def _is_neutral(name: str, given: Any) -> bool:
    return given is None or (name in _NEUTRAL and given == _NEUTRAL[name])


def of_model(model: Any) -> str | None:
    kind, config = type(model), model.config
    is_stock = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ForCausalLM")
    if not is_stock or config.model_type not in FAMILIES or "generate" in vars(model):
        return f"the model's class, {kind.__name__}"
    layers = set(getattr(config, "layer_types", None) or ())
    # Mistral goes by its window alone.
    by_window = not layers or config.model_type == "mistral"
    if layers - {"full_attention"} or (by_window and getattr(config, "sliding_window", None)):
        return "a sliding or hybrid cache"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _FIXED_ROPE:
        return f"{rope_type} RoPE scaling"
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", None
    ):
        return "attention that is not causal"
    if config.output_hidden_states or config.output_attentions:
        return "a config that asks for hidden states or attentions"
    modules = list(model.modules())
    return next(filter(None, map(_of_module, modules)), None) or _of_tensors(modules)


def _of_module(module: nn.Module) -> str | None:
    name = type(module).__name__
    if "_hf_hook" in vars(module):
        return "offloading or several devices"
    if module.training and not isinstance(module, nn.Linear | nn.Embedding):
        return "training mode; call model.eval()"
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    if any(not getattr(hook, "__module__", "").startswith("transformers.utils") for hook in hooks):
        return f"a hook on {name}"
    forward = method_of(module)
    if (swap := swap_of(forward)) and swap.author == "patch":
        forward = swap.previous
    is_own = forward is type(module).forward and module._compiled_call_impl is None
    if not is_own or not getattr(forward, "__module__", "").startswith(_HOMES):
        return f"a replaced or compiled forward of {name}"
    return None


def _of_tensors(modules: list[nn.Module]) -> str | None:
    weights = [one for module in modules for one in module._parameters.values() if one is not None]
    if any(type(one) is not nn.Parameter or not one.is_floating_point() for one in weights):
        return "quantised or sharded weights"
    devices = {one.device for one in weights}
    if len(devices) > 1:
        return "offloading or several devices"
    device = devices.pop().type
    if device not in ("cpu", "cuda"):
        return f"the device {device}"
    return "autocast" if torch.is_autocast_enabled(device) else None
