"""Brings inputs that are on the wrong device to the model's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def accept_inputs_from_anywhere(model: nn.Module) -> None:
    """Hooks the transformers model in `model`, and its base, which PEFT's calls reach first."""
    outer = transformers_model(model)
    if outer is None:
        return
    for part in (outer, getattr(outer, "base_model", outer)):
        if _has_embeddings(part) and _move_inputs not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_move_inputs, with_kwargs=True, prepend=True)


def transformers_model(model: nn.Module) -> nn.Module | None:
    """The outermost transformers model beneath wrappers such as PEFT's and torch.compile's."""
    # Wrappers lend out the attributes of what they wrap, but not those of its class.
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix")), None)


def _has_embeddings(model: Any) -> bool:
    try:
        return isinstance(model.get_input_embeddings().weight, Tensor)
    except (AttributeError, NotImplementedError):
        return False


def _move_inputs(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    tokens = args[0] if args else kwargs.get("input_ids")
    if tokens is None:
        tokens = kwargs.get("inputs_embeds")
    if not isinstance(tokens, Tensor):
        return None
    embeddings = model.get_input_embeddings()
    source, target = tokens.device, embeddings.weight.device
    if source == target or target.type == "meta":
        return None
    if hasattr(model, "_hf_hook") or hasattr(embeddings, "_hf_hook"):
        return None  # Accelerate's hooks move inputs themselves.
    return _moved(args, source, target), _moved(kwargs, source, target)


def _moved(value: Any, source: torch.device, target: torch.device) -> Any:
    """What lies on a third device was put there on purpose, and stays."""
    if isinstance(value, Tensor):
        return value.to(target) if value.device == source else value
    if type(value) is dict:
        return {key: _moved(item, source, target) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, source, target) for item in value)
    return value
