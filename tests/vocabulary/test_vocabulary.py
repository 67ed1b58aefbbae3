import pickle
import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import AutoTokenizer, ByT5Tokenizer

import constrained_gen as cg
from constrained_gen.vocabulary import Vocabulary, eos_ids, head_width
from tests import toys
from tests.conftest import SMOL

REAL = [SMOL, "google/flan-t5-small", "openai-community/gpt2"]


@pytest.mark.parametrize("name", [*toys.FAMILIES, *REAL, "byt5"])
def test_bytes_match_the_tokenizers_own_decoding(name):
    if name in REAL:
        tokenizer = AutoTokenizer.from_pretrained(name)
    else:
        tokenizer = toys.FAMILIES.get(name, ByT5Tokenizer)()
    vocabulary = Vocabulary.of(tokenizer)
    whole = [
        token
        for token, data in enumerate(vocabulary.tokens)
        if data and data.decode(errors="ignore").encode() == data
    ]
    chance = random.Random(0)
    runs = [chance.choices(whole, k=5) for _ in range(500)]
    runs += [[token, whole[-1]] for token in whole[:500]]
    runs.append(tokenizer.encode("a cab 12 é", add_special_tokens=False))
    for ids in runs:
        expected = tokenizer.decode(
            ids, clean_up_tokenization_spaces=False, skip_special_tokens=True
        )
        assert vocabulary.decode(ids).decode() == expected
    assert not any(vocabulary.tokens[token] for token in tokenizer.all_special_ids)


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_characters_split_over_tokens(family):
    tokenizer = toys.FAMILIES[family]()
    ids = tokenizer.encode("žluť 🦊", add_special_tokens=False)
    assert Vocabulary.of(tokenizer).decode(ids).decode() == "žluť 🦊"


def test_built_once_and_again_after_tokens_are_added():
    tokenizer = toys.byte_level()
    first = Vocabulary.of(tokenizer)
    assert Vocabulary.of(tokenizer) is first
    tokenizer.add_tokens(["<think>", "crème brûlée", AddedToken("<|reserved|>", special=True)])
    assert Vocabulary.of(tokenizer).tokens[len(first) :] == [
        b"<think>",
        "crème brûlée".encode(),
        b"",
    ]


def test_gaps_in_the_ids():
    backend = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 7}, []))
    backend.decoder = decoders.Fuse()
    assert Vocabulary.of(toys.wrap(backend)).tokens == [b"", b"", b"a", b"", b"", b"", b"", b"b"]


def test_a_processor_that_holds_a_tokenizer(tokenizer):
    assert Vocabulary.of(SimpleNamespace(tokenizer=tokenizer)) is Vocabulary.of(tokenizer)


def test_a_name_is_not_a_tokenizer():
    with pytest.raises(TypeError, match="AutoTokenizer"):
        cg.regex("a", "gpt2")


def test_a_tokenizer_with_word_end_marks_is_refused():
    pieces = ["<s>", "</s>", "a", "b", "a</w>", "b</w>", "c"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.BPEDecoder()
    with pytest.raises(cg.ConstraintError, match="neighbours"):
        Vocabulary.of(toys.wrap(backend))


def test_pickles():
    vocabulary = Vocabulary.of(toys.unigram())
    copy = pickle.loads(pickle.dumps(vocabulary))
    assert (copy.tokens, copy.openings) == (vocabulary.tokens, vocabulary.openings)


def test_eos_and_width_come_from_the_model(tokenizer):
    model = toys.tiny_model(tokenizer, width=512)
    model.generation_config.eos_token_id = [7, 9]
    assert eos_ids(tokenizer, model) == (7, 9, tokenizer.eos_token_id)
    assert head_width(model) == 512
