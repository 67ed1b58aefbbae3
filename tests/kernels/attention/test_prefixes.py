"""Which rows of a pass read a prefix together."""

from array import array

import pytest

from constrained_gen.kernels.attention.cache import BLOCK_SIZE, Segment
from constrained_gen.kernels.attention.torch_backend import TorchAttention

LONG, OTHER = [0, *range(10, 60)], [0, *range(100, 130)]


@pytest.mark.parametrize(
    ("prefixes", "expected"),
    [
        ([LONG, LONG, LONG, [0]], {(0, 1, 2): 51}),
        ([LONG, LONG, LONG, LONG[:5]], {(0, 1, 2): 51}),
        ([LONG, OTHER, LONG, OTHER], {(0, 2): 51, (1, 3): 31}),
        ([LONG, LONG, LONG[:40], LONG[:40]], {(0, 1, 2, 3): 40}),
        ([LONG[:2], LONG[:2], OTHER], {}),
    ],
    ids=["a template's", "a short one", "two", "nearly all", "too short"],
)
def test_a_short_common_prefix_hides_no_longer_one(prefixes, expected):
    tables = [array("q", [*blocks, 1000 + row]) for row, blocks in enumerate(prefixes)]
    segments = [Segment(len(table) * BLOCK_SIZE - 1, 1, [table]) for table in tables]
    found = TorchAttention(None, segments)._by_prefix(list(range(len(segments))), 0)
    assert sorted(row for rows, _ in found for row in rows) == list(range(len(segments)))
    assert {tuple(rows): size // BLOCK_SIZE for rows, size in found if size} == expected
