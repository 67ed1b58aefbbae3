"""Ways of calling `generate` that cannot be constrained, refused wherever they show."""

from __future__ import annotations

from constrained_gen.errors import ConstraintError
from constrained_gen.hf.call_stack import assistant_tokenizer, ensemble_weight


class PagedRefused(ConstraintError, NotImplementedError):
    """Also a `NotImplementedError`, which transformers raises for other keywords on that path."""


PAGED = (
    "Paged or continuous batching drops the logits processors that it is given. Call "
    "constraint.generate_batch(model, inputs, max_new_tokens), or use the default cache."
)


def refuse_paged(cache_implementation: object) -> None:
    if isinstance(cache_implementation, str) and "paged" in cache_implementation:
        raise PagedRefused(PAGED)


def refuse_other_tokenizer(tokenizer: object) -> None:
    if tokenizer is not None:
        raise ConstraintError(
            "A draft model with another tokenizer cannot be constrained: its ids mean other text. "
            "Use an assistant_model that shares the model's tokenizer, or prompt_lookup_num_tokens."
        )


def refuse_ensemble(weight: object) -> None:
    """Not every kind of draft model is given the processors, and a mask cannot veto its tokens."""
    if weight is not None:
        raise ConstraintError(
            "assistant_ensemble_weight accepts drafted tokens that the model's scores rule out, so "
            "it cannot be constrained. Set it to None, also in model.generation_config."
        )


def refuse_running_drafts() -> None:
    """For the call of `generate` under way."""
    refuse_other_tokenizer(assistant_tokenizer())
    refuse_ensemble(ensemble_weight())
