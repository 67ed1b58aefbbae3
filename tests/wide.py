"""A tokenizer with the shape of Llama 3.2 Vision's: 128,257 ids for 128,256 logits."""

import functools
import itertools
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import toys

IMAGE = 128_256


@functools.cache
def wide_tokenizer():
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(["<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    backend = Tokenizer(models.BPE(dict(zip(pieces, range(IMAGE), strict=False)), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = toys.wrap(backend)
    tokenizer.add_tokens(["<|image|>"])
    assert len(tokenizer) == IMAGE + 1
    return tokenizer
