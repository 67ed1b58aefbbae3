"""In place of `lmformatenforcer.integrations.transformers`, which transformers 5 breaks."""

from __future__ import annotations

from typing import Any

from constrained_gen.chat import building
from constrained_gen.hf.processor import PrefixFunction
from constrained_gen.schema.third_party import third_party_spec
from constrained_gen.vocabulary import Vocabulary

__all__ = ["build_token_enforcer_tokenizer_data", "build_transformers_prefix_allowed_tokens_fn"]


def build_transformers_prefix_allowed_tokens_fn(
    tokenizer: Any = None,
    parser: Any = None,
    model: Any = None,
    *,
    tokenizer_data: Any = None,
    character_level_parser: Any = None,
) -> PrefixFunction:
    """A `prefix_allowed_tokens_fn` for one of lm-format-enforcer's parsers.

    `model` gives its EOS ids and the number of its logits; without it, added tokens are left out.
    `tokenizer_data` and `character_level_parser` are that library's names for the first two.
    """
    tokenizer = _one_of("tokenizer", tokenizer, tokenizer_data)
    parser = _one_of("parser", parser, character_level_parser)
    spec = third_party_spec(parser)
    if spec is None:
        raise TypeError(
            f"Expected one of lm-format-enforcer's parsers, got {type(parser).__name__}. "
            "For a schema, pass JsonSchemaParser(schema)."
        )
    if type(tokenizer).__name__ == "TokenEnforcerTokenizerData":
        raise TypeError(
            "Pass the tokenizer itself in place of TokenEnforcerTokenizerData. Its tables are "
            "built once and reused."
        )
    return PrefixFunction(building.build(spec, tokenizer, model))


def build_token_enforcer_tokenizer_data(tokenizer: Any) -> Any:
    """Build the tokenizer's tables ahead of time, and return it for use as `tokenizer_data`."""
    Vocabulary.of(tokenizer)
    return tokenizer


def _one_of(name: str, ours: Any, theirs: Any) -> Any:
    if (ours is None) == (theirs is None):
        raise TypeError(f"Pass the {name} exactly once.")
    return theirs if ours is None else ours
