"""How much of the drafts goes into a pass."""

import math

from constrained_gen.runtime.drafts import NO_DRAFT, Draft, Drafting
from constrained_gen.schema.language.guessing import Basis

LIKELY, UNLIKELY = Draft([1, 2, 3, 4], Basis.GRAMMAR), Draft([5, 6, 7, 8], 1)


def trimmed(drafts, cost):
    return [list(tokens) for tokens in Drafting(None, None, 10).trimmed(drafts, cost)]


def test_free_tokens_are_all_kept():
    found = trimmed([LIKELY, NO_DRAFT, UNLIKELY], lambda width, tokens: 1)
    assert found == [LIKELY.tokens, [], UNLIKELY.tokens]


def test_tokens_at_full_price_are_all_dropped():
    assert trimmed([LIKELY, UNLIKELY], lambda width, tokens: tokens) == [[], []]


def test_the_likeliest_get_the_room_that_there_is():
    found = trimmed([UNLIKELY, LIKELY], lambda width, tokens: 1 if tokens <= 7 else math.inf)
    assert found == [[5], LIKELY.tokens]


def test_a_source_that_keeps_missing_is_given_up():
    drafting = Drafting(None, None, 10)

    def kept():
        return drafting.trimmed([LIKELY], lambda width, tokens: 1 + tokens / 4)[0]

    assert kept()
    for _ in range(50):
        drafting.note(LIKELY, [9])
    assert not kept()
