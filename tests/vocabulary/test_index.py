"""Each view of the index, against a scan of all tokens."""

import numpy as np
import pytest

from constrained_gen.vocabulary import Vocabulary, token_index

TOKENS = [b"", b"a", b"ab", b"abc", b"ab", b" a", b" ", b'"a"', b"", b"cab", b"b"]
VOCABULARY = Vocabulary(TOKENS, {5: b"a", 6: b""})


@pytest.fixture(params=[False, True], ids=["later", "first"])
def index(request):
    return token_index(VOCABULARY, request.param)


def prefixes(index, text):
    return {token for token, data in enumerate(index.data) if data and text.startswith(data)}


@pytest.mark.parametrize("first", [False, True])
def test_a_first_token_has_its_own_text(first):
    index = token_index(VOCABULARY, first)
    assert index.data[5] == (b"a" if first else b" a")
    assert index.blank_ids.tolist() == ([6] if first else [])


def test_tokens_by_their_bytes(index):
    holding = [(token, data) for token, data in enumerate(index.data) if set(data) & set(b'c"')]
    assert index.containing(b'c"') == holding and index.counts(b'c"')[7] == 2
    for text in (b"", b"abcd", b" ab", b"\xff\xff"):
        assert set(index.prefixes_of(text)) == prefixes(index, text)


@pytest.mark.parametrize("text", [b"cabc a", b"cabc a" * 9], ids=["few", "many"])
def test_the_trie_finds_where_each_token_first_occurs(index, text):
    expected, offsets = {}, np.arange(len(text), dtype=np.int32)
    for offset in reversed(range(len(text))):
        expected |= dict.fromkeys(prefixes(index, text[offset : offset + 2]), offset)
    nodes = index.trie.deepest(np.frombuffer(text + b"\xff", np.uint8))[:-1]
    assert index.trie.tokens_above(nodes, np.full_like(offsets, 2), offsets) == expected


def test_tokens_are_grouped_by_the_state_that_they_reach(index):
    letters = np.frombuffer(b"ab", np.uint8)
    labels, examples = index.group_by_state(0, lambda length: [(letters, length + 1)])
    for token, data in enumerate(index.data):
        assert bool(labels[token]) == (bool(data) and not data.strip(b"ab"))
        assert not labels[token] or len(index.data[examples[labels[token] - 1]]) == len(data)
