import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from constrained_gen.masks.bits import pack, unpack, words


def test_the_layout_is_that_of_the_engines():
    assert [words(width) for width in (0, 1, 32, 33, 128_256)] == [0, 1, 1, 2, 4008]
    row = pack([0, 31, 33], 70)
    assert row.dtype == np.int32
    assert row.tolist() == [1 - 2**31, 2, 0]


@given(st.lists(st.integers(0, 299)), st.integers(300, 3000))
def test_unpack_undoes_pack(ids, width):
    assert unpack(pack(ids, width)).tolist() == sorted(set(ids))


@pytest.mark.parametrize("token", [-1, 70, 95])
def test_an_id_outside_never_lands_on_another_token(token):
    with pytest.raises(ValueError, match="do not fit"):
        pack([3, token], 70)
