"""Small tokenizers of each family, and tiny random models."""

import functools
import string

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CORPUS = [
    '{"name": "Ann Lee", "age": 31, "tags": ["a", "b"], "ok": true, "note": null}',
    '{\n  "items": [{"id": 10, "price": 2.50}, {"id": 205, "price": -1e3}],\n  "ok": false\n}',
    '[{"a":1,"b":{"c":[]}},{"":""},"\\"\\\\\\n\\u00e9"]',
    "yes no maybe, the year 2024 and 1999; café naïve 日本語 🙂 (a+b)*c",
] * 4


def wrap(backend):
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>")


def byte_level(size=420):
    backend = Tokenizer(models.BPE())
    # Without the usual split, tokens straddle keys, values and punctuation.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return wrap(backend)


def sentencepiece(byte_fallback=True):
    """Llama 2's layout: a space is put before the text, and taken off when decoding."""
    pieces = ["<unk>", "<s>", "</s>"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    pieces += [*"▁é", *string.ascii_letters, *string.digits, *string.punctuation]
    merges = [("▁", "▁"), ("▁", "a"), ("▁", "1"), ("▁", "{"), ("▁", '"'), ("n", "o"), ("▁", "no")]
    pieces += ["".join(pair) for pair in merges]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<unk>"])
    return wrap(backend)


def unigram():
    """T5's layout: no byte fallback, and no braces."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁a", "▁yes", "▁1", "20", "no"]
    pieces += [*string.ascii_lowercase, *string.digits, *'.,:-"[]']
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(["<unk>"])
    return wrap(backend)


def wordpiece():
    pieces = ["<unk>", "<s>", "</s>", "yes", "##s", *"abc123", *(f"##{c}" for c in "abc123")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens(["<unk>"])
    return wrap(backend)


FAMILIES = {
    "byte_level": byte_level,
    "byte_fallback": sentencepiece,
    "sentencepiece": functools.partial(sentencepiece, byte_fallback=False),
    "unigram": unigram,
    "wordpiece": wordpiece,
}


def tiny_model(tokenizer, width=None, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=width or len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config).eval()


def allowed_after(processor, generated, width, prompt=(0,)):
    """Feed one row token by token, as `generate` does; the ids allowed at its end."""
    for count in range(len(generated) + 1):
        scores = processor(torch.tensor([[*prompt, *generated[:count]]]), torch.zeros(1, width))
    return set(np.flatnonzero(scores[0].isfinite()).tolist())
