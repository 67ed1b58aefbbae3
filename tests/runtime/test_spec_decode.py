"""How much of the drafts goes into a pass."""

from constrained_gen.grammar import Basis
from constrained_gen.runtime.sequence import Sequence
from constrained_gen.runtime.spec_decode import NO_DRAFT, Draft, DraftProposer, worthwhile
from constrained_gen.vocabulary import Vocabulary

LIKELY, UNLIKELY = Draft([1, 2, 3, 4], Basis.GRAMMAR), Draft([5, 6, 7, 8], 1)


def kept(drafts, cost, most=100):
    counts = worthwhile(drafts, {Basis.GRAMMAR: 0.9, 1: 0.3}, cost, most)
    return [draft.tokens[: counts[draft.source]] for draft in drafts]


def test_free_tokens_are_all_kept():
    assert kept([LIKELY, NO_DRAFT, UNLIKELY], lambda _: 1) == [LIKELY.tokens, [], UNLIKELY.tokens]


def test_tokens_at_full_price_are_all_dropped():
    assert kept([LIKELY, UNLIKELY], lambda tokens: tokens) == [[], []]


def test_the_likeliest_get_the_room_that_there_is():
    assert kept([UNLIKELY, LIKELY], lambda _: 1, most=7) == [[5], LIKELY.tokens]


def test_a_source_that_keeps_missing_is_given_up():
    proposer = DraftProposer(
        Vocabulary([b"a"] * 10), None, 10, lambda rows, tokens, _: 1 + tokens / 4, 0
    )
    repeating = Sequence([1, 2, 3, 4, 5, 1, 2, 3])
    (draft,), counts = proposer.propose([repeating], 100)
    assert draft.tokens[:2] == [4, 5] and counts[draft.source]
    for _ in range(50):
        proposer.note(repeating, draft, 1)
    assert proposer.propose([repeating], 100) == ([draft], dict.fromkeys(counts, 0))
    # In a large batch, only the first few rows still look for it.
    drafts, _ = proposer.propose([repeating] * 100, 1000)
    assert drafts[0].source == draft.source != drafts[-1].source
