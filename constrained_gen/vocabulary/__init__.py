"""The only reader of tokenizers: bytes per id, special ids, EOS ids and the head's width."""

from constrained_gen.vocabulary.index import TokenIndex, token_index
from constrained_gen.vocabulary.model import Stops, eos_ids, head_width, stops
from constrained_gen.vocabulary.table import Vocabulary, per_vocabulary, restore_vocabulary
from constrained_gen.vocabulary.tokenizer import (
    encoder,
    is_mistral_common,
    tag_tokens,
    text_tokenizer,
)

__all__ = [
    "Stops",
    "TokenIndex",
    "Vocabulary",
    "encoder",
    "eos_ids",
    "head_width",
    "is_mistral_common",
    "per_vocabulary",
    "restore_vocabulary",
    "stops",
    "tag_tokens",
    "text_tokenizer",
    "token_index",
]
