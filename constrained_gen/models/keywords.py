"""The keywords of a model's `forward`, which differ between families and versions."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import PreTrainedModel


def takes(model: Any, keyword: str) -> bool:
    # PEFT and `torch.compile` wrap the model in a `forward` that takes anything.
    inner = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)
    return keyword in inspect.signature(type(inner).forward).parameters


def cache_keyword(model: Any) -> str | None:
    """transformers 5.27 renamed it."""
    return next((name for name in ("cache", "past_key_values") if takes(model, name)), None)
