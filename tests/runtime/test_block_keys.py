"""A block's key depends on all that comes before its end, whichever keys are remembered."""

import pytest

from constrained_gen.kernels.attention.cache import BLOCK_SIZE, CacheLayout, CacheSize
from constrained_gen.runtime import block_manager
from constrained_gen.runtime.block_manager import BlockManager
from constrained_gen.runtime.sequence import Images, Sequence

BLOCKS = 50
TOKENS = list(range(BLOCKS * BLOCK_SIZE))


def new_manager():
    return BlockManager(CacheLayout((), ()), CacheSize((), 0), keeps_prefixes=True)


def images(digest, block):
    return Images(digest, block * BLOCK_SIZE + 3, frozenset(), dict)


@pytest.mark.parametrize("pictures", [None, images(b"a", 0), images(b"a", 16), images(b"a", 20)])
def test_keys_are_the_same_at_once_again_and_block_by_block(pictures):
    manager, slowly = new_manager(), Sequence(TOKENS, images=pictures)
    for count in range(BLOCKS + 1):
        manager._keys(slowly, count)
    for _ in range(2):
        assert manager._keys(Sequence(TOKENS, images=pictures), BLOCKS) == slowly.block_keys


def test_keys_differ_from_the_first_difference_on():
    manager = new_manager()
    known = set(manager._keys(Sequence(TOKENS), BLOCKS))

    def shared(sequence):
        return len(known.intersection(manager._keys(sequence, BLOCKS)))

    assert shared(Sequence([0 if one == 20 * BLOCK_SIZE else one for one in TOKENS])) == 20
    assert shared(Sequence(TOKENS, images=images(b"a", 20))) == 20
    assert shared(Sequence(TOKENS, cache_salt=b"another user's  ")) == 0
    manager.salt = b"new weights"
    assert shared(Sequence(TOKENS)) == 0


def test_few_keys_are_remembered(monkeypatch):
    monkeypatch.setattr(block_manager, "_KEPT_RUNS", 2)
    manager = new_manager()
    manager._keys(Sequence(TOKENS), BLOCKS)
    assert manager._chained.cache_info().currsize == 2
