"""Finding a tokenizer and its special ids."""

from __future__ import annotations

from collections.abc import Callable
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


def is_mistral_common(tokenizer: Any) -> bool:
    """That backend has no added tokens, and its chat template is code."""
    return type(tokenizer).__name__.startswith("MistralCommon")


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    try:
        return {} if is_mistral_common(tokenizer) else dict(tokenizer.added_tokens_decoder)
    except (AttributeError, NotImplementedError):  # custom tokenizers may not list theirs
        return {}


def special_ids(tokenizer: Any, added: dict[int, Any]) -> frozenset[int]:
    """Ids that never stand for text. `all_special_ids` alone misses reserved tokens."""
    flagged = {token for token, entry in added.items() if entry.special}
    return frozenset(flagged | {token for token in tokenizer.all_special_ids if token is not None})


def tag_tokens(tokenizer: Any, texts: list[str]) -> tuple[tuple[str, int], ...]:
    """The special and added tokens that occur in `texts`, each with its id."""
    tokenizer = text_tokenizer(tokenizer)
    added = added_tokens(tokenizer)
    ids = sorted(special_ids(tokenizer, added) - added.keys())
    # A normaliser may have changed an added token's piece, but not its content.
    names = [(entry.content, token) for token, entry in sorted(added.items())]
    names += zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True)
    # Some tokenizers add runs of whitespace, which are text like any other.
    return tuple(
        (name, token)
        for name, token in names
        if name and name.strip() and any(name in text for text in texts)
    )


def encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    """Text to ids, with no special tokens added, by the shortest way that the tokenizer has."""
    tokenizer = text_tokenizer(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return lambda text: list(tokenizer.encode(text, add_special_tokens=False))
    return lambda text: list(backend.encode(text, add_special_tokens=False).ids)
