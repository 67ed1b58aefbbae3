"""Finding a tokenizer and its special ids."""

from __future__ import annotations

from typing import Any


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer itself, or the one that a multimodal processor holds."""
    for candidate in (tokenizer, getattr(tokenizer, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens"):
            return candidate
    raise TypeError(
        f"Expected a transformers tokenizer or processor, got {type(tokenizer).__name__}. "
        "Load one with AutoTokenizer.from_pretrained(name)."
    )


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    try:
        return dict(tokenizer.added_tokens_decoder)
    except (AttributeError, NotImplementedError):  # the mistral-common backend has none
        return {}


def special_ids(tokenizer: Any, added: dict[int, Any]) -> frozenset[int]:
    """Ids that never stand for text. `all_special_ids` alone misses reserved tokens."""
    flagged = {token for token, entry in added.items() if entry.special}
    return frozenset(flagged | {token for token in tokenizer.all_special_ids if token is not None})
