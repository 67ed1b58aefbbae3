"""The keywords of a model's `forward`, which differ between families and versions."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

# transformers 5.27 renamed `past_key_values` to `cache`. Recurrent models have the third.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


def takes(model: Any, keyword: str) -> bool:
    # PEFT and `torch.compile` wrap the model in a `forward` that takes anything.
    inner = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)
    return keyword in inspect.signature(type(inner).forward).parameters


def cache_keyword(model: Any, among: Sequence[str] = CACHE_KEYWORDS[:2]) -> str | None:
    return next((name for name in among if takes(model, name)), None)
