"""What a model says about its vocabulary: how many logits it has and where it stops."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from constrained_gen.errors import ConstraintError
from constrained_gen.vocabulary.tokenizer import text_tokenizer


class Stops(NamedTuple):
    eos: tuple[int, ...]  # every id that may end the text
    halting: tuple[int, ...]  # those of them on which `generate` stops


def head_width(model: Any) -> int:
    """The number of logits. The input embeddings may have more rows (Llama 3.2 Vision)."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        head = getattr(model, "lm_head", None)
    # Quantised heads pack their weights, so the declared size comes first.
    width = getattr(head, "out_features", None)
    if width is None and hasattr(getattr(head, "weight", None), "shape"):
        width = head.weight.shape[0]  # type: ignore[union-attr]
    if width is None:
        raise TypeError(
            f"{type(model).__name__} has no output head. Load the model with a class that can "
            "generate, such as AutoModelForCausalLM."
        )
    return int(width)


def eos_ids(tokenizer: Any, model: Any = None) -> tuple[int, ...]:
    """Every EOS id of the model's generation config, then the tokenizer's."""
    own = as_ids(getattr(text_tokenizer(tokenizer), "eos_token_id", None))
    return tuple(dict.fromkeys(_configured(model) + own))


def stops(tokenizer: Any, model: Any, eos_token_id: int | Sequence[int] | None) -> Stops:
    """How text ends. `eos_token_id` replaces the defaults, as it does in `model.generate`."""
    eos = eos_ids(tokenizer, model) if eos_token_id is None else as_ids(eos_token_id)
    if not eos:
        raise ConstraintError(
            "There is no EOS token, so generation could never end. Pass eos_token_id=, or "
            "model= if its generation config names one."
        )
    return Stops(eos, (_configured(model) if eos_token_id is None else ()) or eos)


def _configured(model: Any) -> tuple[int, ...]:
    return as_ids(getattr(getattr(model, "generation_config", None), "eos_token_id", None))


def as_ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        ids = tuple(map(operator.index, [value] if isinstance(value, int) else value))
    except TypeError:
        raise TypeError(f"eos_token_id must be an id or a list of ids, got {value!r}.") from None
    # Some configs hold -1 for "none".
    return tuple(token for token in ids if token >= 0)
