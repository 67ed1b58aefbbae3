"""The table of what `patch` knows. A new family with the same modules is one more row."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Family:
    #: Its classes are named `{prefix}RMSNorm`, `{prefix}MLP` and `{prefix}Attention`.
    prefix: str
    #: The attribute in which a norm keeps its epsilon.
    eps: str = "variance_epsilon"
    #: The last two arguments of `formulas.rms_norm`.
    offset: float = 0.0
    scale_in_fp32: bool = False


_FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "gemma": Family("Gemma", "eps", 1.0, True),
    "gemma2": Family("Gemma2", "eps", 1.0, True),
    "gemma3": Family("Gemma3", "eps", 1.0, True),
}
_BY_FILE = {f"transformers.models.{name}.modeling_{name}": row for name, row in _FAMILIES.items()}
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
}


def family_of(module: nn.Module) -> Family | None:
    """A subclass from elsewhere has none: it may compute something else."""
    return _BY_FILE.get(type(module).__module__)


def activation_of(module: nn.Module) -> str | None:
    """The name that `formulas.gated` has for an activation module."""
    kind = type(module)
    if kind.__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    return _ACTIVATIONS.get(kind.__name__)
