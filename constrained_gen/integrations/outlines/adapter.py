"""Any sampler of outlines' 0.x protocol, made safe for a model on another device."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from constrained_gen.errors import ConstraintError
from constrained_gen.integrations.outlines.generators import DeviceGenerator
from constrained_gen.integrations.outlines.samplers import Step, replace_dead_beams
from constrained_gen.masks.scores import check_scores


class OutlinesSampler:
    """Runs `sampler` on the logits' device, under `constraint` if one is given.

    The weights stay on that device. Ids and ancestors go to where the caller keeps its tokens.
    It serves one generation at a time.
    """

    def __init__(self, sampler: Any, constraint: Any = None):
        if isinstance(sampler, type) or not (callable(sampler) and hasattr(sampler, "samples")):
            raise TypeError(
                "Expected a sampler, with `samples` and a call of (logits, weights, rng), such as "
                f"multinomial(); got {sampler!r:.80}."
            )
        if hasattr(constraint, "logits_processor"):
            constraint = constraint.logits_processor()
        if constraint is not None and not (callable(constraint) and hasattr(constraint, "reset")):
            raise TypeError(
                f"Expected a Constraint or its logits processor, got {type(constraint).__name__}. "
                "Build one with json_schema(), regex(), choice() or lark()."
            )
        self._sampler, self._processor = sampler, constraint
        self._generator = DeviceGenerator()
        self.reset()

    def __getattr__(self, name: str) -> Any:
        """`samples`, and the settings that outlines reads from a sampler."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "sampling_params" and self._processor is not None:
            raise ConstraintError(
                "outlines reads sampling_params where it never calls the sampler, so the "
                "constraint would be ignored. Use its SequenceGenerator, or cg.generate."
            )
        return getattr(self._sampler, name)

    def reset(self) -> None:
        """Take the next call as the first step of a generation."""
        self._weights: torch.Tensor | None = None

    def __call__(
        self,
        next_token_logits: torch.Tensor,
        sequence_weights: torch.Tensor,
        rng: torch.Generator | None = None,
    ) -> Step:
        logits = next_token_logits
        check_scores(logits)
        if sequence_weights.shape != logits.shape[:1]:
            raise ValueError(
                f"Logits with {len(logits)} rows need one weight each, "
                f"got weights of shape {tuple(sequence_weights.shape)}."
            )
        if not self._continues(sequence_weights):
            self._begin(sequence_weights)
        if self._processor is not None:
            logits = self._processor(self._history, logits)
        with self._generator.on(logits.device, rng) as local:
            step = self._sampler(logits, sequence_weights.to(logits.device), local)
        ids, ancestors, weights = (tensor.to(logits.device) for tensor in step)
        if self._processor is not None:
            banned = logits[ancestors, ids.flatten()].isneginf()
            ids, ancestors, weights = replace_dead_beams(
                (ids, ancestors, weights), banned, self.samples
            )
            rows = self._history[ancestors.cpu()], ids.cpu().reshape(-1, 1)
            self._history: torch.Tensor = torch.cat(rows, dim=1)
        self._weights = weights
        return ids.to(self._token_device), ancestors.to(self._token_device), weights

    def _continues(self, weights: torch.Tensor) -> bool:
        """A sampler never sees tokens. A generation begins with new weights that are all zero."""
        last = self._weights
        # Forced tokens leave the weights at zero too, so then the very tensor is what tells.
        return weights is last or (
            last is not None and last.shape == weights.shape and bool(weights.any())
        )

    def _begin(self, weights: torch.Tensor) -> None:
        self._token_device = _device_of_tokens() or weights.device
        self._history = torch.empty(len(weights), 0, dtype=torch.long, device="cpu")
        if self._processor is not None:
            self._processor.reset()


def _device_of_tokens() -> torch.device | None:
    """outlines joins the new ids to tokens that it never shows, and that may be on any device."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "sequence_generator":
        frame = frame.f_back
    return getattr(frame.f_locals.get("token_ids"), "device", None) if frame else None
