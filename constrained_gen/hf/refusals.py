"""Ways of calling `generate` that cannot be constrained, refused wherever they show."""

from __future__ import annotations

from transformers import StoppingCriteriaList

from constrained_gen.errors import ConstraintError

_PAGED = (
    "Paged or continuous batching never calls logits processors, so it cannot be constrained. "
    'Use the default cache, or cache_implementation="static".'
)


def refuse_paged(cache_implementation: object) -> None:
    if isinstance(cache_implementation, str) and "paged" in cache_implementation:
        raise ConstraintError(_PAGED)


def refuse_other_tokenizer(assistant_tokenizer: object) -> None:
    if assistant_tokenizer is not None:
        raise ConstraintError(
            "A draft model with another tokenizer cannot be constrained: its ids mean other text. "
            "Use an assistant_model that shares the model's tokenizer, or prompt_lookup_num_tokens."
        )


class NotPaged(StoppingCriteriaList):
    """`generate` refuses stopping criteria on its paged path, and quotes them in its error."""

    def __bool__(self) -> bool:
        return True  # or a wrapper that passes on `criteria or None` would drop it

    def __repr__(self) -> str:
        return f"{super().__repr__()} (from a constraint. {_PAGED})"
